"""What a format costs: ‖product of stored operands − product of unrounded ones‖ / ‖the latter‖."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.numerics.input_set import InputSet, Side, parts, sides
from pipeline.numerics.reference import SLAB_ELEMENTS, decoded
from pipeline.numerics.threads import slices

Source = Callable[[int, slice], np.ndarray]  # a batch's rows of an operand, before rounding

SAMPLED_OUTPUTS, SAMPLED_ROWS, SAMPLED_ELEMENTS = 1 << 16, 128, 1 << 21


def whole_error(inputs: InputSet, sources: Sequence[Source]) -> float | None:
    """Over every output. In real data a few rows and columns can hold most of the error."""
    problem, (side_a, side_b) = inputs.problem, sides(inputs.problem)
    squares = np.zeros(2)
    for part in parts(problem):
        for cols in slices(0, problem.n, SLAB_ELEMENTS // problem.k):
            b = sources[1](part.weights, cols), decoded(inputs, side_b, part.weights, cols)
            height = SLAB_ELEMENTS // max(cols.stop - cols.start, problem.k)
            for rows in slices(part.rows.start, part.rows.stop, height):
                a = sources[0](part.batch, rows), decoded(inputs, side_a, part.batch, rows)
                squares += _squares(a, b)
    return _ratio(squares)


def sampled_error(inputs: InputSet, sources: Sequence[Source]) -> float | None:
    """For drawn operands, whose lines all come from one distribution."""
    problem, (side_a, side_b) = inputs.problem, sides(inputs.problem)
    rows = min(problem.m, SAMPLED_ROWS)
    cols = min(problem.n, SAMPLED_OUTPUTS // rows, max(SAMPLED_ROWS, SAMPLED_ELEMENTS // problem.k))

    def first_lines(side: Side, source: Source, count: int) -> tuple[np.ndarray, np.ndarray]:
        pieces = [each for batch, each in side.pieces() if batch == 0 and each.start < count]
        before = np.concatenate([source(0, each) for each in pieces])[:count]
        return before, inputs.real(side, 0, slice(0, count))

    a, b = first_lines(side_a, sources[0], rows), first_lines(side_b, sources[1], cols)
    return _ratio(_squares(a, b))


def _squares(a: Sequence[np.ndarray], b: Sequence[np.ndarray]) -> np.ndarray:
    """Of the error and of the product, from each operand before and after rounding."""
    ideal = a[0].astype(np.float64) @ b[0].astype(np.float64).T
    return np.array([np.square(a[1] @ b[1].T - ideal).sum(), np.square(ideal).sum()])


def _ratio(squares: np.ndarray) -> float | None:
    return math.sqrt(squares[0] / squares[1]) if squares[1] else None
