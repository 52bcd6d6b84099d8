"""The tensor-core GEMM.

A block computes one tile of D, and each of its warps keeps a part of the tile's sums in registers.
The block walks along K a slab at a time (see operands.py). Three things happen at once:

    copy      later slabs are on their way from global memory to a ring of *stages* in shared memory
    read      the next *step*, a quarter of a slab, is on its way from its stage to registers
    multiply  the tensor cores work on the step that was read before

The grid's x axis counts tiles, and its y axis the parts into which K is split. Both operands come
as [lines, K], and D's rows are contiguous: launches.py sees to that.
"""

from typing import Any

import numpy as np
from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import SLAB_BYTES, STEPS, Design
from pipeline.kernels.python.numba_mma.epilogue import address_of, make_epilogue
from pipeline.kernels.python.numba_mma.inline_ptx import cuda, device
from pipeline.kernels.python.numba_mma.instructions import (
    divide,
    end_copy_group,
    least,
    narrow,
    shared_address,
)
from pipeline.kernels.python.numba_mma.operands import make_copier, make_reader
from pipeline.kernels.python.numba_mma.splits import clear, make_split_adder

BAND_ROWS = 2048


def make_kernel(design: Design) -> Any:
    """numba treats every name that is set here as a constant."""
    tile, stages, is_split = design.tile, design.stages, design.is_split
    rows, cols, warps_down, warps_across, _, layers = tile
    stage_bytes, a_bytes = tile.stage_bytes, rows * SLAB_BYTES
    depth, steps = SLAB_BYTES // design.element_bytes, STEPS // layers
    warp_rows, warp_cols = rows // warps_down, cols // warps_across
    a_chunks, b_chunks = rows // tile.rows_copied_at_once, cols // tile.rows_copied_at_once
    a_shape, b_shape = (2, warp_rows // 16, 4), (2, warp_cols // 16, 4)
    sums_shape = down, across, _ = tile.sums_shape
    sum_type = np.int32 if design.is_integer else np.float32
    band_tiles = BAND_ROWS // rows

    copy_last_a, copy_a = make_copier(design, rows, design.a_transposed)
    copy_last_b, copy_b = make_copier(design, cols, design.b_transposed)
    read_a = make_reader(warp_rows, design.a_transposed, is_a=True)
    read_b = make_reader(warp_cols, design.b_transposed, is_a=False)
    mma = instructions.mma(design.a_format, design.b_format, depth // STEPS)
    add_splits, epilogue = make_split_adder(design), make_epilogue(design)

    # Reads queue behind copies, so copies go where the next read is furthest off. With two steps
    # that is after the barrier, at which one copy fewer is then under way.
    wait_for_next_slab = instructions.wait_for_copies(stages - 2 if steps == 4 else stages - 3)

    @device
    def find_tile(tiles_down: int, tiles_across: int) -> Any:
        """Blocks go down a band of rows first, so those that run together share lines in L2."""
        entry, index = divide(cuda.blockIdx.x, tiles_down * tiles_across)
        band, index = divide(index, band_tiles * tiles_across)
        col, row = divide(index, least(band_tiles, tiles_down - band * band_tiles))
        return entry, (band * band_tiles + row) * rows, col * cols

    @device
    def find_warp() -> Any:
        warp = cuda.threadIdx.x >> 5
        layer = warp // (warps_down * warps_across) % layers
        return layer, warp // warps_across % warps_down * warp_rows, warp % warps_across * warp_cols

    @device
    def copy(stage: int, a: Any, b: Any, exists: bool) -> None:
        copy_a(stage, a, exists)
        copy_b(stage + a_bytes, b, exists)
        end_copy_group()

    @device
    def read(fragments: Any, stage: int, step: int) -> None:
        """Even and odd steps have registers of their own."""
        layer, row, col = find_warp()
        read_a(fragments[0], step & 1, stage, row, layer * steps + step)
        read_b(fragments[1], step & 1, stage + a_bytes, col, layer * steps + step)

    @device
    def multiply(sums: Any, fragments: Any, step: int) -> None:
        """Down one column and up the next: each product then reuses an operand of the last."""
        (a, b), odd = fragments, step & 1
        for j in range(across):
            for along in range(down):
                i = down - 1 - along if j & 1 else along
                pair, half = j >> 1, (j & 1) * 2  # a fragment of B serves two products
                sums[i, j, 0], sums[i, j, 1], sums[i, j, 2], sums[i, j, 3] = mma(
                    a[odd, i, 0], a[odd, i, 1], a[odd, i, 2], a[odd, i, 3],
                    b[odd, pair, half], b[odd, pair, half + 1],
                    sums[i, j, 0], sums[i, j, 1], sums[i, j, 2], sums[i, j, 3],
                )  # fmt: skip

    def kernel(a: Any, b: Any, sizes: Any, output: Any) -> None:
        ring = shared_address(cuda.shared.array(0, np.uint8).ctypes.data)
        entry, top, left = find_tile(sizes.tiles_down, sizes.tiles_across)

        # K is walked backwards. Only its last slab can be ragged, and so the loop never meets one.
        first = cuda.blockIdx.y * sizes.slabs_per_split
        slabs = least(sizes.slabs_per_split, sizes.slabs - first)
        k = (first + slabs - 1) * depth
        a_source = copy_last_a(
            ring, cuda.local.array(a_chunks, np.int64),
            a, address_of(a, entry, top, k), sizes.m - top, sizes.k - k,
        )  # fmt: skip
        b_source = copy_last_b(
            ring + a_bytes, cuda.local.array(b_chunks, np.int64),
            b, address_of(b, entry, left, k), sizes.n - left, sizes.k - k,
        )  # fmt: skip
        end_copy_group()
        for ahead in range(1, stages - 1):
            copy(ring + ahead * stage_bytes, a_source, b_source, ahead < slabs)

        sums = cuda.local.array(sums_shape, sum_type)
        clear(sums)
        fragments = cuda.local.array(a_shape, np.int32), cuda.local.array(b_shape, np.int32)

        final_stage = narrow(ring + (stages - 1) * stage_bytes)
        stage, free_stage = ring, final_stage
        wait_for_next_slab()
        cuda.syncthreads()
        read(fragments, stage, 0)
        while slabs > np.int32(0):
            read(fragments, stage, 1)
            if steps == 4:
                copy(free_stage, a_source, b_source, slabs >= stages)
                multiply(sums, fragments, 0)
                read(fragments, stage, 2)
                multiply(sums, fragments, 1)
                read(fragments, stage, 3)
            multiply(sums, fragments, steps - 2)

            # Past this barrier, every thread's part of the next slab has arrived, and nobody
            # reads this stage any more.
            wait_for_next_slab()
            cuda.syncthreads()
            next_stage = ring if stage == final_stage else narrow(stage + stage_bytes)
            read(fragments, next_stage, 0)
            if steps == 2:
                copy(free_stage, a_source, b_source, slabs >= stages)
            multiply(sums, fragments, steps - 1)
            stage, free_stage, slabs = next_stage, stage, narrow(slabs - 1)

        if not is_split or add_splits(sums, output):
            epilogue(sums, find_warp(), ring, (entry, top, left), sizes, output)

    return kernel
