"""What a format costs: ‖product of stored operands − product of unrounded ones‖ / ‖the latter‖."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pipeline.numerics.input_set import PIECE_ELEMENTS, InputSet, Side, parts, sides
from pipeline.numerics.reference import SLAB_ELEMENTS, decoded
from pipeline.numerics.threads import map_pieces, single_threaded_blas, slices

Source = Callable[[int, slice], np.ndarray]  # a batch's rows of an operand, before rounding

SAMPLED_OUTPUTS, SAMPLED_ROWS, SAMPLED_ELEMENTS = 1 << 16, 128, 1 << 21


def whole_error(inputs: InputSet, sources: Sequence[Source]) -> float | None:
    """Over every output. In real data a few rows and columns can hold most of the error."""
    problem, (side_a, side_b) = inputs.problem, sides(inputs.problem)
    columns = slices(0, problem.n, PIECE_ELEMENTS // problem.k)
    height = SLAB_ELEMENTS // max(columns[0].stop, problem.k)

    def of_columns(a: Sequence[np.ndarray], matrix: int, cols: slice) -> np.ndarray:
        return _squares(a, (sources[1](matrix, cols), inputs.real(side_b, matrix, cols)))

    squares = np.zeros(2)
    with single_threaded_blas():
        for part in parts(problem):
            for rows in slices(part.rows.start, part.rows.stop, height):
                before = sources[0](part.batch, rows).astype(np.float64, copy=False)
                a = before, decoded(inputs, side_a, part.batch, rows)
                squares += sum(map_pieces(partial(of_columns, a, part.weights), columns))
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
    ideal = np.asarray(a[0], np.float64) @ np.asarray(b[0], np.float64).T
    return np.array([np.square(a[1] @ b[1].T - ideal).sum(), np.square(ideal).sum()])


def _ratio(squares: np.ndarray) -> float | None:
    return math.sqrt(squares[0] / squares[1]) if squares[1] else None
