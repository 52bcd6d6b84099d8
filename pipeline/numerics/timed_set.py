"""The inputs that are timed, drawn as `init=` says."""

from typing import Any

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import encode
from pipeline.numerics.input_set import TIMED, InputSet, Side, group_offsets, sides
from pipeline.numerics.quantization_error import Source, sampled_error
from pipeline.numerics.quantize import Quantised, quantize, quantize_groups, tensor_scale
from pipeline.numerics.storage import Stored
from pipeline.numerics.threads import map_pieces
from pipeline.problem import Case, Role

UNROUNDED_INITS = ("pattern", "ones", "zeros")
PATTERN_PERIOD = 31
OUTLIER_SHARE, OUTLIER_FACTOR = 0.001, 20
INTEGER_FACTORS = {"normal": 32, "uniform": 127, "outliers": 4, "pattern": 16}


def timed_set(case: Case) -> InputSet:
    problem = case.problem
    stored = other_inputs(case)
    sources = [_source(case, side) for side in sides(problem)]
    for side, source in zip(sides(problem), sources, strict=True):
        stored |= rounded_operand(side, source, case.seed, unit_scales=case.init in UNROUNDED_INITS)
    inputs = InputSet(TIMED, problem, stored)
    if case.init in UNROUNDED_INITS:
        return inputs
    return InputSet(TIMED, problem, stored, quantization_error=sampled_error(inputs, sources))


def other_inputs(case: Case) -> dict[Role, Stored]:
    """C, the bias and the rest: everything but the operands and their scales."""
    stored = group_offsets(case.problem)
    for role in (Role.C, Role.BIAS, Role.AUX_IN):
        if tensor := case.problem.tensors.get(role):
            rng = np.random.default_rng([case.seed, role])
            shape = (tensor.batch * tensor.rows, tensor.cols)
            if tensor.format == "bit":
                values = rng.integers(2, size=shape, dtype=np.uint8)
            else:
                values = _draw(case.init, rng, tensor.format, shape, role)
            stored[role] = Stored.of_values(tensor, values.reshape(tensor.shape))
    return stored


def rounded_operand(
    side: Side, source: Source, seed: int = 0, unit_scales: bool = False
) -> dict[Role, Stored]:
    scaling, whole, orders = side.scaling, np.float32(1), side.orders(seed)
    if scaling.per_tensor and not unit_scales:
        largest = max(map_pieces(lambda piece: float(np.abs(source(*piece)).max()), side.pieces()))
        whole = tensor_scale(largest, side.format, scaling)

    def draw(batch: int, rows: slice) -> Quantised:
        values = source(batch, rows)
        values = values[:, orders[batch]] if orders else values
        if unit_scales:
            ones = np.ones(side.scale_shape(rows))
            if middle := side.middle_code:
                return Quantised(encode(values + middle, side.format), ones, middle * ones)
            return Quantised(encode(values, side.format), ones)
        if scaling.format in ("bf16", "fp16"):
            return quantize_groups(values, side.format, scaling)
        return Quantised(*quantize(values, side.format, scaling, side.problem.scale_rule, whole))

    return side.build(draw, float(whole), orders)


def _source(case: Case, side: Side) -> Source:
    # Integers with scales are rounded from the same real numbers as every other format.
    is_scaled = side.problem.has_integer_weights and case.init not in UNROUNDED_INITS
    format = "fp32" if is_scaled else side.signed_format

    def source(batch: int, rows: slice) -> np.ndarray:
        rng = np.random.default_rng([case.seed, side.role, batch, rows.start])
        shape = (rows.stop - rows.start, case.problem.k)
        return _draw(case.init, rng, format, shape, side.role + batch + rows.start)

    return source


def _draw(
    init: str, rng: np.random.Generator, format: str, shape: tuple[int, int], phase: int
) -> np.ndarray:
    kind: Any = np.float64 if format == "fp64" else np.float32
    if init == "uniform":
        values = rng.random(shape, kind)
    elif init == "pattern":
        row, col = np.indices(shape, np.int32, sparse=True)
        place = (3 * ((row + phase) % PATTERN_PERIOD) + 7 * (col % PATTERN_PERIOD)) % PATTERN_PERIOD
        values = (place - PATTERN_PERIOD // 2).astype(kind) / (4 if format == "e2m1" else 16)
    elif init in ("ones", "zeros"):
        values = np.full(shape, init == "ones", kind)
    else:
        values = rng.standard_normal(shape, kind)
        if init == "outliers":
            values[rng.random(shape, np.float32) < OUTLIER_SHARE] *= OUTLIER_FACTOR
    if FORMATS[format].is_integer:
        top = min(127, FORMATS[format].largest)
        return np.asarray(np.clip(values * INTEGER_FACTORS.get(init, 1), -top, top))
    return values
