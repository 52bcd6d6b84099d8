"""Kernels for any problem that are right on values near 1, and wrong somewhere else."""

import ml_dtypes
import numpy as np
from pipeline.kernels.python.widened import whole_gemm

honest = whole_gemm(np.matmul)


def limits(dtype):
    return ml_dtypes.finfo(dtype)


def wide(values):
    return values.astype(np.float64)


# What may happen to one tensor. Each takes its values in float64, and its type.


def flushed(x, dtype):
    return np.where(
        abs(x) < max(float(limits(dtype).smallest_normal), 2.0**-126 * (dtype != "f8")), 0, x
    )


def with_hidden_bit(x, dtype):
    least = float(limits(dtype).smallest_normal)
    return np.where((abs(x) < least) & (x != 0), np.copysign(least / 2 + abs(x) / 2, x), x)


def without_smallest(x, dtype):
    return np.where(abs(x) == float(limits(dtype).smallest_subnormal), 0, x)


def top_exponent_is_infinite(x, dtype):
    return np.where(abs(x) >= 2.0 ** (limits(dtype).maxexp - 1), x * np.inf, x)


def top_halved(x, dtype):
    return np.where(abs(x) >= 2.0 ** (limits(dtype).maxexp - 1), x / 2, x)


def through_fp16(x, dtype):
    return wide(x.astype(np.float16))


def through_fp32(x, dtype):
    """Only its range: the significand stays."""
    return np.where(abs(x) < 1e-45, 0, np.where(abs(x) > 4e38, x * np.inf, x))


def without_tiny(x, dtype):
    return np.where(abs(x) < 1e-30, 0, x)


def clamped(x, dtype):
    return x.clip(-1e30, 1e30)


def saturated(x, dtype):
    return x.clip(-float(limits(dtype).max), float(limits(dtype).max))


def overflows_to_nan(x, dtype):
    return np.where(abs(x) > 1.1 * float(limits(dtype).max), np.nan, x)


def overflow_loses_its_sign(x, dtype):
    return np.where(abs(x) > 1.1 * float(limits(dtype).max), abs(x), x)


def subnormals_truncated(x, dtype):
    step = float(limits(dtype).smallest_subnormal)
    return np.where(abs(x) < float(limits(dtype).smallest_normal), np.trunc(x / step) * step, x)


def symmetric(x, dtype):
    return np.maximum(x, -127)


def misreading(name, fault):
    def gemm(a, b, d, problem, **given):
        arrays = {"a": a, "b": b, **given}
        arrays[name] = fault(wide(arrays[name]), arrays[name].dtype)
        honest(d=d, problem=problem, **arrays)

    return gemm


def miswriting(fault):
    def gemm(a, b, d, problem, **given):
        honest(a, b, sums := np.empty(d.shape), problem, **given)
        sums = fault(sums, d.dtype)
        sums = saturated(sums, d.dtype) if d.itemsize == 1 else sums
        d[...] = sums if d.dtype == np.float64 else sums.astype(np.float32)

    return gemm


def casts_output(a, b, d, problem, **given):
    """An 8-bit type's cast gives NaN or infinity, where it should saturate."""
    honest(a, b, sums := np.empty(d.shape, np.float32), problem, **given)
    d[...] = sums


def skips_zero_rows(a, b, d, problem, **given):
    honest(a, b, full := np.empty_like(d), problem, **given)
    live = wide(a).any(-1)
    d[live] = full[live]


def skips_zero_columns(a, b, d, problem, **given):
    honest(a, b, full := np.empty_like(d), problem, **given)
    live = wide(b).reshape(-1, b.shape[-1]).any(0)
    d[..., live] = full[..., live]


def zero_rows_miss_the_epilogue(a, b, d, problem, **given):
    honest(a, b, d, problem, **given)
    d[~wide(a).any(-1)] = 0


def divides_by_each_rows_largest(a, b, d, problem, **given):
    largest = np.exp2(np.floor(np.log2(abs(wide(a)).max(-1, keepdims=True))))
    honest(wide(a) / largest * largest, b, d, problem, **given)
