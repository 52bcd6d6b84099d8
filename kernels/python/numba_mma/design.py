"""What is fixed when a kernel is compiled, and the arguments that it gets when it is launched."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.formats import FORMATS

ENTRY = "numba_mma"  # the name of every compiled kernel
WARP = 32
CHUNK_BYTES = 16  # what one copy moves
SLAB_BYTES = 128  # of each line, in one slab
STEPS = 4  # in a slab: `mma` takes 32 bytes of each line
RUN = 8  # neighbouring outputs that a thread finishes together
LEAST_STAGES = 3
PACKING_THREADS = 256


class Tile(NamedTuple):
    """The part of D that one block computes."""

    rows: int
    cols: int
    warps_down: int
    warps_across: int
    most_stages: int
    layers: int = 1  # or 2: each layer of warps takes half of a slab's steps, with its own sums

    @property
    def threads(self) -> int:
        return WARP * self.warps_down * self.warps_across * self.layers

    @property
    def rows_copied_at_once(self) -> int:
        return self.threads * CHUNK_BYTES // SLAB_BYTES

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        """A thread has four sums of each 16×8 product in its warp's share."""
        return self.rows // self.warps_down // 16, self.cols // self.warps_across // 8, 4

    @property
    def sums_per_thread(self) -> int:
        return self.layers * self.rows * self.cols // self.threads

    @property
    def sums_bytes(self) -> int:
        return 4 * self.threads * self.sums_per_thread

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.cols) * SLAB_BYTES

    @property
    def sums_pitch_bytes(self) -> int:
        """The padding puts the rows that a warp writes at once in different banks."""
        return 4 * (self.cols + 8)


# A warp's share is a multiple of 16 each way, and 64×64 at most, which fills its registers. The
# larger it is, the less the warps read shared memory, so middling tiles have two layers.
TILES = (
    Tile(128, 256, 2, 4, most_stages=4),
    Tile(256, 128, 4, 2, most_stages=4),
    Tile(128, 128, 2, 2, most_stages=3),
    Tile(128, 64, 2, 2, most_stages=4),
    Tile(64, 128, 2, 2, most_stages=4),
    Tile(128, 32, 4, 1, most_stages=5),
    Tile(64, 96, 1, 2, most_stages=10, layers=2),
    Tile(64, 64, 1, 2, most_stages=12, layers=2),
    Tile(32, 64, 1, 2, most_stages=16, layers=2),
    Tile(16, 128, 1, 4, most_stages=4),
    Tile(16, 64, 1, 4, most_stages=6),
    Tile(16, 32, 1, 2, most_stages=12),
)


@dataclass(frozen=True)
class Design:
    tile: Tile
    stages: int
    a_format: str
    b_format: str
    d_format: str
    a_transposed: bool = False  # K is not its contiguous axis
    b_transposed: bool = False
    c_format: str | None = None
    bias_format: str | None = None
    is_scaled: bool = False
    activation: str = "identity"
    is_split: bool = False  # several blocks share each tile's K

    @property
    def element_bytes(self) -> int:
        return FORMATS[self.a_format].bits // 8

    @property
    def is_integer(self) -> bool:
        return self.a_format == "int8"

    @property
    def shared_bytes(self) -> int:
        tile = self.tile
        return max(self.stages * tile.stage_bytes, tile.layers * tile.rows * tile.sums_pitch_bytes)


@dataclass(frozen=True)
class Packing:
    """The design of the kernel in packing.py."""

    element_bytes: int


class Matrix(NamedTuple):
    """Strides count bytes. One of 0 repeats a vector or a number along that axis."""

    address: int = 0
    batch_stride: int = 0
    row_stride: int = 0
    col_stride: int = 0

    def transposed(self) -> "Matrix":
        return self._replace(row_stride=self.col_stride, col_stride=self.row_stride)


class Sizes(NamedTuple):
    m: int
    n: int
    k: int
    slabs: int
    slabs_per_split: int
    tiles_down: int
    tiles_across: int


class Output(NamedTuple):
    d: Matrix
    c: Matrix
    bias: Matrix
    scale_a: Matrix
    scale_b: Matrix
    alpha: float
    beta: float
    counters: int  # addresses in the workspace, for a split of K
    partial_sums: int
