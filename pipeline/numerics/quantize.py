"""From real values to codes and scales, in float32 as the frameworks do it."""

from typing import NamedTuple

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import decode, encode, round_to
from pipeline.problem import Scaling
from pipeline.problem.dtypes import ScaleRule
from pipeline.problem.tensors import ceil_div

SMALLEST_NVFP4_SCALE = 2.0**-6  # e4m3's smallest normal number


class Quantised(NamedTuple):
    """Some lines of an operand: codes [outer, K], and values for each of their blocks."""

    codes: np.ndarray
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None


def tensor_scale(largest: float, format: str, scaling: Scaling) -> np.float32:
    """Puts the largest magnitude at the top of what the codes and block scales can reach."""
    reach = FORMATS[format].largest * (FORMATS[scaling.format].largest if scaling.format else 1)
    return np.float32(largest) / np.float32(reach) or np.float32(1)  # never 0, even by underflow


def spread(scales: np.ndarray, scaling: Scaling, shape: tuple[int, ...]) -> np.ndarray:
    """The scale of each element of an [outer, K] matrix."""
    rows, k = shape
    return scales.repeat(scaling.outer, 0)[:rows].repeat(scaling.depth or k, 1)[:, :k]


def quantize(
    values: np.ndarray, format: str, scaling: Scaling, rule: ScaleRule, whole: np.float32
) -> tuple[np.ndarray, np.ndarray | None]:
    """The codes of values[outer, K], and its block scales as values. `whole` is the tensor's."""
    if not scaling.format:
        return encode(values / whole if scaling.per_tensor else values, format), None
    largest = _block_largest(values, scaling)
    top = np.float32(FORMATS[format].largest)
    if scaling.format == "e8m0":
        scales = _power_of_two_scales(largest, float(top), rule)
    elif scaling.format == "e4m3":
        wanted = np.maximum(largest / top / whole, np.float32(SMALLEST_NVFP4_SCALE))
        scales = decode(encode(wanted, "e4m3"), "e4m3").astype(np.float32)
    else:
        scales = np.where(largest / top > 0, largest / top, np.float32(1))
    return encode(values / spread(scales * whole, scaling, values.shape), format), scales


def quantize_groups(values: np.ndarray, format: str, scaling: Scaling) -> Quantised:
    """Integers with 16-bit scales. Codes are rounded against the scale as it is stored."""
    assert scaling.format
    spec, stored = FORMATS[format], FORMATS[scaling.format]
    low, high = group_ranges(values, scaling)
    if not scaling.zero_points:
        high = np.maximum(high, -low)
        low = -high
    steps = np.float32(spec.largest - spec.lowest)
    wanted = np.where(high > low, (high / 2 - low / 2) / (steps / 2), 1)
    least = 2.0 ** (stored.min_exponent + 1 - stored.precision)
    scales = round_to(wanted.clip(least, stored.largest), stored.name).astype(np.float32)
    codes = np.rint(values / spread(scales, scaling, values.shape))
    if not scaling.zero_points:
        return Quantised(encode(codes, format), scales)
    zeros = np.rint(-low / scales).clip(0, spec.largest)
    return Quantised(encode(codes + spread(zeros, scaling, values.shape), format), scales, zeros)


def group_ranges(values: np.ndarray, scaling: Scaling) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest value of each group, with zero always between them."""
    starts = np.arange(0, values.shape[1], scaling.depth)
    low, high = (each.reduceat(values, starts, 1) for each in (np.minimum, np.maximum))
    return np.minimum(low, 0), np.maximum(high, 0)


def with_zero_points(
    values: np.ndarray, format: str, scaling: Scaling, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Codes that stand for these whole numbers, and any zero points that leave them room."""
    low, high = group_ranges(values, scaling)
    zeros = rng.integers(-low, FORMATS[format].largest - high, endpoint=True)
    return encode(values + spread(zeros, scaling, values.shape), format), zeros


def _block_largest(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    rows, k = values.shape
    outer, depth = scaling.outer, scaling.depth or k
    padded = np.zeros((ceil_div(rows, outer) * outer, ceil_div(k, depth) * depth), np.float32)
    np.abs(values, out=padded[:rows, :k])
    return np.asarray(padded.reshape(-1, outer, padded.shape[1] // depth, depth).max(axis=(1, 3)))


def _power_of_two_scales(largest: np.ndarray, top: float, rule: ScaleRule) -> np.ndarray:
    """OCP's rule, "floor", can clip a block's largest element. NVIDIA's, "ceil", never does."""
    fraction, exponent = np.frexp(largest)
    top_fraction, top_exponent = np.frexp(top)
    exponent = exponent - top_exponent + (rule == "ceil") * (fraction > top_fraction)
    return np.asarray(np.ldexp(np.float32(1), np.where(largest, exponent, -127).clip(-127, 127)))
