"""Adds up the blocks that share a tile, when K is split.

Each leaves its sums in the workspace, in the order that its threads hold them. The last to arrive
adds them all in a fixed order, so that the result does not depend on which block that is.
"""

from typing import Any

import numpy as np
from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import CHUNK_BYTES, Design
from pipeline.kernels.python.numba_mma.inline_ptx import cuda, device
from pipeline.kernels.python.numba_mma.instructions import count_up_to, narrow


@device
def clear(registers: Any) -> None:
    for i in range(registers.shape[0]):
        for j in range(registers.shape[1]):
            registers[i, j, 0] = registers[i, j, 1] = registers[i, j, 2] = registers[i, j, 3] = 0


@device
def is_last_to_arrive(counter: int) -> Any:
    """The last one also puts the counter back to 0, for the next launch."""
    cuda.syncthreads()
    is_last = False
    if cuda.threadIdx.x == 0:
        is_last = count_up_to(counter, cuda.gridDim.y - 1) == cuda.gridDim.y - 1
    return cuda.syncthreads_or(np.int32(is_last))


def make_split_adder(design: Design) -> Any:
    tile = design.tile
    down, across, _ = tile.sums_shape
    pitch, block_bytes = tile.threads * CHUNK_BYTES, tile.sums_bytes
    store, load = instructions.sums_in_workspace(design.is_integer)

    @device
    def add_splits(sums: Any, output: Any) -> bool:
        """True in the one block whose `sums` are now the totals."""
        first = output.partial_sums + cuda.blockIdx.x * cuda.gridDim.y * block_bytes
        first += cuda.threadIdx.x * CHUNK_BYTES
        for i in range(down):
            for j in range(across):
                at = first + cuda.blockIdx.y * block_bytes + (i * across + j) * pitch
                store(at, sums[i, j, 0], sums[i, j, 1], sums[i, j, 2], sums[i, j, 3])
        if not is_last_to_arrive(output.counters + 4 * cuda.blockIdx.x):
            return False
        clear(sums)
        split = narrow(0)  # unrolled, this loop would run out of registers
        while split < cuda.gridDim.y:
            for i in range(down):
                for j in range(across):
                    part = load(first + split * block_bytes + (i * across + j) * pitch)
                    for each in range(4):
                        sums[i, j, each] += part[each]
            split = narrow(split + 1)
        return True

    return add_splits
