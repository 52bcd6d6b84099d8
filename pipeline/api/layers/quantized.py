"""`pipeline.quantize`: a layer's weight, rounded and packed once for `pipeline.linear` on a CPU."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.api.multiply import cpu_plan
from pipeline.backends.base import Arguments
from pipeline.backends.library import LibraryPlan
from pipeline.errors import Unsupported, UsageError
from pipeline.numerics.input_set import TIMED, InputSet, sides
from pipeline.numerics.reference import decoded
from pipeline.numerics.storage import Stored
from pipeline.numerics.timed_set import rounded_operand
from pipeline.problem import Dtype, Problem, Request, Role, make_problem
from pipeline.workloads.presets import presets
from pipeline.workloads.stand_ins import WEIGHT_ONLY

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    shape: tuple[int, int]  # outputs and inputs, as in nn.Linear
    format: Dtype
    variant: str  # the packing suits only the instruction set that it was made for
    stored: dict[Role, Tensor] = field(repr=False)  # bytes, as docs/reference/formats.md has them
    prepared: Tensor | None = field(repr=False)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations that it multiplies, and of the result."""
        return TYPES[self.format.a]

    def dequantize(self) -> Tensor:
        """The values that its codes stand for, in fp32."""
        problem = _problem(self.format, 1, *self.shape)
        stored = {
            role: Stored.of_bytes(problem.tensors[role], each.numpy())
            for role, each in self.stored.items()
        }
        inputs = InputSet(TIMED, problem, stored)
        return torch.from_numpy(decoded(inputs, sides(problem)[1], 0, slice(0, problem.n))).float()

    def multiply(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        n, k = self.shape
        given = {Role.A: x} | ({} if bias is None else {Role.BIAS: bias})
        for name, tensor in zip(("x", "bias"), given.values(), strict=False):
            _require_plain(name, tensor)
            if tensor.dtype != self.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but this weight takes {self.dtype}")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Unsupported("a quantised weight gives no gradients: use torch.no_grad()")
        if x.shape[-1:] != (k,) or (bias is not None and bias.shape != (n,)):
            raise ValueError(f"a weight of {n}×{k} takes x of [..., {k}] and a bias of [{n}]")
        y = torch.empty((*x.shape[:-1], n), dtype=self.dtype, device="cpu")
        if m := math.prod(x.shape[:-1]):
            epilogue = "_".join(filter(None, ["" if bias is None else "bias", activation]))
            plan = _plan(self.format, m, n, k, epilogue, self.variant)
            tensors = {role: each.resolve_neg().contiguous() for role, each in given.items()}
            workspace = _bytes(plan.workspace_bytes)
            plan.bind(_arguments(tensors | self.stored | {Role.D: y}, workspace, self.prepared))()
        return y


def quantize(weight: Tensor, dtype: str = "w4a16", group: Any = 128) -> QuantizedWeight:
    """Round an [outputs, inputs] weight to nearest, and pack it for `linear`.

    `group` is how many integer weights share a scale, or "row". An fp16 weight then takes fp16
    activations, and any other takes bf16.
    """
    _require_plain("weight", weight)
    if dtype not in WEIGHT_ONLY:
        raise ValueError(f"dtype is one of {', '.join(WEIGHT_ONLY)}, not {dtype!r}")
    if group != "row" and type(group) is not int:
        raise ValueError(f'group is a whole number or "row", not {group!r}')
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a matrix of floats, not {weight.dtype}{list(weight.shape)}"
        )
    values = weight.detach().float()
    if not values.isfinite().all():
        raise ValueError("weight holds NaN or infinity")
    wide = "fp16" if weight.dtype == torch.float16 else "bf16"
    fields: dict[str, Any] = {"a": wide, "d": wide, "group": group}
    format, (n, k) = replace(presets()[dtype], **fields), weight.shape
    try:
        problem = _problem(format, 1, n, k)
    except UsageError as error:
        raise ValueError(str(error).removeprefix("dtype.")) from error
    rounded = rounded_operand(sides(problem)[1], lambda batch, rows: values[rows].numpy())
    stored = {role: torch.from_numpy(each.packed).clone() for role, each in rounded.items()}
    plan, variant = cpu_plan(problem)
    prepared = _bytes(plan.prepared_bytes) if plan.prepared_bytes else None
    if prepared is not None:
        plan.prepare(_arguments(stored, _bytes(plan.workspace_bytes), prepared))
    return QuantizedWeight((n, k), format, variant, stored, prepared)


def _require_plain(name: str, tensor: Tensor) -> None:
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a plain, dense torch tensor, not {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise Unsupported(f"quantised weights run only on a CPU, and {name} is on {tensor.device}")


def _problem(format: Dtype, m: int, n: int, k: int, epilogue: str = "") -> Problem:
    return make_problem(Request(m, n, k, epilogue=epilogue), format)


@functools.lru_cache(1024)
def _plan(format: Dtype, m: int, n: int, k: int, epilogue: str, variant: str) -> LibraryPlan:
    """`native` packs alike for every M and epilogue, so these plans share one prepared weight."""
    return cpu_plan(_problem(format, m, n, k, epilogue), variant)[0]


def _bytes(size: int) -> Tensor:
    """torch starts it on a cache line, so the packing holds in any copy of it."""
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _arguments(
    tensors: dict[Role, Tensor], workspace: Tensor, prepared: Tensor | None
) -> Arguments:
    data = {role: tensor.data_ptr() for role, tensor in tensors.items()}
    packed = None if prepared is None else prepared.data_ptr()
    return Arguments(data, workspace.data_ptr(), 0, packed, owner=(tensors, workspace))
