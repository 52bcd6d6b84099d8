"""The tensor-core GEMM.

A block computes one tile of D, and each of its warps keeps a part of the tile's sums in registers.
The block walks along K a slab at a time (see operands.py). Three things happen at once:

    copy      later slabs are on their way from global memory to a ring of *stages* in shared memory
    read      the next quarter of this slab is on its way from its stage to registers
    multiply  the tensor cores work on the quarter that was read before

The grid's x axis counts tiles, and its y axis the parts into which K is split. Both operands come
as [lines, K], and D's rows are contiguous: launches.py sees to that.
"""

from typing import Any

import numpy as np
from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import SLAB_BYTES, Design
from pipeline.kernels.python.numba_mma.epilogue import make_epilogue
from pipeline.kernels.python.numba_mma.inline_ptx import cuda, device
from pipeline.kernels.python.numba_mma.instructions import end_copy_group, shared_address
from pipeline.kernels.python.numba_mma.operands import make_copier, make_reader

BAND_ROWS = 2048


def make_kernel(design: Design) -> Any:
    """numba treats every name that is set here as a constant."""
    rows, cols, warps_down, warps_across, _ = design.tile
    stages, stage_bytes, a_bytes = design.stages, design.tile.stage_bytes, rows * SLAB_BYTES
    depth = SLAB_BYTES // design.element_bytes
    warp_rows, warp_cols = rows // warps_down, cols // warps_across
    a_shape, b_shape = (warp_rows // 16, 4), (warp_cols // 16, 4)
    sums_shape = down, across, _ = (warp_rows // 16, warp_cols // 8, 4)
    sum_type = np.int32 if design.is_integer else np.float32
    band_tiles = BAND_ROWS // rows

    locate_a, copy_a, copy_ragged_a = make_copier(design, rows, design.a_transposed)
    locate_b, copy_b, copy_ragged_b = make_copier(design, cols, design.b_transposed)
    read_a = make_reader(warp_rows, design.a_transposed, is_a=True)
    read_b = make_reader(warp_cols, design.b_transposed, is_a=False)
    mma = instructions.mma(design.a_format, design.b_format, depth // 4)
    wait_for_next_slab = instructions.wait_for_copies(stages - 2)
    epilogue = make_epilogue(design)

    @device
    def find_tile(m: int, n: int) -> Any:
        """Blocks go down a band of rows first, so those that run together share lines in L2."""
        tiles_down, tiles_across = (m + rows - 1) // rows, (n + cols - 1) // cols
        entry, index = divide(cuda.blockIdx.x, tiles_down * tiles_across)
        band, index = divide(index, band_tiles * tiles_across)
        col, row = divide(index, min(band_tiles, tiles_down - band * band_tiles))
        return entry, (band * band_tiles + row) * rows, col * cols

    @device
    def warp_corner() -> Any:
        row, col = divide(cuda.threadIdx.x >> 5, warps_across)
        return row * warp_rows, col * warp_cols

    @device
    def read(fragments: Any, stage: int, step: int) -> None:
        row, col = warp_corner()
        read_a(fragments[0], stage, row, step)
        read_b(fragments[1], stage + a_bytes, col, step)

    @device
    def multiply(sums: Any, fragments: Any) -> None:
        a, b = fragments
        for i in range(down):
            for j in range(across):
                pair, half = j >> 1, (j & 1) * 2  # a fragment of B serves two products
                sums[i, j, 0], sums[i, j, 1], sums[i, j, 2], sums[i, j, 3] = mma(
                    a[i, 0], a[i, 1], a[i, 2], a[i, 3],
                    b[pair, half], b[pair, half + 1],
                    sums[i, j, 0], sums[i, j, 1], sums[i, j, 2], sums[i, j, 3],
                )  # fmt: skip

    def kernel(a: Any, b: Any, sizes: Any, output: Any) -> None:
        ring = shared_address(cuda.shared.array(0, np.uint8).ctypes.data)
        entry, top, left = find_tile(sizes.m, sizes.n)
        a_source, b_source = locate_a(a, entry, top, sizes.m), locate_b(b, entry, left, sizes.n)

        # K is walked backwards. Only its last slab can be ragged, and so the loop never meets one.
        first = cuda.blockIdx.y * sizes.slabs_per_split
        last = min(first + sizes.slabs_per_split, (sizes.k + depth - 1) // depth) - 1
        copy_ragged_a(ring, a_source, last, sizes.k)
        copy_ragged_b(ring + a_bytes, b_source, last, sizes.k)
        end_copy_group()
        for ahead in range(1, stages - 1):
            stage, slab = ring + ahead * stage_bytes, last - ahead
            copy_a(stage, a_source, slab, slab >= first)
            copy_b(stage + a_bytes, b_source, slab, slab >= first)
            end_copy_group()

        sums = cuda.local.array(sums_shape, sum_type)
        for i in range(down):
            for j in range(across):
                sums[i, j, 0] = sums[i, j, 1] = sums[i, j, 2] = sums[i, j, 3] = 0
        even = cuda.local.array(a_shape, np.int32), cuda.local.array(b_shape, np.int32)
        odd = cuda.local.array(a_shape, np.int32), cuda.local.array(b_shape, np.int32)

        final_stage = ring + (stages - 1) * stage_bytes
        stage, free_stage = ring + 0, final_stage
        wait_for_next_slab()
        cuda.syncthreads()
        read(even, stage, 0)
        for done in range(last + 1 - first):
            coming = last - done - (stages - 1)
            read(odd, stage, 1)
            copy_a(free_stage, a_source, coming, coming >= first)
            multiply(sums, even)

            read(even, stage, 2)
            copy_b(free_stage + a_bytes, b_source, coming, coming >= first)
            end_copy_group()
            multiply(sums, odd)

            read(odd, stage, 3)
            multiply(sums, even)

            # Past this barrier, every thread's part of the next slab has arrived, and nobody
            # reads this stage any more.
            wait_for_next_slab()
            cuda.syncthreads()
            stage, free_stage = ring if stage == final_stage else stage + stage_bytes, stage
            read(even, stage, 0)
            multiply(sums, odd)

        cuda.syncthreads()  # the epilogue reuses the ring
        epilogue(sums, warp_corner(), ring, (entry, top, left), sizes, output)

    return kernel


@device
def divide(value: int, divisor: int) -> Any:
    """In 32 bits and without signs, which takes a fraction of the time of Python's divmod."""
    quotient = np.int64(np.uint32(value) // np.uint32(divisor))
    return quotient, value - quotient * divisor
