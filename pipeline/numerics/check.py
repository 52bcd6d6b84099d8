"""Holding every element of a launch's outputs to the reference."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics import bounds
from pipeline.numerics.bounds import Expected
from pipeline.numerics.codec import encode, half_gap, round_to
from pipeline.numerics.edges.hints import edge_hint
from pipeline.numerics.error_count import ErrorCount
from pipeline.numerics.float_mode import default_float_mode
from pipeline.numerics.input_set import TIMED, InputSet, Products, sides
from pipeline.numerics.reference import Reference, Slab
from pipeline.numerics.storage import Stored
from pipeline.numerics.swiglu_hints import swiglu_hint
from pipeline.numerics.threads import map_pieces, slices
from pipeline.problem import Activation, Precision, Problem, Role
from pipeline.records.results import Failure
from pipeline.records.runs import Finding

PIECE_ELEMENTS = 1 << 18


@default_float_mode()
def check(
    inputs: InputSet, precision: Precision, outputs: Mapping[Role, Stored], reference: Reference
) -> Finding:
    checker = _Checker(inputs, precision, outputs)
    problem = inputs.problem
    if inputs.products:
        with np.errstate(over="ignore", invalid="ignore"):
            checker.check_known(inputs.products)
        return checker.finding()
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
        self._first_rows: tuple[int, slice, np.ndarray] | None = None  # of SwiGLU's sums

    def check_rows(self, slab: Slab, rows: slice) -> np.ndarray | None:
        within = slice(rows.start - slab.rows.start, rows.stop - slab.rows.start)
        squares = None if slab.squares is None else slab.squares[within]
        context = (self._inputs, self._precision, (slab.batch, rows))
        before = bounds.before_activation(*context, slab.sums[within], squares)
        if self._inputs.problem.activation is Activation.SWIGLU and not self._first_rows:
            self._first_rows = slab.batch, rows, before.value.copy()
        after = bounds.after_activation(*context, before)
        self.compare(Role.D, slab.batch, rows.start, after)
        if Role.AUX_OUT in self._outputs:
            is_mask = self._outputs[Role.AUX_OUT].tensor.format == "bit"
            saved = _mask(before, self._inputs.problem, self._precision) if is_mask else before
            self.compare(Role.AUX_OUT, slab.batch, rows.start, saved)
        return bounds.column_totals(after) if Role.SUM_D in self._outputs else None

    def check_known(self, products: Products) -> None:
        """The sums of rows and columns are not exact on an edge set, and are not judged."""
        problem, rows = self._inputs.problem, products.rows
        runs = np.split(np.arange(len(rows)), np.flatnonzero(np.diff(rows) > 1) + 1)
        for run in runs:
            for piece in slices(run[0], run[-1] + 1, PIECE_ELEMENTS // problem.n):
                sums = np.zeros((piece.stop - piece.start, problem.n))
                sums[:, products.cols] = products.sums[piece]
                place = slice(int(rows[piece.start]), int(rows[piece.stop - 1]) + 1)
                for batch in range(problem.batch):
                    self.check_rows(Slab(batch, place, sums, None), place)
        for before, after in pairwise(runs):
            between = int(rows[before[-1]]) + 1, int(rows[after[0]])
            for batch in range(problem.batch):
                pieces = slices(*between, 4 * PIECE_ELEMENTS // problem.n)
                map_pieces(partial(self._check_zero_rows, batch), pieces)

    def _check_zero_rows(self, batch: int, rows: slice) -> None:
        """They should all be alike, and then the first stands for the others."""
        first, n = slice(rows.start, rows.start + 1), self._inputs.problem.n
        codes = [
            self._outputs[role].codes[batch] for role in {Role.D, Role.AUX_OUT} & {*self._outputs}
        ]
        counted = sum(errors.count for errors in self._errors.values())
        if not counted and all((each[rows] == each[first]).all() for each in codes):
            self.check_rows(Slab(batch, first, np.zeros((1, n)), None), first)
            if not any(errors.count for errors in self._errors.values()):
                return
            rows = slice(first.stop, rows.stop)
        if rows.start < rows.stop:
            self.check_rows(Slab(batch, rows, np.zeros((rows.stop - rows.start, n)), None), rows)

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
                    wrong &= ~self._is_excused(got, wanted, slack, format)
                if wrong.any():
                    rounded = round_to(wanted[wrong], format)
                    errors.add_wrong(batch, rows[wrong] + first_row, cols[wrong], rounded)
                counted = wrong | ((low <= got) & (got <= high))
                used = _share_of_slack(got[counted], wanted[counted], slack[counted], format)
            if role is Role.D and (self._inputs.name == TIMED or errors.count):
                errors.add_errors(np.abs(output.values(*at) - value), value, used)

    def _is_excused(
        self, got: np.ndarray, wanted: np.ndarray, slack: np.ndarray, format: str
    ) -> np.ndarray:
        """By what the kernel declares of the ends of its output's range."""
        spec, precision, problem = FORMATS[format], self._precision, self._inputs.problem
        excused = np.zeros(got.shape, bool)
        if precision.flush_outputs and not spec.is_integer:
            excused |= (got == 0) & (np.abs(wanted) - slack < 2.0**spec.min_exponent)
        if precision.saturate:
            beyond = np.abs(wanted) + slack > spec.largest
            excused |= beyond & (got == np.copysign(spec.largest, wanted))
        if precision.overflow and spec.saturates:
            infinite = np.isnan(got) | (got == np.copysign(np.inf, wanted))
            excused |= infinite & (np.abs(wanted) + slack > spec.largest)
        if self._inputs.products:
            # Where the accumulator itself overflows, compensated summation gives NaN.
            sums = FORMATS["fp64" if problem.accumulator == "fp64" else "fp32"]
            excused |= np.isnan(got) & (np.abs(wanted) > sums.largest)
        return excused

    def finding(self) -> Finding:
        d, name = self._errors[Role.D], self._inputs.name
        relative = math.sqrt(d.error_squares / d.value_squares) if d.value_squares else None
        if relative is not None and not math.isfinite(relative):
            relative = None
        found = partial(Finding, max_error=d.max_error, relative_error=relative)
        # An exact set has no bound to use a share of, and nor has a NaN or a stray write.
        failed = partial(found, bound_used=d.bound_used if d.bound_used > 1 else None)
        for role, errors in self._errors.items():
            if errors.count:
                failure = errors.failure(name, role.key)
                if self._inputs.products:
                    failure = replace(failure, hint=edge_hint(self._inputs, failure))
                elif hint := self._swiglu_hint():
                    failure = replace(failure, hint=hint)
                return failed(_describe(failure, self._inputs.problem.batch), failure)
            if stray := self._outputs[role].changed_padding():
                return failed(f"wrote {stray} elements in the padding of {role.name}")
        return found(bound_used=d.bound_used)

    def _swiglu_hint(self) -> str | None:
        if not self._first_rows:
            return None
        (batch, rows, sums), bias = self._first_rows, self._inputs.stored.get(Role.BIAS)
        got = self._outputs[Role.D].values(batch, rows)
        return swiglu_hint(sums, bias.values(0) if bias else None, got)


