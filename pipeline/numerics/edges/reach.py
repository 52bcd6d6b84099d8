"""How far into the ends of its formats a kernel can fairly be tested."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from pipeline.formats import FORMATS, Format
from pipeline.numerics.exact_sets import STRASSEN_GROWTH
from pipeline.problem import Activation, Precision, Problem

SMALLEST_NORMAL_FP32 = 2.0**-126
SMOOTH_EXPONENT = 40  # GELU cubes its argument, and SwiGLU multiplies two
ROUNDED_INPUT_BITS = 8  # a kernel that rounds its inputs keeps bf16's subnormals at the least


@dataclass(frozen=True)
class Floor:
    """What a device loses under fp32's normal range, whatever a kernel's author intends."""

    inputs: bool = False
    sums: bool = False


@dataclass(frozen=True)
class Reach:
    """All that the edge sets take from a problem's formats and a kernel's precision."""

    output: Format
    sums: Format
    alpha: float
    activation: Activation
    product_bits: int  # the widest significand that the kernel keeps in a product
    input_bits: int  # and in an operand
    flush_inputs: bool
    flush_outputs: bool
    floor: Floor
    narrow_sums: bool  # a sum may pass through D's format, or fp16, before the epilogue
    headroom: int  # by this factor, adding rows or columns to each other may enlarge a value
    widened_weights: Format | None = None  # a weight times its scale may be rounded to this
    largest_code: float = 0  # where codes and zero points may be multiplied apart, then subtracted

    def sum_exponent(self, output_exponent: int) -> int:
        """Of the sum that gives such an output. With SwiGLU the sets make gate and up equal."""
        return output_exponent // 2 if self.activation is Activation.SWIGLU else output_exponent

    def admits(self, values: np.ndarray, format: Format) -> np.ndarray:
        """Which of these values the kernel must be able to read."""
        size = np.abs(values)
        least = max(
            2.0**format.min_exponent if self.flush_inputs else 0,
            SMALLEST_NORMAL_FP32 if self.floor.inputs else 0,
        )
        narrowed = _is_exact(size, min(self.input_bits, 1 if self.headroom > 1 else 64), format)
        if format.min_exponent > -126:  # such a format may be widened first
            narrowed |= _is_exact(size, 1, FORMATS["fp64"])
        return np.asarray(narrowed & (size >= least))

    def is_fair(
        self, a: np.ndarray, b: np.ndarray, scale_a: np.ndarray, scale_b: np.ndarray
    ) -> np.ndarray:
        """Where the product of these comes out the same, whatever order a kernel multiplies in."""
        given = [np.abs(each).astype(np.longdouble) for each in (a, b, scale_a, scale_b)]
        alpha = abs(self.alpha) or 1.0
        product = functools.reduce(np.multiply, given)
        result = product * alpha
        may_overflow = self.activation is Activation.IDENTITY and not self.output.saturates
        overflows = may_overflow & (result >= 2 * np.longdouble(self.sums.largest))
        overflows &= self.headroom == 1 and self.output.largest <= self.sums.largest
        overflows &= self.alpha != 0
        for first, second in ((0, 2), (1, 3), (2, 3)):  # as infinity, these would meet zeros
            overflows = overflows & (
                given[first] * given[second] * max(alpha, 1) <= self.sums.largest
            )
        fair = _is_exact(product, self.product_bits, None)
        varying = [index for index, each in enumerate(given) if (each != 1).any()]
        for count in range(1, len(varying) + 1):
            for chosen in itertools.combinations(varying, count):
                part = functools.reduce(np.multiply, (given[index] for index in chosen))
                is_sum = count == len(varying) or {0, 1} <= set(chosen)
                for factor in {1.0, alpha}:
                    fits = self._fits(part * factor, factor, is_sum)
                    fair = fair & (fits | (overflows & is_sum))
        if wide := self.widened_weights:
            for each in (given[3], given[1] * given[3]):
                fair = fair & _is_exact(each, wide.precision, wide) & (each <= wide.largest)
        if self.largest_code:
            factors = np.maximum(given[0], 1) * np.maximum(given[3], 1) * max(alpha, 1)
            fair = fair & (factors * self.largest_code <= self.sums.largest)
        smallest = 2.0**self.output.min_exponent
        if self.flush_outputs:
            fair &= result >= smallest
        if self.narrow_sums:
            top = min(self.output.largest, FORMATS["fp16"].largest) / 2
            for each in (given[0] * given[1], product, result):
                fair &= (max(smallest, 2.0**-14) <= each) & (each <= top)
        if self.activation.is_smooth:
            fair &= (result >= 2.0**-SMOOTH_EXPONENT) & (result <= 2.0**SMOOTH_EXPONENT)
        return np.asarray(fair | (product == 0))

    def _fits(self, size: np.ndarray, alpha: float, is_sum: bool) -> np.ndarray:
        smallest, largest = 2.0**self.sums.min_exponent, self.sums.largest / self.headroom
        if math.frexp(alpha)[0] != 0.5:  # it rounds, and must do so by a small share only
            return np.asarray((2 * smallest <= size) & (size <= largest / 2))
        fits = (size <= largest) & _is_exact(size, self.sums.precision, self.sums)
        if self.flush_outputs or self.floor.inputs or (self.floor.sums and is_sum):
            fits &= size >= smallest
        return np.asarray(fits)


def reach_for(problem: Problem, precision: Precision, floor: Floor) -> Reach:
    scaled = problem.a.scaling != "none" or problem.b.scaling != "none"
    names = (problem.a.format, problem.b.format, problem.d.format)
    in_fp64 = problem.accumulator == "fp64" and not scaled and "fp64" in names
    sums = FORMATS["fp64" if in_fp64 else "fp32"]
    kept = min(precision.accumulator_bits, precision.alignment_bits + 1, sums.precision)
    a, b = FORMATS[problem.a.format], FORMATS[problem.b.format]
    return Reach(
        FORMATS[problem.d.format],
        sums,
        problem.alpha,
        problem.activation,
        product_bits=min(kept, precision.partial_bits or kept),
        input_bits=min(precision.input_bits, ROUNDED_INPUT_BITS) or 64,
        flush_inputs=bool(precision.flush_inputs),
        flush_outputs=bool(precision.flush_outputs),
        floor=Floor() if in_fp64 else floor,
        narrow_sums=bool(precision.partial_bits or precision.epilogue_bits) or kept <= 11,
        headroom=STRASSEN_GROWTH**precision.strassen_levels,
        widened_weights=a if problem.is_weight_only and precision.input_bits else None,
        largest_code=b.largest if b.has_zero_points else 0,
    )


def _is_exact(size: np.ndarray, bits: int, within: Format | None) -> np.ndarray:
    """Whether so many significand bits hold it, with no exponent below that format's."""
    exponent = np.frexp(size)[1] - 1
    if within:
        exponent = np.maximum(exponent, within.min_exponent)
    return np.asarray(np.ldexp(size, bits - 1 - exponent) % 1 == 0)
