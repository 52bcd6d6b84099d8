"""Saying which values an edge set's wrong output came from, and what is special about them."""

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.input_set import InputSet, Products, sides
from pipeline.problem import Role
from pipeline.records.results import Failure, Mismatch

DECLARE_FLUSHING = "if flushing those is by design, declare the precision flush_subnormals"

Factor = tuple[str, float, str]  # its name, value and format


def edge_hint(inputs: InputSet, failure: Failure) -> str | None:
    first, problem = failure.examples[0], inputs.problem
    assert inputs.products
    if problem.accumulator == "int32" and _places(inputs, inputs.products, first).size:
        return "these inputs hold every code from -128 to 127, and the largest sums"
    factors = _factors(inputs, inputs.products, first)
    if not factors:
        return "; ".join(filter(None, ["all its products are zero", failure.hint]))

    output = FORMATS[problem.tensors[Role[failure.tensor.upper()]].format]
    expected, actual = abs(float(first.expected)), abs(float(first.actual))
    subnormal = [
        name
        for name, value, format in factors
        if 0 < abs(value) < 2.0 ** (-126 if format == "e8m0" else FORMATS[format].min_exponent)
    ]
    words = "it comes from " + ", ".join(f"{name} = {value:.9g}" for name, value, _ in factors)
    if expected == np.inf:
        words += f"; {output.name} overflows to infinity"
        words += ", unless the precision saturate is declared" if actual == output.largest else ""
    elif expected == output.largest and output.saturates:
        words += f"; {output.name} saturates, unless the precision overflow is declared"
    elif subnormal or 0 < expected < 2.0**output.min_exponent:
        words += f"; {subnormal[0] if subnormal else 'the result'} is subnormal"
        words += f": {DECLARE_FLUSHING}" if actual == 0 else ""
    return words


def _places(inputs: InputSet, products: Products, at: Mismatch) -> np.ndarray:
    """The k at which neither factor is zero."""
    a, b = (inputs.stored[role] for role in (Role.A, Role.B))
    ks, zero = products.ks, sides(inputs.problem)[1].middle_code
    return np.asarray(ks[(a.values(0, at.row, ks) != 0) & (b.values(0, ks, at.col) != zero)])


def _factors(inputs: InputSet, products: Products, at: Mismatch) -> list[Factor]:
    wanted: list[tuple[Role, int, int]] = []
    for k in _places(inputs, products, at)[:1].tolist():
        for side, line in zip(sides(inputs.problem), (at.row, at.col), strict=True):
            block = line // side.scaling.outer, k // (side.scaling.depth or inputs.problem.k)
            for role, (outer, inner) in ((side.role, (line, k)), (side.scale_role, block)):
                wanted.append((role, outer, inner) if side.role is Role.A else (role, inner, outer))
            wanted.append((side.tensor_scale_role, 0, 0))
            wanted += [(Role.ZERO_B, *block[::-1])] if side.scaling.zero_points else []
    wanted += [(Role.C, at.row, at.col), (Role.BIAS, 0, at.col)]
    factors = []
    for role, row, col in wanted:
        if stored := inputs.stored.get(role):
            value = stored.values(0, row, slice(col, col + 1)).item()
            if role in (Role.A, Role.B) or value != (0 if role in (Role.C, Role.BIAS) else 1):
                place = f"[{row},{col}]" if stored.tensor.elements > 1 else ""
                factors.append((role.key + place, value, stored.tensor.format))
    return factors
