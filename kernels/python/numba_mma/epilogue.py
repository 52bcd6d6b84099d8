"""From a block's sums to D.

`mma` leaves each lane with scattered pairs of sums. They go through shared memory, after which a
thread takes a *run* of eight neighbours at a time, and a warp writes whole cache lines. The
layers' sums are added on the way. A row there holds the first halves of its runs and then the
second halves, so that neighbouring threads read neighbouring banks.
"""

import math
from typing import Any

import numpy as np
from pipeline.kernels.python.numba_mma import instructions
from pipeline.kernels.python.numba_mma.design import CHUNK_BYTES, RUN, Design
from pipeline.kernels.python.numba_mma.inline_ptx import cuda, device
from pipeline.kernels.python.numba_mma.instructions import divide, store_16_bytes

from pipeline.formats import FORMATS

GELU_LINEAR = np.float32(-2 * math.sqrt(2 / math.pi))
GELU_CUBIC = np.float32(GELU_LINEAR * 0.044715)
ONE = np.float32(1)


def identity(x: Any) -> Any:
    return x


def relu(x: Any) -> Any:
    return np.float32(0) if x < 0 else x


def gelu(x: Any) -> Any:
    """x (1 + tanh u) / 2 equals x / (1 + e^-2u), which does not cancel for negative x."""
    return x / (ONE + math.exp(x * (GELU_LINEAR + GELU_CUBIC * x * x)))


ACTIVATIONS = {"identity": identity, "relu": relu, "gelu": gelu}


@device
def address_of(matrix: Any, entry: int, row: int, col: int) -> Any:
    start = matrix.address + entry * matrix.batch_stride
    return start + row * matrix.row_stride + col * matrix.col_stride


def make_finisher(design: Design) -> Any:
    real = np.float64 if design.is_integer else np.float32  # either holds a sum exactly
    has_c, has_bias, is_scaled = bool(design.c_format), bool(design.bias_format), design.is_scaled
    load_c = instructions.load_value(design.c_format or "fp32")
    load_bias = instructions.load_value(design.bias_format or "fp32")
    load_scale = instructions.load_value("fp32")
    activate = device(ACTIVATIONS[design.activation])
    bits = FORMATS[design.d_format].bits
    round_to_word, store_code = (
        instructions.round_to_word(design.d_format),
        instructions.store_code(bits),
    )
    per_word = 32 // bits

    @device
    def value_of(total: Any, output: Any, entry: int, row: int, col: int) -> Any:
        value = real(total)
        if is_scaled:
            value *= load_scale(address_of(output.scale_a, entry, row, col))
            value *= load_scale(address_of(output.scale_b, entry, row, col))
        value *= real(output.alpha)
        if has_c:
            value += real(output.beta) * load_c(address_of(output.c, entry, row, col))
        if has_bias:
            value += load_bias(address_of(output.bias, entry, row, col))
        return activate(value)

    def one_value(values: Any, i: int) -> Any:
        return round_to_word(values[i])

    def two_values(values: Any, i: int) -> Any:
        return round_to_word(values[2 * i + 1], values[2 * i])

    word = device(one_value if per_word == 1 else two_values)

    @device
    def finish(run: Any, output: Any, entry: int, row: int, col: int, n: int) -> None:
        values = cuda.local.array(RUN, real)
        for i in range(RUN):
            values[i] = value_of(run[i], output, entry, row, min(col + i, n - 1))
        to = address_of(output.d, entry, row, col)
        if col + RUN <= n and to & (CHUNK_BYTES - 1) == 0:
            for chunk in range(RUN // per_word // 4):
                i = 4 * chunk
                low = word(values, i), word(values, i + 1)
                high = word(values, i + 2), word(values, i + 3)
                store_16_bytes(to + chunk * CHUNK_BYTES, low[0], low[1], high[0], high[1])
        else:
            for i in range(RUN):
                if col + i < n:
                    code = word(values, i // per_word) >> i % per_word * bits
                    store_code(to + i * (bits // 8), code)

    return finish


def make_epilogue(design: Design) -> Any:
    tile = design.tile
    rows, cols, threads, pitch = tile.rows, tile.cols, tile.threads, tile.sums_pitch_bytes
    down, across, _ = tile.sums_shape
    layers, runs_across, second_halves = tile.layers, cols // RUN, pitch // 2
    rows_at_once = threads // runs_across
    sum_type = np.int32 if design.is_integer else np.float32
    to_shared, from_shared = instructions.sums_in_shared(design.is_integer)
    finish = make_finisher(design)

    @device
    def share(sums: Any, warp: Any, shared: int) -> None:
        cuda.syncthreads()  # others may still be reading the ring
        (layer, row, col), lane = warp, cuda.threadIdx.x & 31
        first = shared + (layer * rows + row + (lane >> 2)) * pitch + col // RUN * CHUNK_BYTES
        first += (lane >> 1 & 1) * second_halves + (lane & 1) * 8
        for i in range(down):
            for j in range(across):
                at = first + 16 * i * pitch + j * CHUNK_BYTES
                to_shared(at, sums[i, j, 0], sums[i, j, 1])
                to_shared(at + 8 * pitch, sums[i, j, 2], sums[i, j, 3])
        cuda.syncthreads()

    @device
    def gather(run: Any, at: int) -> None:
        run[0], run[1], run[2], run[3] = from_shared(at)
        run[4], run[5], run[6], run[7] = from_shared(at + second_halves)
        for layer in range(1, layers):
            for half in range(2):
                part = from_shared(at + layer * rows * pitch + half * second_halves)
                for i in range(4):
                    run[4 * half + i] += part[i]

    @device
    def epilogue(sums: Any, warp: Any, shared: int, place: Any, sizes: Any, output: Any) -> None:
        share(sums, warp, shared)
        entry, top, left = place
        run = cuda.local.array(RUN, sum_type)
        row, place_in_row = divide(cuda.threadIdx.x, runs_across)
        col = place_in_row * RUN
        if row >= rows_at_once or left + col >= sizes.n:
            return
        while row < min(rows, sizes.m - top):
            gather(run, shared + row * pitch + place_in_row * CHUNK_BYTES)
            finish(run, output, entry, top + row, left + col, sizes.n)
            row += rows_at_once

    return epilogue
