"""The slack for flushed inputs and for Strassen's algorithm. Both depend on whole lines."""

import math
import weakref
from dataclasses import dataclass

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import decode
from pipeline.numerics.input_set import PIECE_ELEMENTS, InputSet, Side, parts, sides
from pipeline.numerics.threads import slices
from pipeline.problem import Precision, Role

# A level adds two to four blocks of each operand, and then four products of those sums.
STRASSEN_ERROR_GROWTH = 3


@dataclass(frozen=True)
class _Lines:
    """One figure for each row of A, or column of B."""

    peak: np.ndarray
    norm: np.ndarray
    mean: np.ndarray  # its magnitude
    subnormal: np.ndarray  # Σ|x| over the elements whose code or scale is subnormal


_known: weakref.WeakKeyDictionary[InputSet, dict[tuple[Role, int], _Lines]]
_known = weakref.WeakKeyDictionary()


def declared_slack(
    inputs: InputSet, precision: Precision, at: tuple[int, slice]
) -> np.ndarray | float:
    """For the rows `at` of one batch, before the activation."""
    problem, (batch, rows) = inputs.problem, at
    mixes = precision.strassen_levels and not inputs.exact_epilogue
    if problem.accumulator == "int32" or not (precision.flush_inputs or mixes):
        return 0.0
    weights = batch
    if problem.groups:
        weights = next(part.weights for part in parts(problem) if rows.start < part.rows.stop)
    a, b = (_lines(inputs, *each) for each in zip(sides(problem), (batch, weights), strict=True))
    slack: np.ndarray | float = 0.0
    if precision.flush_inputs:
        lost = np.outer(a.subnormal[rows], b.peak) + np.outer(a.peak[rows], b.subnormal)
        slack = abs(problem.alpha) * lost
        for role, factor, index in ((Role.C, problem.beta, at), (Role.BIAS, 1, (0,))):
            if role in inputs.stored:
                stored = inputs.stored[role]
                size = np.abs(stored.values(*index))
                slack = slack + abs(factor) * size * _is_subnormal(size, stored.tensor.format)
    if mixes:
        k = problem.k
        unit = 2.0 ** (1 - min(precision.accumulator_bits, precision.alignment_bits + 1))
        epsilon = unit * (1 + math.sqrt(k)) + 2.0 ** -(precision.input_bits or 1000)
        # The size of the largest sum that any row and column could give at random.
        size = 4 * a.norm.max() * b.norm.max() / math.sqrt(k) + k * a.mean.max() * b.mean.max()
        size += a.peak.max() * b.peak.max()
        growth = STRASSEN_ERROR_GROWTH**precision.strassen_levels
        slack = slack + abs(problem.alpha) * epsilon * growth * size
    return slack


def _lines(inputs: InputSet, side: Side, batch: int) -> _Lines:
    known = _known.setdefault(inputs, {})
    if (side.role, batch) not in known:
        pieces = slices(0, side.outer, PIECE_ELEMENTS // side.problem.k)
        figures = [_measure(inputs, side, batch, rows) for rows in pieces]
        known[side.role, batch] = _Lines(*np.concatenate(figures, axis=1))
    return known[side.role, batch]


def _measure(inputs: InputSet, side: Side, batch: int, rows: slice) -> np.ndarray:
    real, scaling = inputs.real(side, batch, rows), side.scaling
    codes = side.oriented(inputs.stored[side.role].codes)[batch, rows]
    subnormal = _is_subnormal(np.abs(decode(codes, side.format)), side.format)
    if scaling.format:
        scales = inputs.by_element(side, side.scale_role, batch, rows)
        subnormal |= _is_subnormal(np.abs(scales), scaling.format)
    size = np.abs(real)
    norm = np.linalg.norm(real, axis=1)
    return np.stack([size.max(1), norm, np.abs(real.mean(1)), (size * subnormal).sum(1)])


def _is_subnormal(size: np.ndarray, format: str) -> np.ndarray:
    """e8m0's lowest code counts, as fp32 and bf16 hold it only as a subnormal."""
    return np.asarray(size < 2.0 ** (-126 if format == "e8m0" else FORMATS[format].min_exponent))
