"""One value for every input tensor of a problem."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import decode, encode
from pipeline.numerics.quantize import Quantised
from pipeline.numerics.storage import Stored
from pipeline.numerics.threads import map_pieces, slices
from pipeline.problem import Problem, Role, Scaling
from pipeline.problem.tensors import ceil_div

TIMED = "timed"
PIECE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Side:
    """A, or B transposed. Both are then [batch, outer, K], and one piece of code serves them."""

    problem: Problem
    role: Role

    @property
    def format(self) -> str:
        return self.problem.tensors[self.role].format

    @property
    def scaling(self) -> Scaling:
        return self.problem.scaling(self.role)

    @property
    def signed_format(self) -> str:
        """One whose values fit around a zero point in the middle of the codes."""
        return self.format.removeprefix("u")

    @property
    def middle_code(self) -> int:
        return 1 << FORMATS[self.format].bits - 1 if self.scaling.zero_points else 0

    @property
    def roles(self) -> list[Role]:
        """The operand's own, and those of all that gives its codes their values."""
        wanted = [self.role, self.scale_role, self.tensor_scale_role]
        wanted += [Role.ZERO_B, Role.SCALE_INDEX] if self.role is Role.B else []
        return [role for role in wanted if role in self.problem.tensors]

    @property
    def batch(self) -> int:
        return self.problem.tensors[self.role].batch

    @property
    def outer(self) -> int:
        return self.problem.m if self.role is Role.A else self.problem.n

    @property
    def scale_role(self) -> Role:
        return Role.SCALE_A if self.role is Role.A else Role.SCALE_B

    @property
    def tensor_scale_role(self) -> Role:
        return Role.TENSOR_SCALE_A if self.role is Role.A else Role.TENSOR_SCALE_B

    def oriented(self, logical: np.ndarray) -> np.ndarray:
        return logical if self.role is Role.A else logical.swapaxes(-1, -2)

    def pieces(self) -> list[tuple[int, slice]]:
        """Whole scale blocks, cut alike on every machine so that a seed gives the same data."""
        rows = 128 * max(1, PIECE_ELEMENTS // (128 * self.problem.k))
        return [(b, each) for b in range(self.batch) for each in slices(0, self.outer, rows)]

    def scale_shape(self, rows: slice) -> tuple[int, int]:
        k, scaling = self.problem.k, self.scaling
        return ceil_div(rows.stop - rows.start, scaling.outer), ceil_div(k, scaling.depth or k)

    def orders(self, seed: int) -> list[np.ndarray] | None:
        """For reordered groups: each matrix's steps of K, one group after another."""
        if not self.scaling.reordered:
            return None
        rng = np.random.default_rng([seed, Role.SCALE_INDEX])
        return [rng.permutation(self.problem.k) for _ in range(self.batch)]

    def build(
        self,
        draw: Callable[[int, slice], Quantised],
        whole: float = 1,
        orders: list[np.ndarray] | None = None,
    ) -> dict[Role, Stored]:
        """`whole` is the tensor scale. With `orders`, the drawn codes run along K in that order."""
        tensors, scaling = self.problem.tensors, self.scaling
        built = {role: Stored.blank(tensors[role]) for role in self.roles}
        places = [np.argsort(order) for order in orders or []]
        for batch, place in enumerate(places):
            built[Role.SCALE_INDEX].codes[batch] = place // (scaling.depth or 1)

        def fill(piece: tuple[int, slice]) -> None:
            batch, rows = piece
            codes, scales, zeros = draw(batch, rows)
            codes = codes[:, places[batch]] if places else codes
            self.oriented(built[self.role].codes)[batch, rows] = codes
            if zeros is not None:
                self.oriented(built[Role.ZERO_B].codes)[batch, rows] = zeros
            if scaling.format and scales is not None:
                lines = slice(rows.start // scaling.outer, ceil_div(rows.stop, scaling.outer))
                target = self.oriented(built[self.scale_role].codes)
                target[batch, lines] = encode(scales, scaling.format)

        map_pieces(fill, self.pieces())
        if scaling.per_tensor:
            role = self.tensor_scale_role
            built[role] = Stored.of_values(tensors[role], np.array(whole))
        return built


def sides(problem: Problem) -> tuple[Side, Side]:
    return Side(problem, Role.A), Side(problem, Role.B)


@dataclass(frozen=True)
class Part:
    """Some rows of one matrix of A, and the matrix of B that they meet."""

    batch: int
    weights: int
    rows: slice


def parts(problem: Problem) -> Iterator[Part]:
    if not problem.groups:
        yield from (Part(batch, batch, slice(0, problem.m)) for batch in range(problem.batch))
    first = 0
    for group, rows in enumerate(problem.groups):
        if rows:
            yield Part(0, group, slice(first, first + rows))
        first += rows


def group_offsets(problem: Problem) -> dict[Role, Stored]:
    if not problem.groups:
        return {}
    role = Role.GROUP_OFFSETS
    return {role: Stored.of_values(problem.tensors[role], np.cumsum([0.0, *problem.groups]))}


@dataclass(frozen=True)
class Products:
    """Those of a set that is zero but for some rows, columns and k. Every batch has the same."""

    rows: np.ndarray
    cols: np.ndarray
    sums: np.ndarray  # [rows, cols]
    ks: np.ndarray


@dataclass(frozen=True, eq=False)
class InputSet:
    name: str
    problem: Problem
    stored: dict[Role, Stored]
    exact_sums: bool = False  # no order of summing the products can round
    exact_epilogue: bool = False  # nor can alpha, beta·C or the bias
    quantization_error: float | None = None
    products: Products | None = None  # of an edge set, which needs no reference
    serial: int = field(default_factory=itertools.count().__next__, init=False)  # tells sets apart

    def scales(self, side: Side, batch: int) -> np.ndarray | None:
        """[outer blocks, K blocks], with the tensor scale multiplied in; None for no scales."""
        if side.scaling == Scaling():
            return None
        scales = np.ones((1, 1))
        if side.scaling.format:
            scales = side.oriented(self.stored[side.scale_role].values(batch))
        if side.scaling.per_tensor:
            scales = scales * self.stored[side.tensor_scale_role].values(0)
        return scales

    def real(self, side: Side, batch: int, rows: slice | np.ndarray) -> np.ndarray:
        """[rows, K] in float64: what the stored codes stand for."""
        values = decode(side.oriented(self.stored[side.role].codes)[batch, rows], side.format)
        if side.scaling.zero_points:
            values -= self.by_element(side, Role.ZERO_B, batch, rows)
        if side.scaling.format:
            values *= self.by_element(side, side.scale_role, batch, rows)
        if side.scaling.per_tensor:
            values *= self.stored[side.tensor_scale_role].values(0)
        return values

    def by_element(
        self, side: Side, role: Role, batch: int, rows: slice | np.ndarray
    ) -> np.ndarray:
        """[rows, K]: each element's block scale, or its zero point."""
        scaling, k, stored = side.scaling, self.problem.k, self.stored[role]
        lines = np.arange(side.outer)[rows] // scaling.outer
        blocks = decode(side.oriented(stored.codes)[batch, lines], stored.tensor.format)
        if scaling.reordered:
            return blocks.take(self.stored[Role.SCALE_INDEX].codes[batch, 0], 1)
        return blocks.repeat(scaling.depth or k, 1)[:, :k]

    @cached_property
    def can_negate(self) -> bool:
        """Whether negating a column of A and that row of B leaves every output as it is.

        An edge set's codes are chosen one by one, and stay as they are.
        """
        if self.products or {Role.SUM_A, Role.SUM_B} & self.problem.tensors.keys():
            return False
        return self.problem.a.format != "int8" or not any(
            (side.oriented(self.stored[side.role].codes)[..., :32] == 0x80).any()
            for side in sides(self.problem)
        )
