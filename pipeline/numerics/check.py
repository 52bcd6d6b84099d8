"""Holding every element of a launch's outputs to the reference."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics import bounds
from pipeline.numerics.bounds import Expected
from pipeline.numerics.codec import encode, half_gap, round_to
from pipeline.numerics.error_count import ErrorCount
from pipeline.numerics.input_set import TIMED, InputSet, sides
from pipeline.numerics.reference import Reference, Slab
from pipeline.numerics.storage import Stored
from pipeline.numerics.threads import map_pieces, slices
from pipeline.problem import Precision, Role
from pipeline.records.results import Failure
from pipeline.records.runs import Finding

PIECE_ELEMENTS = 1 << 18


def check(
    inputs: InputSet, precision: Precision, outputs: Mapping[Role, Stored], reference: Reference
) -> Finding:
    checker = _Checker(inputs, precision, outputs)
    problem = inputs.problem
    totals: dict[int, np.ndarray] = {}
    for slab in reference(inputs, bounds.needs_squares(inputs)):
        pieces = slices(slab.rows.start, slab.rows.stop, PIECE_ELEMENTS // problem.n)
        for columns in map_pieces(partial(checker.check_rows, slab), pieces):
            if columns is not None:
                totals[slab.batch] = totals.get(slab.batch, 0) + columns
    for batch, columns in totals.items():
        checker.compare(Role.SUM_D, batch, 0, bounds.bias_gradient(problem, precision, columns))
    for role, side in zip((Role.SUM_A, Role.SUM_B), sides(problem), strict=True):
        for batch in range(problem.batch if role in outputs else 0):
            terms = inputs.real(side, batch, slice(None))
            sums, squares = terms.sum(1), np.square(terms).sum(1)
            slack = bounds.sum_slack(problem, precision, problem.k, sums, squares)
            checker.compare(role, batch, 0, Expected(sums, slack))
    return checker.finding()


class _Checker:
    def __init__(
        self, inputs: InputSet, precision: Precision, outputs: Mapping[Role, Stored]
    ) -> None:
        self._inputs, self._precision, self._outputs = inputs, precision, outputs
        self._errors = {role: ErrorCount(output) for role, output in outputs.items()}

    def check_rows(self, slab: Slab, rows: slice) -> np.ndarray | None:
        within = slice(rows.start - slab.rows.start, rows.stop - slab.rows.start)
        squares = None if slab.squares is None else slab.squares[within]
        context = (self._inputs, self._precision, (slab.batch, rows))
        before = bounds.before_activation(*context, slab.sums[within], squares)
        after = bounds.after_activation(*context, before)
        self.compare(Role.D, slab.batch, rows.start, after)
        if Role.AUX_OUT in self._outputs:
            is_mask = self._outputs[Role.AUX_OUT].tensor.format == "bit"
            self.compare(Role.AUX_OUT, slab.batch, rows.start, _mask(before) if is_mask else before)
        return bounds.column_totals(after) if Role.SUM_D in self._outputs else None

    def compare(self, role: Role, batch: int, first_row: int, expected: Expected) -> None:
        """Accepts round(value − slack) ≤ output ≤ round(value + slack), which NaN never meets."""
        output, errors = self._outputs[role], self._errors[role]
        format, value = output.tensor.format, np.atleast_2d(expected.value)
        at = (batch, slice(first_row, first_row + len(value)))
        # Most elements equal the rounded reference, and need no further thought.
        via_fp32 = self._inputs.problem.accumulator.startswith("fp32")
        with np.errstate(over="ignore", invalid="ignore"):
            nearest = encode(value.astype(np.float32) if via_fp32 else value, format)
            differs = output.codes[at] != nearest
            used = 0.0
            if differs.any():
                rows, cols = np.nonzero(differs)
                got, wanted = output.values(batch, rows + first_row, cols), value[rows, cols]
                slack = np.broadcast_to(expected.slack, value.shape)[rows, cols]
                low, high = round_to(wanted - slack, format), round_to(wanted + slack, format)
                wrong = ~((low <= got) & (got <= high))
                if wrong.any():
                    rounded = round_to(wanted[wrong], format)
                    errors.add_wrong(batch, rows[wrong] + first_row, cols[wrong], rounded)
                used = _share_of_slack(got, wanted, slack, format)
            if role is Role.D and (self._inputs.name == TIMED or errors.count):
                errors.add_errors(np.abs(output.values(*at) - value), value, used)

    def finding(self) -> Finding:
        d, name = self._errors[Role.D], self._inputs.name
        relative = math.sqrt(d.error_squares / d.value_squares) if d.value_squares else None
        found = partial(
            Finding, max_error=d.max_error, relative_error=relative, bound_used=d.bound_used
        )
        for role, errors in self._errors.items():
            if errors.count:
                failure = errors.failure(name, role.key)
                return found(_describe(failure, self._inputs.problem.batch), failure)
            if stray := self._outputs[role].changed_padding():
                return found(f"wrote {stray} elements in the padding of {role.name}")
        return found()


def _mask(before: Expected) -> Expected:
    """ReLU's saved bit may go either way where the sum could be zero."""
    unsure = np.abs(before.value) <= before.slack
    return Expected(np.where(unsure, 0.5, before.value > 0), unsure * 0.5)


def _share_of_slack(got: np.ndarray, wanted: np.ndarray, slack: np.ndarray, format: str) -> float:
    """The largest share of the slack that is used beyond what the output's rounding explains."""
    wanted = np.clip(wanted, -FORMATS[format].largest, FORMATS[format].largest)
    beyond = np.abs(got - wanted) - half_gap(np.minimum(np.abs(got), np.abs(wanted)), format)
    usable = (slack > 0) & np.isfinite(beyond)
    return float(np.max(beyond[usable] / slack[usable], initial=0))


def _describe(failure: Failure, batches: int) -> str:
    first = failure.examples[0]
    place = f"batch {first.batch}, " * (batches > 1) + f"row {first.row}, column {first.col}"
    return (
        f"{failure.count} of {failure.total} elements of {failure.tensor.upper()} are wrong on the "
        f"{failure.input_set} inputs; at {place}: expected {first.expected}, got {first.actual}"
        + (f" ({failure.hint})" if failure.hint else "")
    )
