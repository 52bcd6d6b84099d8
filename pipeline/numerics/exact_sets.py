"""Inputs whose sums no order of addition can round, so the output is known to the last bit.

Operands are whole multiples of a unit, and A is thinned until every Σ|a·b| fits the narrowest
accumulator that the kernel declares.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import encode
from pipeline.numerics.input_set import InputSet, Side, group_offsets, sides
from pipeline.numerics.quantize import Quantised, spread, with_zero_points
from pipeline.numerics.storage import Stored, negate_columns
from pipeline.problem import Activation, Case, Precision, Problem, Role, Tensor
from pipeline.problem.tensors import ceil_div

BASIC_SETS = ("signs", "heavy", "single")
# Just past what int8, e4m3 and e5m2 can absorb, so that every route of an MX kernel is taken.
SPREAD_SETS = ("spread4", "spread15", "spread29")
# `signs` with one element of A negated, then one of B too. They expose a stored result that is
# looked up by a sample of the inputs.
TWIN_SETS = ("twin_a", "twin_b")

E2M1_IN_HALVES = np.array([1, 2, 3, 4, 6, 8, 12], np.float32)
SCALE_RANGE = 4  # block scales are 1, 2 or 4
BENDING_GATE = 32  # sums that are scaled to fit this lie mostly where silu is far from ReLU
STRASSEN_GROWTH = 10  # of the largest intermediate sum, with each level


@dataclass(frozen=True)
class Room:
    """All that the exact sets take from a precision, so kernels of equal room share them."""

    total: int  # the largest Σ|a·b| that stays exact, before scales
    per_term: int  # the largest |a·b| of which a whole chain still fits the narrow accumulator
    word_bits: int  # the narrowest significand that a sum passes through
    input_bits: int  # 0 for all that the formats have
    split_bits: int = 0  # where both factors are wider than this, their product is not exact
    mixes_lines: bool = False  # whether rows, and columns, are added to each other first


def room_for(problem: Problem, precision: Precision) -> Room:
    if problem.accumulator == "int32":
        total = 2**30 // max(1, int(abs(problem.alpha)))
        return Room(total, total, 31, 0)
    full = 53 if problem.accumulator == "fp64" else 24
    narrow = min(precision.accumulator_bits, precision.alignment_bits + 1, full)
    scalings = [side.scaling for side in sides(problem) if side.scaling.format]
    chain = precision.chain if precision.chain < problem.k else 0
    varying = sum((scaling.depth or problem.k) < chain for scaling in scalings)
    per_term = (2**narrow - 1) // (chain * SCALE_RANGE**varying) if chain else 0
    bits = min(full if per_term else narrow, precision.partial_bits or full)
    has_addends = bool({Role.C, Role.BIAS} & problem.tensors.keys())
    total = max(1, (2**bits - 1) // SCALE_RANGE ** len(scalings) // (1 + has_addends))
    input_bits = precision.input_bits
    if levels := precision.strassen_levels:
        # Each level adds up to four blocks of an operand, and then several products of those.
        total = max(1, total // STRASSEN_GROWTH**levels)
        input_bits = input_bits and max(1, input_bits - 2 * levels)
    per_term = min(per_term or total, total)
    return Room(total, per_term, min(narrow, bits), input_bits, precision.split_bits, levels > 0)


def set_names(problem: Problem, room: Room) -> tuple[str, ...]:
    spreads = problem.a.scaling == problem.b.scaling == "mx" and problem.k > 32
    fits = room.total >= 144 and not room.input_bits
    names = ("signs", *TWIN_SETS, "heavy")
    if room.mixes_lines:  # only whole numbers of one size stay exact when lines are added
        return names
    return (*names, "single", *(SPREAD_SETS if spreads and fits else ()))


Magnitudes = Callable[[np.random.Generator, Side, tuple[int, int]], np.ndarray]


@dataclass(frozen=True)
class _Recipe:
    magnitudes: Magnitudes
    stride: int  # A keeps one element in each run of this many along K
    peak: float  # about the largest sum, before scales
    aligned: bool = False  # whether all products of an output share a sign


def exact_set(name: str, case: Case, room: Room) -> InputSet:
    problem = case.problem
    if name in TWIN_SETS:
        return _twin(name, case, exact_set("signs", case, room))
    seed = [case.seed, (BASIC_SETS + SPREAD_SETS).index(name), 0xE]
    recipe = _recipe(name, problem, room)
    scaled = SCALE_RANGE ** sum(bool(side.scaling.format) for side in sides(problem))
    shifts = _shifts(problem, recipe.peak * scaled, _largest_sum(name, problem))
    stored = group_offsets(problem)
    for side, shift in zip(sides(problem), shifts, strict=True):
        stored |= _operand(name, recipe, side, shift, seed, room)
    # One product already fills the accumulator in `single`, so nothing is added to it.
    largest = 0 if name == "single" else min(room.total * scaled // 2, 100)
    if problem.activation is Activation.SWIGLU:  # or the addends would take the gates off the bend
        largest = min(largest, math.ceil(recipe.peak * scaled / 4))
    unit = _power_of_two(problem.alpha) * 2.0 ** -sum(shifts)
    others, representable = _other_inputs(problem, seed, largest, unit)
    powers = all(abs(each) in (0, _power_of_two(each)) for each in (problem.alpha, problem.beta))
    return InputSet(name, problem, stored | others, True, powers and representable)


def _recipe(name: str, problem: Problem, room: Room) -> _Recipe:
    k = problem.k

    def bits(side: Side) -> int:
        return min(FORMATS[side.signed_format].precision, room.input_bits or 64, room.word_bits)

    def stride_for(term: int) -> int:
        chain_stride = 1 if term <= room.per_term else 2 * ceil_div(term, room.per_term)
        return max(ceil_div(k, max(1, room.total // term)), chain_stride)

    if name == "signs":
        stride = stride_for(1)
        return _Recipe(lambda *_: np.ones(1, np.float32), stride, 6 * math.sqrt(k / stride))

    if name == "heavy":
        wanted = min(max(7, math.isqrt(room.total // k)), math.isqrt(room.per_term))
        wanted = min(wanted, 2 ** (room.split_bits or 64) - 1)
        tops = {side.role: max(1, min(2 ** bits(side) - 1, wanted)) for side in sides(problem)}
        term = math.prod(tops.values())
        return _Recipe(
            lambda rng, side, shape: rng.integers(1, tops[side.role] + 1, shape, np.int32),
            stride_for(term),
            term * ceil_div(k, stride_for(term)),
            aligned=True,
        )

    if name == "single":
        both_fit = sum(map(bits, sides(problem))) <= room.word_bits
        both_fit &= min(map(bits, sides(problem))) <= (room.split_bits or 64)

        def significands(
            rng: np.random.Generator, side: Side, shape: tuple[int, int]
        ) -> np.ndarray:
            if (spec := FORMATS[side.format]).is_integer:
                codes = rng.integers(int(spec.lowest), int(spec.largest) + 1, shape, np.int16)
                if not side.scaling.zero_points:
                    return codes
                zeros = rng.integers(1 << spec.bits, size=side.scale_shape(slice(0, shape[0])))
                return np.asarray(codes - spread(zeros, side.scaling, shape))
            lowest, wide = 2 ** (bits(side) - 1), side.format == "fp64"
            whole = rng.integers(lowest, 2 * lowest, shape, np.int64 if wide else np.int32)
            if FORMATS[side.format].bits > 8:  # so that even one element shows a lost last bit
                whole |= 1
            values = whole.astype(np.float64 if wide else np.float32) / lowest
            if not both_fit:  # then A and B take turns along K to be a power of two
                values[:, 1 - side.role :: 2] = 1
            return np.asarray(values * (1 << rng.integers(3, size=shape, dtype=np.uint8)))

        return _Recipe(significands, k, 256)

    return _Recipe(
        lambda rng, side, shape: E2M1_IN_HALVES[rng.integers(7, size=shape, dtype=np.uint8)] / 2,
        stride_for(144),
        4 * math.sqrt(k),
    )


def _largest_sum(name: str, problem: Problem) -> float:
    """That the output can show. SwiGLU multiplies two of them."""
    largest = FORMATS[problem.d.format].largest
    if problem.activation is not Activation.SWIGLU:
        return largest
    return min(math.sqrt(largest), BENDING_GATE if name == "signs" else math.inf)


def _shifts(problem: Problem, peak: float, largest: float) -> list[int]:
    """Powers of two to take off A and B, so that the sums stay well under `largest`."""
    needed = math.ceil(math.log2(2 * peak * _power_of_two(problem.alpha) / largest))
    needed = 0 if problem.accumulator == "int32" else max(0, needed)
    holders = [
        "fp32" if side.scaling.per_tensor else side.scaling.format or side.format
        for side in sides(problem)
    ]
    can_take = [min(60, -FORMATS[format].min_exponent) for format in holders]
    from_a = min(can_take[0], max(ceil_div(needed, 2), needed - can_take[1]))
    return [from_a, min(can_take[1], needed - from_a)]


def _operand(
    name: str, recipe: _Recipe, side: Side, shift: int, seed: list[int], room: Room
) -> dict[Role, Stored]:
    k, scaling = side.problem.k, side.scaling
    # Drawn alike for A and B.
    along_k = np.random.default_rng(seed)
    shared_signs = _signs(along_k, (1, k))
    run_offsets = along_k.integers(recipe.stride, size=ceil_div(k, recipe.stride))
    width = int(name.removeprefix("spread")) if name in SPREAD_SETS else 0
    exponents = along_k.integers(width + 1, size=ceil_div(k, 32))
    exponents[[0, -1]] = 0, width

    factor, orders = 2.0**-shift, side.orders(seed[0] + seed[1])
    whole = factor if scaling.per_tensor else 1.0
    if scaling.per_tensor:  # unequal and not 1, so that an ignored scale shows
        whole *= 4.0 if side.role is Role.A else 0.5
    in_scales = 1.0 if scaling.per_tensor else factor
    in_codes = 1.0 if scaling.per_tensor or scaling.format else factor

    def draw(batch: int, rows: slice) -> Quantised:
        rng = np.random.default_rng([*seed, side.role, batch, rows.start])
        shape = (rows.stop - rows.start, k)
        signs = shared_signs[:, orders[batch]] if orders else shared_signs
        signs = signs * _signs(rng, (shape[0], 1)) if recipe.aligned else _signs(rng, shape)
        if name == "single" and side.role is Role.B and side.problem.has_integer_weights:
            signs = np.abs(signs)  # it has drawn every code, and the lowest has no negative
        kind = np.float64 if side.format == "fp64" else np.float32
        values = recipe.magnitudes(rng, side, shape).astype(kind, copy=False) * signs * in_codes
        if side.role is Role.A and recipe.stride > 1:
            row = np.arange(rows.start, rows.stop)[:, None]
            # Neighbouring rows keep neighbouring k, so together they use every one.
            turn = rng.integers(k, size=row.shape) if name == "single" else row
            kept = (
                recipe.stride * np.arange(len(run_offsets)) + (run_offsets + turn) % recipe.stride
            )
            keep = np.zeros((shape[0], len(run_offsets) * recipe.stride), bool)
            np.put_along_axis(keep, kept, True, axis=1)
            values = np.where(keep[:, :k], values, 0)
        if not scaling.format:
            return Quantised(encode(values, side.format))
        blocks = side.scale_shape(rows)
        if width:  # B's scales undo A's, so the products stay small whole numbers
            sign = 1 if side.role is Role.A else -1
            scales = np.broadcast_to(np.exp2(sign * (exponents - width // 2)), blocks)
        else:  # neighbours differ along both axes
            down, across = (rng.integers(1, 3, size).cumsum() for size in blocks)
            scales = np.exp2((down[:, None] + across) % 3)
        if name == "single" and scaling.format != "e8m0" and room.word_bits >= 14:
            scales = scales * (1 if room.input_bits else rng.integers(8, 16, blocks) / 8)
        if scaling.zero_points:
            codes, zeros = with_zero_points(values, side.format, scaling, rng)
            return Quantised(codes, scales * in_scales, zeros)
        return Quantised(encode(values, side.format), scales * in_scales)

    return side.build(draw, whole, orders)


def _other_inputs(
    problem: Problem, seed: list[int], largest: int, unit: float
) -> tuple[dict[Role, Stored], bool]:
    """C, the bias and the derivative's input, and whether the addends came out exact."""
    stored: dict[Role, Stored] = {}
    representable = True
    # The tensor scales of `_operand` move the products' unit.
    for side, factor in zip(sides(problem), (4.0, 0.5), strict=True):
        unit *= factor if side.scaling.per_tensor else 1
    for role in (Role.C, Role.BIAS, Role.AUX_IN):
        if (tensor := problem.tensors.get(role)) is None:
            continue
        rng, spec = np.random.default_rng([*seed, role]), FORMATS[tensor.format]
        if role is Role.AUX_IN:
            values = rng.standard_normal(tensor.shape, np.float32)
            stored[role] = Stored.of_values(tensor, values > 0 if spec.bits == 1 else values)
            continue
        top = min(largest, 2**spec.precision)
        step = unit / (_power_of_two(problem.beta) if role is Role.C else 1)
        step = 1 if spec.is_integer else step
        whole = rng.integers(-top, top + 1, tensor.shape, np.int8)
        fits = 2.0 ** (spec.min_exponent + 1 - spec.precision) <= step <= spec.largest / max(top, 1)
        representable &= fits
        stored[role] = Stored.of_values(tensor, whole * np.float32(step if fits else 1))
    return stored, representable


