"""The product in float64, a slab of rows at a time so that memory stays bounded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.numerics.input_set import PIECE_ELEMENTS, InputSet, Side, parts, sides
from pipeline.numerics.threads import map_pieces, slices

SLAB_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Slab:
    batch: int
    rows: slice
    sums: np.ndarray  # Σ a·b
    squares: np.ndarray | None  # Σ (a·b)², where the error bound needs it


# The flag asks for `squares`. A slab's arrays may be reused for the next one.
Reference = Callable[[InputSet, bool], Iterator[Slab]]


def cpu_reference(inputs: InputSet, with_squares: bool) -> Iterator[Slab]:
    problem = inputs.problem
    side_a, side_b = sides(problem)
    for part in parts(problem):
        b = decoded(inputs, side_b, part.weights, slice(0, problem.n)).T
        b_squared = np.square(b) if with_squares else None
        height = SLAB_ELEMENTS // max(problem.n, problem.k)
        for rows in slices(part.rows.start, part.rows.stop, height):
            a = decoded(inputs, side_a, part.batch, rows)
            squares = None if b_squared is None else np.square(a) @ b_squared
            yield Slab(part.batch, rows, a @ b, squares)


def decoded(inputs: InputSet, side: Side, batch: int, rows: slice) -> np.ndarray:
    k = inputs.problem.k
    values = np.empty((rows.stop - rows.start, k))

    def fill(piece: slice) -> None:
        values[piece.start - rows.start : piece.stop - rows.start] = inputs.real(side, batch, piece)

    map_pieces(fill, slices(rows.start, rows.stop, PIECE_ELEMENTS // k))
    return values
