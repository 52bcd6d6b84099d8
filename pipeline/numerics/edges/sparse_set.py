"""An input set that is zero but for a few lines and steps of K, and so costs little to make."""

from dataclasses import dataclass

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import code_type, encode
from pipeline.numerics.edges.reach import Reach
from pipeline.numerics.edges.trials import addend_values
from pipeline.numerics.input_set import InputSet, Products, Side, group_offsets, sides
from pipeline.numerics.storage import Stored
from pipeline.problem import Activation, Problem, Role


@dataclass(frozen=True)
class Window:
    """What an operand holds at some of its lines. Its other scales are 1."""

    lines: np.ndarray  # rows of A, or columns of B
    elements: np.ndarray  # [lines, steps of K]
    block_scales: np.ndarray | None = None  # of each of those elements
    tensor_scale: float = 1

    def repeated(self, distance: int) -> "Window":
        """With the same again, so many lines further on."""
        scales = None if self.block_scales is None else np.tile(self.block_scales, (2, 1))
        lines = np.r_[self.lines, self.lines + distance]
        return Window(lines, np.tile(self.elements, (2, 1)), scales, self.tensor_scale)


def sparse_set(
    name: str,
    problem: Problem,
    reach: Reach,
    ks: np.ndarray,
    windows: list[Window],
    rng: np.random.Generator,
) -> InputSet:
    """The sums must be exact, and the values must need no rounding."""
    if problem.activation is Activation.SWIGLU:  # a zero in either half would hide the other
        windows = [windows[0], windows[1].repeated(problem.output_columns)]
    stored, real = group_offsets(problem), []
    for side, window in zip(sides(problem), windows, strict=True):
        stored |= _store(side, ks, window)
        scales = 1 if window.block_scales is None else window.block_scales
        real.append(window.elements * scales * window.tensor_scale)
    with np.errstate(over="ignore"):
        sums = np.einsum("ik,jk->ij", *real)  # a BLAS would wake its threads
    products = Products(windows[0].lines, windows[1].lines, sums, ks)
    stored |= _other_inputs(problem, reach, products, rng)
    powers = all(abs(np.frexp(each)[0]) in (0, 0.5) for each in (problem.alpha, problem.beta))
    return InputSet(name, problem, stored, True, powers, products=products)


def _filled(problem: Problem, role: Role, value: float) -> Stored:
    tensor = problem.tensors[role]
    if tensor.is_tight and not value:
        return Stored(tensor, np.zeros(tensor.stored_elements, code_type(tensor.format)))
    return Stored.of_values(tensor, np.array([value], np.float32))


def _store(side: Side, ks: np.ndarray, window: Window) -> dict[Role, Stored]:
    """Every matrix of a batch, and every group's weights, get the same."""
    problem, scaling = side.problem, side.scaling
    stored = {side.role: _filled(problem, side.role, side.middle_code)}
    lines, elements = window.lines[:, None], window.elements
    if scaling.zero_points:
        stored[Role.ZERO_B] = _filled(problem, Role.ZERO_B, side.middle_code)
        elements = elements + side.middle_code
    if scaling.reordered:  # in order here, so that each cell keeps a group to itself
        index = np.arange(problem.k) // (scaling.depth or problem.k)
        stored[Role.SCALE_INDEX] = Stored.of_values(problem.tensors[Role.SCALE_INDEX], index)
    side.oriented(stored[side.role].codes)[:, lines, ks] = _codes(elements, side.format)
    if scaling.format:
        stored[side.scale_role] = scales = _filled(problem, side.scale_role, 1)
        if window.block_scales is not None:
            at = np.s_[:, lines // scaling.outer, ks // (scaling.depth or problem.k)]
            side.oriented(scales.codes)[at] = _codes(window.block_scales, scaling.format)
    if scaling.per_tensor:
        role = side.tensor_scale_role
        stored[role] = _filled(problem, role, window.tensor_scale)
    return stored


def _codes(values: np.ndarray, format: str) -> np.ndarray:
    """From fp32, which holds them all and converts faster."""
    return encode(values if format == "fp64" else values.astype(np.float32), format)


def _other_inputs(
    problem: Problem, reach: Reach, products: Products, rng: np.random.Generator
) -> dict[Role, Stored]:
    """C and the bias reach their own ends, where nothing else is added to them."""
    stored = {}
    at = np.s_[:, products.rows[:, None], products.cols]
    free = products.sums == 0
    if Role.BIAS in problem.tensors:
        columns = free.all(0)
        if problem.beta:
            columns &= rng.random(len(columns)) < 0.5
        stored[Role.BIAS] = bias = _filled(problem, Role.BIAS, 0)
        values = _addends(bias.tensor.format, 1, reach, columns, rng)
        bias.codes[0, 0, products.cols] = encode(values, bias.tensor.format)
        free &= ~columns
    if problem.beta:
        stored[Role.C] = c = _filled(problem, Role.C, 0)
        values = _addends(c.tensor.format, problem.beta, reach, free, rng)
        c.codes[at] = encode(values, c.tensor.format)
    if Role.AUX_IN in problem.tensors:
        stored[Role.AUX_IN] = saved = _filled(problem, Role.AUX_IN, 1)
        if problem.activation is Activation.DGELU:  # far out, its slope is 0 or 1
            values = rng.standard_normal(free.shape) * rng.choice([1, 1, 1, 40], free.shape)
            saved.codes[at] = encode(values, saved.tensor.format)
    return stored


def _addends(
    format: str, factor: float, reach: Reach, where: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    spec = FORMATS[format]
    if spec.is_integer:
        top = spec.largest // abs(factor)
        values = np.array([top, top - 1, top // 3])
    else:
        values = addend_values(format, factor, reach)
    addends, count = np.zeros(where.shape), np.count_nonzero(where)
    if len(values):
        # The two ends come first, in either order.
        values = np.r_[rng.permutation(values[:2]), values[2:]]
        addends[where] = np.resize(values, count) * rng.choice([-1, 1], count)
    return addends
