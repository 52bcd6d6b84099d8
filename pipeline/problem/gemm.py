"""One matrix multiply, and one set of inputs for it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pipeline.formats import FORMATS
from pipeline.identity import added, identity, short_hash
from pipeline.problem.dtypes import SCALINGS, Accumulator, ScaleRule, Scaling
from pipeline.problem.epilogues import EPILOGUES, Activation
from pipeline.problem.tensors import OUTPUT_ROLES, WEIGHT_ROLES, Role, Tensor, ceil_div

Init = Literal["normal", "uniform", "pattern", "ones", "zeros", "outliers"]


@dataclass(frozen=True)
class Operand:
    format: str
    column_major: bool
    ld: int
    batch_stride: int
    scaling: str = "none"  # a key of SCALINGS, or "group"
    group: int = added(int)  # steps along K that share a scale, where the scaling is "group"
    reordered: bool = added(bool)

    def tensor(self, batch: int, rows: int, cols: int) -> Tensor:
        return Tensor(self.format, batch, rows, cols, self.column_major, self.ld, self.batch_stride)


@dataclass(frozen=True)
class Problem:
    """D[M,N] = activation(alpha·A[M,K]·B[K,N] + beta·C + bias). Build one with `make_problem`.

    With SwiGLU the first N/2 columns are the gate and the others are up, and D has N/2.
    """

    dtype: str  # the preset's name; the operands hold the formats
    m: int
    n: int
    k: int
    batch: int
    groups: tuple[int, ...]  # rows of A for each matrix of B; empty for a plain GEMM
    a: Operand
    b: Operand
    c: Operand
    d: Operand
    accumulator: Accumulator
    scale_rule: ScaleRule
    alpha: float
    beta: float
    epilogue: str  # a key of EPILOGUES

    @property
    def layout(self) -> str:
        return "nt"[self.a.column_major] + "nt"[self.b.column_major]

    @property
    def activation(self) -> Activation:
        return EPILOGUES[self.epilogue].activation

    @property
    def output_columns(self) -> int:
        return self.activation.output_columns(self.n)

    @property
    def has_integer_weights(self) -> bool:
        """Integers that stand for real numbers, as those of dtype=int8 do not."""
        return FORMATS[self.b.format].is_integer and self.accumulator != "int32"

    @property
    def is_weight_only(self) -> bool:
        """Whether the weights are quantised and the activations are not."""
        return FORMATS[self.b.format].bits <= 8 < FORMATS[self.a.format].bits

    def scaling(self, role: Role) -> Scaling:
        """Of A or B. A group's scale has the activations' format, as checkpoints store it."""
        operand = self.a if role is Role.A else self.b
        if operand.scaling != "group":
            return SCALINGS[operand.scaling]
        zero_points = FORMATS[operand.format].has_zero_points
        return Scaling(self.a.format, 1, operand.group, False, zero_points, operand.reordered)

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * self.batch

    @property
    def moved_bytes(self) -> int:
        """Every tensor once, packed. The weights of an empty group are never read."""
        used = sum(rows > 0 for rows in self.groups) / len(self.groups) if self.groups else 1
        return sum(
            round(tensor.packed_bytes * (used if role in WEIGHT_ROLES else 1))
            for role, tensor in self.tensors.items()
        )

    @property
    def weight_bits(self) -> float:
        """What a weight takes, with its share of the scales and zero points."""
        own = [tensor for role, tensor in self.tensors.items() if role in WEIGHT_ROLES]
        return 8 * sum(tensor.packed_bytes for tensor in own) / self.tensors[Role.B].elements

    @cached_property
    def tensors(self) -> dict[Role, Tensor]:
        m, n, k, batch = self.m, self.n, self.k, self.batch
        weights = len(self.groups) or batch
        found = {
            Role.A: self.a.tensor(batch, m, k),
            Role.B: self.b.tensor(weights, k, n),
            Role.D: self.d.tensor(batch, m, self.output_columns),
        }
        if self.beta:
            found[Role.C] = self.c.tensor(batch, m, n)
        if self.groups:
            found[Role.GROUP_OFFSETS] = Tensor.dense("int32", (1, 1, weights + 1))
        found |= _scales(self.scaling(Role.A), Role.A, batch, m, k)
        found |= _scales(self.scaling(Role.B), Role.B, weights, n, k)
        return found | {role: self._extra(role) for role in EPILOGUES[self.epilogue].roles}

    @property
    def inputs(self) -> dict[Role, Tensor]:
        return {role: each for role, each in self.tensors.items() if role not in OUTPUT_ROLES}

    @property
    def outputs(self) -> dict[Role, Tensor]:
        return {role: each for role, each in self.tensors.items() if role in OUTPUT_ROLES}

    def _extra(self, role: Role) -> Tensor:
        # These are the types that cuBLASLt takes, so that the baseline needs no conversion.
        from_8_bits = FORMATS[self.a.format].bits <= 8 and self.d.format == "fp32"
        to_8_bits = FORMATS[self.d.format].bits == 8
        vector = "bf16" if from_8_bits else self.c.format if to_8_bits else self.d.format
        if role is Role.BIAS:
            return Tensor.dense(vector, (1, 1, self.n))
        if role in (Role.AUX_IN, Role.AUX_OUT):
            shape = (self.batch, self.m, self.n)
            if self.activation in (Activation.RELU, Activation.DRELU):
                return Tensor.dense("bit", shape, ld_multiple=128)
            return Tensor.dense(vector if to_8_bits else self.d.format, shape, ld_multiple=8)
        return Tensor.dense(vector, (self.batch, 1, self.m if role is Role.SUM_A else self.n))

    @property
    def why_undefined(self) -> str | None:
        """Sweeps meet such combinations, so they are rows that say why, and not errors."""
        if self.activation is Activation.SWIGLU and self.n % 2:
            return f"swiglu needs an even N, half for the gate and half for up, and N is {self.n}"
        if self.accumulator == "int32":
            if self.activation is Activation.SWIGLU:
                return "swiglu is not defined for integer outputs"
            if self.activation in (Activation.GELU, Activation.DGELU):
                return "GELU is not defined for integer outputs"
            if self.alpha % 1 or self.beta % 1:
                return "an integer GEMM needs whole numbers for alpha and beta"
        if self.groups and {Role.SUM_D, Role.SUM_B} & self.tensors.keys():
            return "a bias gradient is not defined across groups"
        return None


def _scales(scaling: Scaling, operand: Role, batch: int, outer: int, k: int) -> dict[Role, Tensor]:
    is_a = operand is Role.A
    found = {}
    if scaling.per_tensor:
        role = Role.TENSOR_SCALE_A if is_a else Role.TENSOR_SCALE_B
        found[role] = Tensor.dense("fp32", (1, 1, 1))
    if scaling.format:
        depth = scaling.depth or k
        lines, blocks = ceil_div(outer, scaling.outer), ceil_div(k, depth)
        # cuBLASLt and TMA read fp32 scales with a 16-byte pitch, 1×128 ones along M or N.
        k_contiguous = scaling.format != "fp32" or scaling.outer > 1
        found[Role.SCALE_A if is_a else Role.SCALE_B] = Tensor.dense(
            scaling.format,
            (batch, lines, blocks) if is_a else (batch, blocks, lines),
            column_major=k_contiguous != is_a,
            ld_multiple=4 if scaling.format == "fp32" and scaling.depth else 1,
            block=(scaling.outer, depth) if is_a else (depth, scaling.outer),
        )
    if scaling.zero_points:
        found[Role.ZERO_B] = replace(found[Role.SCALE_B], format="uint8")
    if scaling.reordered:
        found[Role.SCALE_INDEX] = Tensor.dense("int32", (batch, 1, k))
    return found


@dataclass(frozen=True)
class Case:
    """A problem and its inputs. Backends and hardware are no part of it, so they share both."""

    problem: Problem
    init: Init = "normal"
    seed: int = 0
    inputs_digest: str | None = None  # of the user's own operands, which replace `init`

    @cached_property
    def id(self) -> str:
        return short_hash(identity(self))
