"""What each output should be before its final rounding, and how far from that it may lie.

docs/reference/validation.md derives these. Nothing here is tuned to a kernel.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.allowances import declared_slack
from pipeline.numerics.input_set import InputSet, sides
from pipeline.problem import Activation, Precision, Problem, Role

GELU_SLOPE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
STEEPEST_GELU, STEEPEST_SILU = 1.13, 1.1


@dataclass(frozen=True)
class Expected:
    value: np.ndarray
    slack: np.ndarray | float


def roundoff(problem: Problem) -> float:
    """Of one operation in the accumulator. In fp64 the reference's own error doubles it."""
    return {"int32": 0.0, "fp64": 2.0**-52}.get(problem.accumulator, 2.0**-24)


def needs_squares(inputs: InputSet) -> bool:
    return not (inputs.exact_epilogue or inputs.products or inputs.problem.accumulator == "int32")


def relative_slack(problem: Problem, precision: Precision, terms: int) -> tuple[float, float]:
    """ε, which multiplies |r| + 4q, and the factor of the bias that truncation adds."""
    unit = roundoff(problem)
    if not unit:
        return 0.0, 0.0
    epsilon, bias = unit * (2 + 2 * math.sqrt(terms)), 0.0
    kept_bits = min(precision.alignment_bits, precision.accumulator_bits - 1)
    if precision.block or 2.0**-kept_bits > 2 * unit:
        chain = min(terms, precision.chain or terms)
        epsilon += unit * chain / (precision.block or chain) + 2.0**-kept_bits * (1 + chain**0.5)
        bias = 2.0**-kept_bits * chain / 2
    if precision.input_bits and any(
        side.scaling.depth
        or (problem.is_weight_only and side.scaling.format)
        or precision.input_bits < FORMATS[side.format].precision
        for side in sides(problem)
    ):
        epsilon += 2.0 ** (2 - precision.input_bits)
    if precision.partial_bits:
        epsilon += 2.0**-precision.partial_bits * 2 * math.sqrt(max(2, precision.partials))
    return epsilon, bias


