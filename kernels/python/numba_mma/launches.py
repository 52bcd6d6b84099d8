"""From a problem to its variants, and from a variant to the launches that compute it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.kernels.python.numba_mma.design import (
    CHUNK_BYTES,
    LEAST_STAGES,
    PACKING_THREADS,
    SLAB_BYTES,
    TILES,
    Design,
    Matrix,
    Output,
    Packing,
    Sizes,
    Tile,
)

from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import Activation, Precision, Problem, Role
from pipeline.problem.tensors import ceil_div, round_up

LEAST_CAPABILITY = 80
FP8 = {"e4m3", "e5m2"}
OUTPUT_FORMATS = {"bf16", "fp16", "fp32", "int32"}
SCALES = {
    "tensor": (Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B),
    "row": (Role.SCALE_A, Role.SCALE_B),
}
KNOWN_ROLES = {Role.A, Role.B, Role.C, Role.D, Role.BIAS, *SCALES["tensor"], *SCALES["row"]}
SPLITS = (1, 2, 3, 4, 6, 8, 16, 32)
LEAST_SPLIT_SLABS = 4
LARGEST_SIZE = 2**31 - 1
WORKSPACE_ALIGNMENT = 256
RESERVED_SHARED_BYTES = 1024  # by the driver, for each block


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


class KernelLaunch(NamedTuple):
    design: Design | Packing
    grid: tuple[int, int]
    threads: int
    shared_bytes: int
    arguments: tuple[Any, ...]


def refuse_the_rest(problem: Problem, card: Card) -> None:
    formats = {problem.a.format, problem.b.format}
    if card.capability < LEAST_CAPABILITY:
        raise Unsupported("its tensor-core kernel needs sm_80 (Ampere) or later")
    if formats == {"fp32"}:
        raise Unsupported("tensor cores have no fp32: use tf32, or a 16-bit format")
    if not (formats <= FP8 or formats in ({"bf16"}, {"fp16"}, {"tf32"}, {"int8"})):
        raise Unsupported("it takes bf16, fp16, tf32, fp32, int8 or fp8, with A and B alike")
    if formats <= FP8 and card.capability < 89:
        raise Unsupported("fp8 needs sm_89 (Ada) or later")
    if problem.accumulator == "fp64" or {problem.c.format, problem.d.format} - OUTPUT_FORMATS:
        raise Unsupported("it sums in fp32 or int32, and writes bf16, fp16, fp32 or int32")
    if ("int8" in formats) != (problem.d.format == "int32"):
        raise Unsupported("it writes int32 from int8, and from nothing else")
    scalings = {problem.a.scaling, problem.b.scaling}
    if scalings != {"none"} and not scalings <= SCALES.keys():
        raise Unsupported("it takes scales by tensor or by row, on both operands or on neither")
    if problem.tensors.keys() - KNOWN_ROLES or problem.activation > Activation.GELU:
        raise Unsupported("it has no groups, and only the forward epilogues (bias, ReLU, GELU)")
    if max(problem.m, problem.n, problem.k) > LARGEST_SIZE:
        raise Unsupported("it takes sizes below 2^31")


def precision_of(problem: Problem, card: Card) -> Precision:
    """Only Hopper and the B200 are known to keep fp32's bits in an fp8 `mma.sync`."""
    is_narrow = problem.a.format in FP8 and card.capability not in (90, 100)
    return Precision().lowered("fp8_fast") if is_narrow else Precision()


def list_variants(problem: Problem, card: Card) -> list[str]:
    """The best guess first. A split of K is listed only while it fills idle multiprocessors."""
    refuse_the_rest(problem, card)
    schedules = [Schedule(problem, card, tile, n) for tile in _tiles(problem, card) for n in SPLITS]
    useful = [each for each in schedules if each.splits == 1 or each.is_useful_split]
    return [each.name for each in sorted(useful, key=lambda each: each.cost)]