def _twin(name: str, case: Case, signs: InputSet) -> InputSet:
    rng, stored = np.random.default_rng([case.seed, 0x7]), dict(signs.stored)
    for side in sides(case.problem)[: TWIN_SETS.index(name) + 1]:
        changed = Stored(stored[side.role].tensor, stored[side.role].flat.copy())
        batch, row = int(rng.integers(side.batch)), int(rng.integers(side.outer))
        line = side.oriented(changed.codes)[batch, row]
        if (used := np.flatnonzero(line)).size:
            at = rng.choice(used)
            code = line[at : at + 1].copy()
            if side.scaling.zero_points:
                zero = signs.by_element(side, Role.ZERO_B, batch, slice(row, row + 1))[0, at]
                code = encode(2 * zero - code, side.format)
            elif side.format == "int4":
                code = -code & 15
            else:
                negate_columns(code.view(np.uint8), Tensor.dense(side.format, (1, 1, 1)), 1)
            line[at] = code[0]
        stored[side.role] = changed
    return replace(signs, name=name, stored=stored)


def _signs(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return 1 - 2 * rng.integers(2, size=shape, dtype=bool).astype(np.float32)


def _power_of_two(value: float) -> float:
    """The nearest one to |value|, or 1 for 0."""
    return 2.0 ** round(math.log2(abs(value))) if value else 1.0
