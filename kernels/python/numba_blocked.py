"""A cache-blocked CPU kernel in numba.

A thread owns a block of D. Four of its rows advance together through a panel of B, so that each
vector of B that is loaded feeds four multiply-adds.
"""

from collections.abc import Mapping

import numba
import numpy as np
from pipeline.kernels.python.widened import separate_pass, whole_gemm

from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import as_numpy
from pipeline.devices.base import Device
from pipeline.problem import Problem
from pipeline.problem.tensors import ceil_div

BLOCK_M, BLOCK_N, BLOCK_K = 64, 512, 128
LINE_BYTES = 64


@numba.njit(cache=True)
def _aligned_zeros(rows: int, cols: int, like: np.ndarray) -> np.ndarray:
    """Rows that start on cache lines. Left to the allocator, speed differs up to twofold by run."""
    line = LINE_BYTES // like.itemsize
    pitch = (cols + line - 1) // line * line
    memory = np.zeros(rows * pitch + line, like.dtype)
    start = -np.int64(memory.ctypes.data) % LINE_BYTES // like.itemsize
    return memory[start : start + rows * pitch].reshape(rows, pitch)


@numba.njit(parallel=True, fastmath={"contract"}, cache=True)
def _blocked(a: np.ndarray, b: np.ndarray, d: np.ndarray) -> None:
    (m, k), n = a.shape, b.shape[1]
    blocks_n = (n + BLOCK_N - 1) // BLOCK_N
    for block in numba.prange((m + BLOCK_M - 1) // BLOCK_M * blocks_n):
        top, left = block // blocks_n * BLOCK_M, block % blocks_n * BLOCK_N
        height, width = min(BLOCK_M, m - top), min(BLOCK_N, n - left)
        sums = _aligned_zeros(BLOCK_M, width, d)
        for front in range(0, k, BLOCK_K):
            for row in range(0, height, 4):
                s0, s1, s2, s3 = sums[row], sums[row + 1], sums[row + 2], sums[row + 3]
                for step in range(front, min(front + BLOCK_K, k)):
                    # Past the last row it is read again, and those sums are never stored.
                    a0, a1 = a[top + row, step], a[min(top + row + 1, m - 1), step]
                    a2, a3 = a[min(top + row + 2, m - 1), step], a[min(top + row + 3, m - 1), step]
                    line = b[step, left : left + width]
                    for col in range(width):
                        value = line[col]
                        s0[col] += a0 * value
                        s1[col] += a1 * value
                        s2[col] += a2 * value
                        s3[col] += a3 * value
        for row in range(height):
            for col in range(width):
                d[top + row, left + col] = sums[row, col]


def _multiply(a: np.ndarray, b: np.ndarray, d: np.ndarray) -> None:
    # A thread without a block would only be woken and waited for.
    blocks = ceil_div(d.shape[-2], BLOCK_M) * ceil_div(d.shape[-1], BLOCK_N)
    numba.set_num_threads(min(max(blocks, 1), numba.config.NUMBA_NUM_THREADS))
    for batch in np.ndindex(d.shape[:-2]):
        target = d[batch]
        sums = target if target.flags.c_contiguous else np.empty(target.shape, d.dtype)
        _blocked(np.ascontiguousarray(a[batch]), np.ascontiguousarray(b[batch]), sums)
        if sums is not target:
            target[...] = sums
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS)  # for a user's numba kernel


def _compile(problem: Problem) -> None:
    wide = np.float32 if problem.accumulator.startswith("fp32") else np.float64
    _multiply(*np.zeros((3, 1, 1), wide))


def load(device: Device, options: Mapping[str, object]) -> PythonBackend:
    version = f"numba {numba.__version__}"
    return PythonBackend(
        whole_gemm(_multiply), as_numpy, prepare=_compile, version=version, route=separate_pass
    )
