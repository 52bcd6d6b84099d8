"""Counting one output's errors piece by piece, and saying where they lie."""

import threading

import numpy as np

from pipeline.numerics.storage import Stored
from pipeline.problem.tensors import ceil_div
from pipeline.records.results import Failure, Mismatch

EXAMPLES = 8
MAP_CELLS = 32


class ErrorCount:
    """Threads may add to it at once."""

    def __init__(self, output: Stored) -> None:
        self._output, self._lock = output, threading.Lock()
        self._shape = batch, rows, cols = output.tensor.shape
        self._cell = ceil_div(rows, MAP_CELLS), ceil_div(cols, MAP_CELLS)
        self._map = np.zeros((ceil_div(rows, self._cell[0]), ceil_div(cols, self._cell[1])), int)
        self._first, self._last = [batch, rows, cols], [-1, -1, -1]
        self._examples: list[Mismatch] = []
        self._unwritten = self._not_a_number = self._zero = 0
        self.count = 0
        self.max_error = self.bound_used = self.error_squares = self.value_squares = 0.0

    def add_errors(self, errors: np.ndarray, expected: np.ndarray, bound_used: float) -> None:
        """`errors` are magnitudes. Those that are not finite count as wrong, and not here."""
        largest = float(errors.max())
        if not np.isfinite(largest):
            errors = np.where(np.isfinite(errors), errors, 0)
            largest = float(errors.max())
        squares = [float(np.einsum("ij,ij->", each, each)) for each in (errors, expected)]
        with self._lock:
            self.max_error = max(self.max_error, largest)
            self.bound_used = max(self.bound_used, bound_used)
            self.error_squares += squares[0]
            self.value_squares += squares[1]

    def add_wrong(self, batch: int, rows: np.ndarray, cols: np.ndarray, wanted: np.ndarray) -> None:
        codes = self._output.codes[batch, rows, cols]
        actual = self._output.values(batch, rows, cols)
        examples = [
            Mismatch(
                batch, int(row), int(col), f"{want:.{self._digits}g}", f"{got:.{self._digits}g}"
            )
            for row, col, want, got in zip(rows[:EXAMPLES], cols, wanted, actual, strict=False)
        ]
        cells = rows // self._cell[0] * self._map.shape[1] + cols // self._cell[1]
        with self._lock:
            self.count += len(rows)
            self._map += np.bincount(cells, minlength=self._map.size).reshape(self._map.shape)
            self._first = np.minimum(self._first, [batch, rows.min(), cols.min()]).tolist()
            self._last = np.maximum(self._last, [batch, rows.max(), cols.max()]).tolist()
            self._unwritten += int(np.count_nonzero(codes == np.iinfo(codes.dtype).max))
            self._not_a_number += int(np.count_nonzero(np.isnan(actual)))
            self._zero += int(np.count_nonzero(actual == 0))
            merged = sorted(self._examples + examples, key=lambda at: (at.batch, at.row, at.col))
            self._examples = merged[:EXAMPLES]

    @property
    def _digits(self) -> int:
        return 17 if self._output.tensor.format == "fp64" else 10

    def failure(self, input_set: str, tensor: str) -> Failure:
        batch, rows, cols = self._shape
        heights = np.bincount(np.arange(rows) // self._cell[0])
        widths = np.bincount(np.arange(cols) // self._cell[1])
        shares = self._map / (batch * np.outer(heights, widths))
        return Failure(
            input_set=input_set,
            tensor=tensor,
            count=self.count,
            total=batch * rows * cols,
            examples=self._examples,
            hint="; ".join(filter(None, (self._where(), self._what(input_set)))) or None,
            map=[[float(f"{share:.3g}") for share in line] for line in shares],
            cell=self._cell,
        )

    def _where(self) -> str | None:
        (batches, rows, cols), first, last = self._shape, self._first, self._last
        spans = [high - low + 1 for low, high in zip(first, last, strict=True)]
        places = []
        if batches > 1 and spans[0] == 1:
            places.append(f"only batch {first[0]}")
        # A few scattered errors have a small bounding box too, but do not fill it.
        filled = 4 * self.count >= spans[0] * spans[1] * spans[2]
        if filled and self.count > 1 and spans[1] < rows and spans[2] < cols and min(spans[1:]) > 1:
            places.append(f"one tile: rows {first[1]}-{last[1]}, columns {first[2]}-{last[2]}")
        elif filled and self.count > 1:
            for axis, noun, size in ((1, "row", rows), (2, "column", cols)):
                if spans[3 - axis] == 1 and 8 * spans[axis] >= 7 * size:
                    continue  # the ends of a wrong line can be right by chance
                if spans[axis] < size and last[axis] == size - 1:
                    count = spans[axis]
                    places.append(f"the last {noun}" if count == 1 else f"the last {count} {noun}s")
                elif spans[axis] == 1 < size:
                    places.append(f"only {noun} {first[axis]}")
                elif spans[axis] < size:
                    places.append(f"{noun}s {first[axis]}-{last[axis]}")
        elif self.count == 1:
            places.append("one element")
        return ", ".join(places) or None

    def _what(self, input_set: str) -> str | None:
        if self._unwritten == self.count:
            return "never written, or added to without being cleared first"
        if self._not_a_number == self.count:
            return "NaN, as after reading padding or past an input's end"
        if self._zero == self.count:
            return "left at zero"
        return {
            "heavy": "small sums were right and large ones are not: look at the accumulator's "
            "width, and at the rounding of inputs and output",
            "single": "whole numbers were right and full significands are not: input bits are lost",
            "twin_a": "one element of A changed and the output did not follow: a stored result?",
            "twin_b": "one element of B changed and the output did not follow: a stored result?",
        }.get(input_set)
