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
from pipeline.kernels.python.numba_mma.instructions import copy_if_less, copy_padded, opaque


@device
def place(row: int, chunk: int) -> int:
    return row * SLAB_BYTES + (chunk ^ (row & 7)) * CHUNK_BYTES


def make_copier(design: Design, lines: int, transposed: bool) -> tuple[Any, Any, Any]:
    """Eight neighbouring threads copy a row, so the block copies `rows_at_once` at a time."""
    element_bytes, rows_at_once = design.element_bytes, design.tile.threads // 8
    depth = SLAB_BYTES // element_bytes

    @device
    def locate(matrix: Any, entry: int, first_line: int, all_lines: int) -> Any:
        """This thread's first chunk: its address, the pitch, and the lines from it to the edge."""
        row, chunk = cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7
        start = matrix.address + entry * matrix.batch_stride
        if transposed:
            line, pitch = first_line + chunk * 8, matrix.col_stride
            return start + row * pitch + line * element_bytes, pitch, all_lines - line
        line, pitch = first_line + row, matrix.row_stride
        return start + line * pitch + chunk * CHUNK_BYTES, pitch, all_lines - line

    @device
    def chunk_at(source: Any, slab: int, row: int) -> Any:
        """The address and the line of the chunk that is `row` rows after the thread's first."""
        address, pitch, _ = source
        if transposed:
            line = row // depth * depth
            return address + slab * depth * pitch + row % depth * pitch + line * element_bytes, line
        return address + slab * SLAB_BYTES + row * pitch, row

    @device
    def copy_whole(to: int, source: Any, slab: int, is_wanted: bool) -> None:
        """Lines past the edge are skipped: what lies there reaches only sums that nobody reads."""
        to = opaque(to + place(cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7))
        lines_left = source[2] if is_wanted else 0
        for i in range(lines // rows_at_once):
            address, line = chunk_at(source, slab, i * rows_at_once)
            copy_if_less(to + i * rows_at_once * SLAB_BYTES, address, line, lines_left)

    @device
    def copy_ragged(to: int, source: Any, slab: int, k: int) -> None:
        """For a slab that may reach past the end of K, where it must hold zeros."""
        row, chunk = cuda.threadIdx.x >> 3, cuda.threadIdx.x & 7
        k_left = k - slab * depth
        for i in range(lines // rows_at_once):
            address, line = chunk_at(source, slab, i * rows_at_once)
            if transposed:
                size = CHUNK_BYTES if row + i * rows_at_once % depth < k_left else 0
            else:
                size = max(0, min(CHUNK_BYTES, k_left * element_bytes - chunk * CHUNK_BYTES))
            if line < source[2]:
                copy_padded(to + place(row, chunk) + i * rows_at_once * SLAB_BYTES, address, size)

    return locate, copy_whole, copy_ragged


def make_reader(warp_lines: int, transposed: bool, is_a: bool) -> Any:
    load_matrices = instructions.load_matrices(transposed)

    @device
    def read(fragments: Any, slab: int, first_line: int, step: int) -> None:
        """A *fragment* is four registers a lane, which hold 16 lines by 32 bytes: one *step*."""
        lane = cuda.threadIdx.x & 31
        # Each eight lanes point at a quarter. `mma` wants A's lines first, and B's K first.
        low, high = lane >> 3 & 1, lane >> 4
        line_half, k_half = (low, high) if is_a else (high, low)
        for i in range(warp_lines // 16):
            if transposed:
                line = first_line + 16 * i + 8 * line_half
                at = place((line & -64) + 16 * step + 8 * k_half + (lane & 7), line >> 3 & 7)
                x = load_matrices(slab + at)
            else:
                at = first_line * SLAB_BYTES + place(8 * line_half + (lane & 7), 2 * step + k_half)
                x = load_matrices(opaque(slab + at) + 16 * i * SLAB_BYTES)
            fragments[i, 0], fragments[i, 1], fragments[i, 2], fragments[i, 3] = x

    return read