def _mask(before: Expected, problem: Problem, precision: Precision) -> Expected:
    """ReLU's saved bit may go either way where the sum could be zero, as it is or once in D."""
    output = FORMATS[problem.d.format]
    lost = 0.0 if output.is_integer else 2.0 ** (output.min_exponent - output.precision)
    if precision.flush_outputs and not output.is_integer:
        lost = 2.0**output.min_exponent
    if precision.mask_bits:
        lost = max(lost, 2.0**-precision.mask_bits)
    unsure = np.abs(before.value) <= before.slack + lost
    return Expected(np.where(unsure, 0.5, before.value > 0), unsure * 0.5)


def _share_of_slack(got: np.ndarray, wanted: np.ndarray, slack: np.ndarray, format: str) -> float:
    """The largest share of the slack that is used beyond what the output's rounding explains."""
    wanted = np.clip(wanted, -FORMATS[format].largest, FORMATS[format].largest)
    beyond = np.abs(got - wanted) - half_gap(np.minimum(np.abs(got), np.abs(wanted)), format)
    usable = (slack > 0) & np.isfinite(beyond)
    return float(np.max(beyond[usable] / slack[usable], initial=0))


def _describe(failure: Failure, batches: int) -> str:
    first = failure.examples[0]
    place = f"row {first.row}, column {first.col}"
    place = f"batch {first.batch}, {place}" if batches > 1 else place
    return (
        f"{failure.count} of {failure.total} elements of {failure.tensor.upper()} are wrong on the "
        f"{failure.input_set} inputs; at {place}: expected {first.expected}, got {first.actual}"
        + (f" ({failure.hint})" if failure.hint else "")
    )
