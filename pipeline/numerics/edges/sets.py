"""Inputs from the ends of each format's range, and all-zero operands.

Each output is one product or none, so it is known to the last bit. Only the first and last lines
of an operand hold anything, which keeps a large problem cheap. They are dealt to the cells of a
grid: a cell is some rows of A, some columns of B and a k of its own, and holds a part of one trial.
A shape with few cells takes several sets to get through the trials.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.edges.reach import Reach
from pipeline.numerics.edges.sparse_set import Window, sparse_set
from pipeline.numerics.edges.trials import Trial, element_trials, scale_trials
from pipeline.numerics.float_mode import default_float_mode
from pipeline.numerics.input_set import InputSet, sides
from pipeline.problem import Case, Problem
from pipeline.problem.tensors import ceil_div

MOST_SETS = 48
ENDS_SETS = 12  # for a kind of trial that the shape is too small to finish
MOST_CELLS = 512
WINDOW_LINES, THIN_WINDOW_LINES = 128, 1024
ZERO_LINE_PERIOD, FIRST_ZERO_LINE = 16, 5
TILE_LINES = 128
INTEGER_DEPTH = 4096  # enough for a sum to outgrow fp32

# What the sets may cost in all, beyond the fewest: in multiply-adds, and in elements.
MOST_WORK, MOST_ELEMENTS, MATRIX_WORK = 1 << 30, 1 << 27, 1 << 23

Maker = Callable[[np.random.Generator], InputSet]


@dataclass(frozen=True)
class _Lines:
    """Of A's rows or B's columns."""

    window: np.ndarray  # the first and the last ones
    live: np.ndarray  # positions in the window of those that are not all zero

    @classmethod
    def of(cls, size: int, other_size: int, may_rest: bool) -> "_Lines":
        most = WINDOW_LINES if other_size >= WINDOW_LINES // 4 else THIN_WINDOW_LINES
        window = np.arange(size) if size <= most else np.r_[: most // 2, size - most // 2 : size]
        places = np.arange(len(window))
        rests = may_rest and size >= 2 * ZERO_LINE_PERIOD
        return cls(
            window, places[places % ZERO_LINE_PERIOD != FIRST_ZERO_LINE] if rests else places
        )

    @property
    def has_zeros(self) -> bool:
        return len(self.live) < len(self.window)


def edge_sets(case: Case, reach: Reach, fewest: int = 3) -> Iterator[InputSet]:
    """The most telling first. A problem that costs much gets `fewest`, if it needs so many."""
    problem = case.problem
    elements = sum(tensor.elements for tensor in problem.tensors.values())
    work = problem.flops // 2 + MATRIX_WORK * problem.batch
    count = min(MOST_SETS, max(fewest, min(MOST_WORK // work, MOST_ELEMENTS // elements)))
    with default_float_mode():
        makers = list(itertools.islice(_Layout(problem, reach).makers(), count))
    for index, make in enumerate(makers):
        with default_float_mode():
            inputs = make(np.random.default_rng([case.seed, index, 0xED]))
        yield inputs


class _Layout:
    def __init__(self, problem: Problem, reach: Reach) -> None:
        self._problem, self._reach, self._sides = problem, reach, sides(problem)
        self._mixes_lines = reach.headroom > 1
        self._lines = (
            _Lines.of(problem.m, problem.output_columns, not self._mixes_lines),
            _Lines.of(problem.output_columns, problem.m, not self._mixes_lines),
        )

    def makers(self) -> Iterator[Maker]:
        problem, reach = self._problem, self._reach
        formats = problem.a.format, self._sides[1].signed_format
        scalings = [side.scaling for side in self._sides]
        longer = int(problem.output_columns > problem.m)
        kinds: list[list[Maker]] = []
        if problem.accumulator == "int32":
            turns = ceil_div(256, min(len(each.live) for each in self._lines) * problem.k)
            kinds.append([partial(self._integers, turn=turn) for turn in range(turns)])
            if min(problem.m, problem.n) == 1:  # it has no line to spare for this
                kinds.append([partial(self._integers, turn=None)])
        else:
            kinds.append(self._rounds("range", element_trials(*formats, reach), 1))
        if any(each.format for each in scalings):
            depth = max(each.depth or problem.k for each in scalings if each.format)
            trials = scale_trials(formats, (scalings[0].format, scalings[1].format), reach, longer)
            kinds.append(self._rounds("scales", trials, depth))
        if any(each.per_tensor for each in scalings):
            a, b = ("fp32" if each.per_tensor else None for each in scalings)
            trials = scale_trials(formats, (a, b), reach, longer)
            kinds.append(self._rounds("tensor_scales", trials, 0))
        zeros = [partial(self._zeros, side) for side in (0, 1)]
        kinds += [[zeros[side]] for side in (0, 1) if not self._lines[side].has_zeros]
        if FORMATS[formats[0]].bits > 8 and FORMATS[formats[1]].bits > 8:
            del kinds[0][ENDS_SETS:]  # their trials are a sample anyway
        kinds = [each if len(each) <= MOST_SETS else each[:ENDS_SETS] for each in kinds]
        for turn in itertools.zip_longest(*kinds):
            yield from filter(None, turn)
        # The others hold whole tiles of zeros already.
        for side, size in enumerate((problem.m, problem.output_columns)):
            if (
                self._lines[side].has_zeros
                and size < len(self._lines[side].window) + 2 * TILE_LINES
            ):
                yield zeros[side]

    def _rounds(self, name: str, trials: list[Trial], depth: int) -> list[Maker]:
        """A cell takes `depth` steps of K, or with 0 all of them."""
        if not trials:
            return []
        slots = ceil_div(self._problem.k, depth) if depth and not self._mixes_lines else 1
        rows, cols = (len(each.live) for each in self._lines)
        sizes = np.array([[trial.size(0), trial.size(1)] for trial in trials])

        def cost(grid: tuple[int, int]) -> tuple[int, int]:
            cells = (-(-sizes // (rows // grid[0], cols // grid[1]))).prod(1).sum()
            return ceil_div(int(cells), grid[0] * grid[1]), -grid[0] * grid[1]

        slots = min(slots, MOST_CELLS)
        heights = {min(rows, slots, 1 << shift) for shift in range(10)}
        grid = min(((down, min(cols, slots // down)) for down in sorted(heights)), key=cost)
        steps = (rows // grid[0], cols // grid[1])
        parts = [
            [
                (index, a, b)
                for a in range(0, size[0], steps[0])
                for b in range(0, size[1], steps[1])
            ]
            for index, size in enumerate(sizes.tolist())
        ]
        cells = np.array([cell for turn in itertools.zip_longest(*parts) for cell in turn if cell])
        per_set = grid[0] * grid[1]
        return [
            partial(self._grid, name, trials, cells, first, grid, depth)
            for first in range(0, len(cells), per_set)
        ]

    def _grid(
        self,
        name: str,
        trials: list[Trial],
        cells: np.ndarray,
        first: int,
        grid: tuple[int, int],
        depth: int,
        rng: np.random.Generator,
    ) -> InputSet:
        count, k = grid[0] * grid[1], self._problem.k
        # Spare cells start again, and so meet other lines and another k.
        cells = cells[rng.permutation(first + np.arange(count)) % len(cells)]
        ks = _spread(count, ceil_div(k, depth or k), rng) * depth
        ks += rng.integers(np.minimum(depth or k, k - ks))
        operands, owners = [], np.divmod(np.arange(count), grid[1])
        for side, lines in enumerate(self._lines):
            ranks = np.zeros(len(lines.window), int)
            ranks[lines.live] = np.arange(len(lines.live))
            member = cells[:, 1 + side] + (ranks // grid[side])[:, None]
            inside = np.zeros(member.shape, bool)
            inside[lines.live] = (ranks[lines.live] % grid[side])[:, None] == owners[side]
            elements = _pick([each.elements[side] for each in trials], cells[:, 0], member)
            elements[~inside] = 0
            scales = _pick([each.scales[side] for each in trials], cells[:, 0], member)
            if name == "tensor_scales":
                operands.append(Window(lines.window, elements, tensor_scale=scales[0, 0]))
            else:
                operands.append(
                    Window(lines.window, elements, scales if name == "scales" else None)
                )
        return sparse_set(name, self._problem, self._reach, ks, operands, rng)

    def _integers(self, rng: np.random.Generator, turn: int | None) -> InputSet:
        """Integer sums are exact, so these lines are dense. With no turn, all sums are huge."""
        problem = self._problem
        depth = min(problem.k, INTEGER_DEPTH, 2**16 // max(1, int(abs(problem.alpha))))
        ks = _spread(max(depth, 1), problem.k, rng)
        ends = np.array([-128, 127, -127, 126])
        codes = np.r_[ends, np.arange(252) * 101 % 252 - 126]  # all 256, in a mixed order
        operands = []
        for lines in self._lines:
            size = len(lines.live) * len(ks)
            values = rng.choice(ends[:3], size)  # so that the ends meet each other
            every = np.roll(np.tile(codes, 3), -(turn or 0) * size)[
                :size
            ]  # some meet the other's zero
            values[: len(every)] = every
            values[: 4 * 256] = rng.permutation(values[: 4 * 256])
            values = values.reshape(len(lines.live), len(ks))
            if turn is None:
                values = rng.choice([-128, -127], values.shape)
            elif size >= 8 * 256 and len(values) > 1:  # the largest sums that there are
                values[-1] = rng.choice([-128, -127], len(ks))
            operands.append(Window(lines.window, np.zeros((len(lines.window), len(ks)))))
            operands[-1].elements[lines.live] = values if depth else np.sign(values)
        return sparse_set("range", problem, self._reach, ks, operands, rng)

    def _zeros(self, side: int, rng: np.random.Generator) -> InputSet:
        ks = _spread(min(self._problem.k, MOST_CELLS), self._problem.k, rng)
        operands = [
            Window(each.window, np.ones((len(each.window), len(ks)))) for each in self._lines
        ]
        zeros = 0 * operands[side].elements
        # Quantisers give an all-zero block the smallest scale.
        is_mx = self._sides[side].scaling.format == "e8m0"
        operands[side] = Window(operands[side].lines, zeros, zeros + 2.0**-127 if is_mx else None)
        return sparse_set(f"zero_{'ab'[side]}", self._problem, self._reach, ks, operands, rng)


def _spread(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Different places from all over a range, its ends among them."""
    edges = np.arange(count + 1) * size // count
    places = rng.integers(edges[:-1], edges[1:])
    if count > 1:
        places[[0, -1]] = 0, size - 1
    return np.asarray(places)


def _pick(choices: list[np.ndarray], which: np.ndarray, member: np.ndarray) -> np.ndarray:
    """choices[which][member], where a member past the end wraps round."""
    lengths = np.array([len(each) for each in choices])
    starts = lengths.cumsum() - lengths
    return np.asarray(np.concatenate(choices)[starts[which] + member % lengths[which]])