def sum_slack(
    problem: Problem, precision: Precision, terms: int, sums: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    epsilon, bias = relative_slack(problem, precision, terms)
    size, norm = np.abs(sums), np.sqrt(squares)
    slack = epsilon * (size + 4 * norm)
    if bias:
        # Truncation errors add up only as far as the terms share a sign.
        one_signed = np.minimum(1, size / (norm * math.sqrt(terms) + 1e-300))
        slack += bias * size * one_signed
    # Products below the accumulator's normal range may be flushed to zero.
    return np.asarray(slack + (terms * 2.0**-126 if problem.accumulator.startswith("fp32") else 0))


def before_activation(
    inputs: InputSet,
    precision: Precision,
    at: tuple[int, slice],
    sums: np.ndarray,
    squares: np.ndarray | None,
) -> Expected:
    """alpha·A·B + beta·C + bias, for the rows `at` of one batch."""
    problem = inputs.problem
    value = sums if problem.alpha == 1 else problem.alpha * sums
    addends = []
    if problem.beta:
        addends.append(problem.beta * inputs.stored[Role.C].values(*at))
    if Role.BIAS in inputs.stored:
        addends.append(inputs.stored[Role.BIAS].values(0))
    total = sum(addends, value)
    early: np.ndarray | float = 0.0
    if precision.epilogue_bits:  # before the addends join, between them, after, or each time
        between = np.abs(value + addends[0]) if len(addends) == 2 else 0
        early = 2.0**-precision.epilogue_bits * (np.abs(value) + between + np.abs(total))
    if inputs.products:
        if not inputs.exact_epilogue:  # alpha or beta is rounded, and so is the product with it
            early = early + 2 * roundoff(problem) * np.abs(total)
        return Expected(total, np.where(np.isfinite(total), early, 0))
    early = early + declared_slack(inputs, precision, at)
    if squares is None:
        return Expected(total, early)

    if inputs.exact_sums:
        # Only the epilogue can round: in the full accumulator, and in any partial sum it goes into.
        full = Precision.default(problem.accumulator.removesuffix("_fast"))
        precision = replace(
            full, block=0, partial_bits=precision.partial_bits, partials=precision.partials
        )
    slack = abs(problem.alpha) * sum_slack(problem, precision, problem.k, sums, squares)
    if problem.alpha != 1:
        slack += 2 * roundoff(problem) * np.abs(value)
    for addend in addends:
        # A kernel may start its sum from an addend, which then rounds with every partial sum.
        slack += relative_slack(problem, precision, problem.k)[0] * np.abs(addend)
    return Expected(total, slack + early)


def after_activation(
    inputs: InputSet, precision: Precision, at: tuple[int, slice], before: Expected
) -> Expected:
    problem, x, slack = inputs.problem, before.value, before.slack
    activation, unit = problem.activation, roundoff(problem)
    tanh_error = 2.0**-precision.tanh_bits
    if activation is Activation.IDENTITY:
        return before
    if activation is Activation.RELU:
        return Expected(np.maximum(x, 0), np.clip(x + slack, 0, slack))
    if activation is Activation.GELU:
        return Expected(gelu(x), STEEPEST_GELU * slack + np.abs(x) * (tanh_error / 2 + 4 * unit))
    if activation is Activation.SWIGLU:
        return _swiglu(before, precision, unit)

    saved = inputs.stored[Role.AUX_IN].values(*at)
    if activation is Activation.DRELU:
        return Expected(x * saved, slack * saved)
    tanh = _gelu_tanh(saved)
    steepness = saved * GELU_SLOPE * (1 + 3 * GELU_CUBIC * saved * saved)
    slope = (1 + tanh) / 2 + steepness * (1 - tanh * tanh) / 2
    slope_error = (tanh_error + 4 * unit) * (1 + np.abs(steepness))
    return Expected(x * slope, np.abs(slope) * slack + np.abs(x) * slope_error)


def _swiglu(before: Expected, precision: Precision, unit: float) -> Expected:
    # An unfused kernel that keeps its steps in fp16 meets that format's subnormals.
    fp16 = FORMATS["fp16"]
    lost = (
        2.0 ** (fp16.min_exponent - fp16.precision)
        if precision.epilogue_bits == fp16.precision
        else 0.0
    )
    gate, up = np.split(before.value, 2, axis=-1)
    slacks = np.broadcast_to(before.slack + lost, before.value.shape)
    gate_slack, up_slack = np.split(slacks, 2, axis=-1)
    silu, size = gate * sigmoid(gate), np.abs(gate) + gate_slack
    silu_slack = size * (2.0**-precision.tanh_bits / 2 + 4 * unit) + lost
    if gate_slack.any():
        slope = np.minimum(STEEPEST_SILU, sigmoid(gate + gate_slack) * (1 + size))
        silu_slack += slope * gate_slack
    if precision.epilogue_bits:
        silu_slack += 2.0**-precision.epilogue_bits * (np.abs(silu) + silu_slack)
    return Expected(silu * up, silu_slack * (np.abs(up) + up_slack) + np.abs(silu) * up_slack)


def sigmoid(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def gelu(x: np.ndarray) -> np.ndarray:
    return np.asarray(x / 2 * (1 + _gelu_tanh(x)))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return np.asarray(np.tanh(GELU_SLOPE * x * (1 + GELU_CUBIC * x * x)))


def column_totals(d: Expected) -> np.ndarray:
    """What `bias_gradient` needs from some rows of D; those of all rows are added up."""
    slack = np.broadcast_to(d.slack, d.value.shape)
    return np.stack([d.value.sum(0), np.square(d.value).sum(0), slack.sum(0)])


def bias_gradient(problem: Problem, precision: Precision, totals: np.ndarray) -> Expected:
    """The terms carry their own slack, and may be summed before or after D's rounding."""
    sums, squares, carried = totals
    output = FORMATS[problem.d.format]
    term_rounding = 0 if output.is_integer else 2.0**-output.precision
    own = sum_slack(problem, precision, problem.m, sums, squares)
    return Expected(sums, carried + own + term_rounding * (np.abs(sums) + 4 * np.sqrt(squares)))
