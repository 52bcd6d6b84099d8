"""An operand's way from global memory, through shared memory, to the registers of `mma`.

A *line* is a row of A or a column of B. A *slab* is 128 bytes along K of each of a tile's lines.
In shared memory a slab is rows of eight 16-byte chunks. A row is one line, or, if the operand is
transposed, one element along K of 64 lines. Chunk c of row r lies at place c ^ (r % 8), so the
eight rows that `ldmatrix` reads together fall in different banks.
"""

from typing import Any

from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import CHUNK_BYTES, SLAB_BYTES, Design
from pipeline.kernels.python.numba_mma.inline_ptx import cuda, device
from pipeline.kernels.python.numba_mma.instructions import copy_if, copy_padded, least, narrow


@device
def place(row: int, chunk: int) -> int:
    return row * SLAB_BYTES + (chunk ^ (row & 7)) * CHUNK_BYTES


def make_copier(design: Design, lines: int, transposed: bool) -> tuple[Any, Any]:
    """Eight neighbouring threads copy a row. Each keeps the addresses of its chunks in registers.

    What lies past the last line reaches only sums that nobody reads. So a thread whose first chunk
    is there copies nothing, and any other chunk there repeats the thread's first.
    """
    element_bytes, rows_at_once = design.element_bytes, design.tile.rows_copied_at_once
    depth, chunks = SLAB_BYTES // element_bytes, lines // rows_at_once

    @device
    def target(stage: int, i: int) -> Any:
        first = narrow(stage + place(cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7))
        return first + i * rows_at_once * SLAB_BYTES

    @device
    def copy_last(
        stage: int, addresses: Any, matrix: Any, corner: int, lines_left: int, k_left: int
    ) -> Any:
        """The slab at `corner`, with zeros past the end of K. Returns `copy_previous`'s source."""
        first_row, chunk = cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7
        first_line = 8 * chunk if transposed else first_row
        is_inside = first_line < lines_left
        for i in range(chunks):
            row = first_row + i * rows_at_once
            line = first_line + i * rows_at_once // depth * depth if transposed else row
            line = line if line < narrow(lines_left) else first_line
            if transposed:
                addresses[i] = corner + row % depth * matrix.col_stride + line * element_bytes
                size = CHUNK_BYTES if row % depth < k_left else 0
            else:
                addresses[i] = corner + line * matrix.row_stride + chunk * CHUNK_BYTES
                size = least(CHUNK_BYTES, max(0, k_left * element_bytes - chunk * CHUNK_BYTES))
            if is_inside:
                copy_padded(target(stage, i), addresses[i], size)
        return addresses, depth * matrix.col_stride if transposed else SLAB_BYTES, is_inside

    @device
    def copy_previous(stage: int, source: Any, exists: bool) -> None:
        addresses, slab_stride, is_inside = source
        for i in range(chunks):
            addresses[i] -= slab_stride
            copy_if(target(stage, i), addresses[i], exists & is_inside)

    return copy_last, copy_previous


def make_reader(warp_lines: int, transposed: bool, is_a: bool) -> Any:
    load_matrices = instructions.load_matrices(transposed)

    @device
    def read(fragments: Any, odd: int, slab: int, first_line: int, step: int) -> None:
        """A *fragment* is four registers a lane, which hold 16 lines by 32 bytes: one *step*."""
        lane = cuda.threadIdx.x & 31
        # Each eight lanes point at a quarter. `mma` wants A's lines first, and B's K first.
        low, high = lane >> 3 & 1, lane >> 4
        line_half, k_half = (low, high) if is_a else (high, low)
        for i in range(warp_lines // 16):
            if transposed:
                line = first_line + 16 * i + 8 * line_half
                at = narrow(place((line & -64) + 8 * k_half + (lane & 7), line >> 3 & 7))
                x = load_matrices(narrow(slab + at) + 16 * step * SLAB_BYTES)
            else:
                at = narrow(place(first_line + 8 * line_half + (lane & 7), 2 * step + k_half))
                x = load_matrices(narrow(slab + at) + 16 * i * SLAB_BYTES)
            for each in range(4):
                fragments[odd, i, each] = x[each]

    return read
