"""Copies an operand that the kernel cannot read as it lies into aligned lines that run along K."""

from typing import Any

import numpy as np
from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import CHUNK_BYTES, PACKING_THREADS, Packing
from pipeline.kernels.python.numba_mma.epilogue import address_of
from pipeline.kernels.python.numba_mma.inline_ptx import cuda
from pipeline.kernels.python.numba_mma.instructions import store_16_bytes


def make_packer(design: Packing) -> Any:
    element_bytes = design.element_bytes
    per_chunk, per_word, bits = CHUNK_BYTES // element_bytes, 4 // element_bytes, 8 * element_bytes
    load_code = instructions.load_code(bits)

    def pack(source: Any, to: Any, batch: int, lines: int, k: int) -> None:
        """A thread gathers one chunk. Its neighbours read neighbouring addresses."""
        chunks = to.row_stride // CHUNK_BYTES
        entry, index = divmod(cuda.blockIdx.x * PACKING_THREADS + cuda.threadIdx.x, lines * chunks)
        if entry >= batch:
            return
        if source.col_stride == element_bytes:
            line, chunk = divmod(index, chunks)
        else:
            chunk, line = divmod(index, lines)
        first = chunk * per_chunk
        words = cuda.local.array(4, np.int64)
        words[0] = words[1] = words[2] = words[3] = 0
        for i in range(per_chunk):
            if first + i < k:
                code = load_code(address_of(source, entry, line, first + i))
                words[i // per_word] |= code << i % per_word * bits
        store_16_bytes(address_of(to, entry, line, first), words[0], words[1], words[2], words[3])

    return pack