def schedule_named(problem: Problem, card: Card, variant: str) -> "Schedule":
    refuse_the_rest(problem, card)
    tiles = {f"{tile.rows}x{tile.cols}": tile for tile in _tiles(problem, card)}
    # The plain kernel's one name was once the name for bf16 and fp16 too.
    parts = re.fullmatch(
        r"(\d+x\d+)(?:_split([1-9]\d?))?", variant.replace("128x128x16", "128x128")
    )
    if not parts or parts[1] not in tiles:
        raise Unsupported(
            f"it has no variant {variant}: choose from {', '.join(tiles)}, "
            "to which _split2 to _split99 may be added"
        )
    return Schedule(problem, card, tiles[parts[1]], int(parts[2] or 1))


def _tiles(problem: Problem, card: Card) -> list[Tile]:
    fitting = [tile for tile in TILES if LEAST_STAGES * tile.stage_bytes <= card.shared_bytes]
    # Some cards widen fp8 to fp16 for `mma`, which takes registers.
    return [tile for tile in fitting if problem.a.format not in FP8 or tile.sums_per_thread <= 64]


@dataclass(frozen=True)
class _Operand:
    role: Role
    lines: int
    is_transposed: bool
    packed_pitch: int  # 0 if the kernel reads it where it lies


class Schedule:
    """The kernel writes rows, so for a column-major D it computes Dᵀ = Bᵀ·Aᵀ."""

    def __init__(self, problem: Problem, card: Card, tile: Tile, splits: int) -> None:
        self._problem, self._card, self._tile, self.splits = problem, card, tile, splits
        self.name = f"{tile.rows}x{tile.cols}" + (f"_split{splits}" if splits > 1 else "")
        self._element_bytes = FORMATS[problem.a.format].bits // 8
        self._swaps = problem.d.column_major
        first, second = (Role.B, Role.A) if self._swaps else (Role.A, Role.B)
        self._a, self._b = self._operand(first, tile.rows), self._operand(second, tile.cols)
        down, across = ceil_div(self._a.lines, tile.rows), ceil_div(self._b.lines, tile.cols)
        self._tiles = problem.batch * down * across
        slabs = ceil_div(problem.k * self._element_bytes, SLAB_BYTES)
        self._slabs_per_split = ceil_div(slabs, splits)
        self._parts = ceil_div(slabs, self._slabs_per_split)  # none of them is empty
        lines = self._a.lines, self._b.lines
        self._sizes = Sizes(*lines, problem.k, slabs, self._slabs_per_split, down, across)

        # The workspace starts with a counter for each tile, which must be 0 at the first launch.
        self.zeroed_bytes = 4 * self._tiles if self._parts > 1 else 0
        sizes = [self.zeroed_bytes, self.zeroed_bytes // 4 * self._parts * tile.sums_bytes]
        sizes += [problem.batch * each.lines * each.packed_pitch for each in (self._a, self._b)]
        sizes = [round_up(each, WORKSPACE_ALIGNMENT) for each in sizes]
        self._offsets = [sum(sizes[:end]) for end in range(len(sizes))]
        self.workspace_bytes = sum(sizes)

    def _operand(self, role: Role, tile_lines: int) -> _Operand:
        tensor, size = self._problem.tensors[role], self._element_bytes
        lines = tensor.rows if role is Role.A else tensor.cols
        is_transposed = tensor.column_major == (role is Role.A)
        is_aligned = not any(n * size % CHUNK_BYTES for n in (tensor.ld, tensor.strides[0]))
        # ldmatrix transposes only 16-bit elements, and a transposed row holds 64 lines.
        if is_aligned and (not is_transposed or (size == 2 and tile_lines % 64 == 0)):
            return _Operand(role, lines, is_transposed, 0)
        return _Operand(role, lines, False, round_up(self._problem.k * size, CHUNK_BYTES))

    @property
    def is_useful_split(self) -> bool:
        has_room = self._tiles * self.splits <= 3 * self._card.multiprocessors
        is_deep = self._slabs_per_split >= LEAST_SPLIT_SLABS
        return has_room and is_deep and self._parts == self.splits

    @property
    def cost(self) -> float:
        """Roughly its nanoseconds on an H100. It only has to rank the variants."""
        tile, operands = self._tile, (self._a, self._b)
        outputs = min(tile.rows, self._a.lines) * min(tile.cols, self._b.lines)
        # A slab waits for the slowest of the tensor cores, shared memory and L2.
        lines = tile.rows + tile.cols
        lines_read = tile.rows * tile.warps_across + tile.cols * tile.warps_down
        slab = max(tile.rows * tile.cols / 33, (lines + lines_read) / 1.5, lines * 1.6)
        waves = ceil_div(self._tiles * self._parts, self._card.multiprocessors)
        working = waves * self._slabs_per_split * slab
        reading = self._problem.moved_bytes / 2900
        packing = self._problem.batch * sum(x.lines * x.packed_pitch for x in operands) / 500
        adding = 1000 + self._parts * tile.sums_bytes / 60 if self._parts > 1 else 0
        main_loop = max(working, reading) + min(working, reading) / 8
        return packing + main_loop + waves * (outputs / 16 + adding)

    @property
    def _stages(self) -> int:
        """With blocks to spare, two on a multiprocessor beat one with a longer ring."""
        tile, card = self._tile, self._card
        halved = (card.shared_bytes - RESERVED_SHARED_BYTES) // 2 // tile.stage_bytes
        if self._tiles * self._parts > card.multiprocessors and halved >= LEAST_STAGES:
            return min(tile.most_stages, halved)
        return min(tile.most_stages, card.shared_bytes // tile.stage_bytes)

    @property
    def design(self) -> Design:
        problem, tile = self._problem, self._tile
        formats = {role: tensor.format for role, tensor in problem.tensors.items()}
        return Design(
            tile,
            self._stages,
            formats[self._a.role],
            formats[self._b.role],
            formats[Role.D],
            self._a.is_transposed,
            self._b.is_transposed,
            formats.get(Role.C),
            formats.get(Role.BIAS),
            problem.a.scaling != "none",
            problem.activation.name.lower(),
            is_split=self._parts > 1,
        )

    @property
    def designs(self) -> list[Design | Packing]:
        packs = self._a.packed_pitch or self._b.packed_pitch
        return [self.design, Packing(self._element_bytes)] if packs else [self.design]

    def launches(self, data: Mapping[Role, int], workspace: int) -> list[KernelLaunch]:
        problem, launches, operands = self._problem, [], []
        counters, partial_sums, *packed = (workspace + offset for offset in self._offsets)
        for operand, address in zip((self._a, self._b), packed, strict=True):
            matrix = self._matrix(operand.role, data)
            matrix = matrix if operand.role is Role.A else matrix.transposed()
            if pitch := operand.packed_pitch:
                copy = Matrix(address, operand.lines * pitch, pitch, self._element_bytes)
                chunks = problem.batch * copy.batch_stride // CHUNK_BYTES
                design, grid = Packing(self._element_bytes), (ceil_div(chunks, PACKING_THREADS), 1)
                given = (matrix, copy, problem.batch, operand.lines, problem.k)
                launches.append(KernelLaunch(design, grid, PACKING_THREADS, 0, given))
                matrix = copy
            operands.append(matrix)

        scale_a = SCALES.get(problem.a.scaling, SCALES["row"])[0]
        scale_b = SCALES.get(problem.b.scaling, SCALES["row"])[1]
        terms = [self._matrix(role, data) for role in (Role.D, Role.C, Role.BIAS, scale_a, scale_b)]
        d, c, bias, *scales = (each.transposed() if self._swaps else each for each in terms)
        factors = float(problem.alpha), float(problem.beta)
        output = Output(d, c, bias, scales[0], scales[1], *factors, counters, partial_sums)
        main, grid = self.design, (self._tiles, self._parts)
        arguments = (*operands, self._sizes, output)
        return [
            *launches,
            KernelLaunch(main, grid, main.tile.threads, main.shared_bytes, arguments),
        ]

    def _matrix(self, role: Role, data: Mapping[Role, int]) -> Matrix:
        if not (tensor := self._problem.tensors.get(role)):
            return Matrix()
        size = FORMATS[tensor.format].bits // 8
        axes = zip(tensor.strides, tensor.shape, strict=True)
        strides = [stride * size if length > 1 else 0 for stride, length in axes]
        if role in (Role.A, Role.B):  # an operand keeps its pitch, even with one line
            strides = [stride * size for stride in tensor.strides]
        return Matrix(data[role], *strides)
