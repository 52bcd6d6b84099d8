"""`pipeline.quantize`: a layer's weight, rounded and prepared once for `linear` and `gemm`."""

import functools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipeline.api.frameworks import CPU
from pipeline.api.launcher import Launch
from pipeline.api.layers.modes import PLAIN, is_dense, is_watched
from pipeline.api.layers.planning import TORCH, Product, launch_of, plan_of
from pipeline.api.layers.product import addresses_of, output_width, tight
from pipeline.api.layers.rounding import TYPES, rounded, values_of
from pipeline.api.plans import MOST_PLANS, planning
from pipeline.backends.base import Arguments
from pipeline.backends.library import LibraryPlan
from pipeline.errors import Unsupported, UsageError
from pipeline.problem import Dtype, Problem, Role
from pipeline.workloads.presets import presets
from pipeline.workloads.stand_ins import WEIGHT_ONLY

# For `gemm`: a problem with this B, any variant that it must run, its tensors, the names of those
# after B, and the address of what was prepared.
Operand = tuple[Problem, str, list[Tensor], tuple[str, ...], int]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    shape: tuple[int, int]  # outputs and inputs, as in nn.Linear
    dtype: torch.dtype  # of the activations that it multiplies, and of the result
    format: str  # such as "w4a16"
    group: int | str
    kernel: str  # a CPU's packing suits only the instruction set that it was made for
    stored: list[Tensor] = field(repr=False)  # the bytes of the codes, the scales and any zeros
    prepared: Tensor | None = field(repr=False)

    @property
    def device(self) -> torch.device:
        return self.stored[0].device

    @property
    def T(self) -> "TransposedWeight":
        """As `gemm`'s b."""
        return TransposedWeight(self)

    @property
    def recipe(self) -> Dtype:
        return _recipe(self.format, str(self.group), self.dtype)[0]

    @property
    def by_role(self) -> dict[Role, Tensor]:
        roles = _recipe(self.format, str(self.group), self.dtype)[1]
        return dict(zip(roles, self.stored, strict=True))

    @functools.cached_property
    def as_operand(self) -> Operand:
        names = tuple(role.key for role in self.by_role if role is not Role.B)
        variant, prepared = self.kernel.partition(":")[2], addresses_of(self.prepared)[0]
        return _problem(self.recipe, *self.shape), variant, self.stored, names, prepared

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other addresses."""
        return {name: value for name, value in vars(self).items() if name != "as_operand"}

    def dequantize(self) -> Tensor:
        """The values that its codes stand for, in fp32."""
        return values_of(self.by_role, _problem(self.recipe, *self.shape))

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same codes, prepared for that device."""
        return _prepared(replace(self, stored=[each.to(device) for each in self.stored]))

    def in_place_of(self, old: "QuantizedWeight | None") -> "QuantizedWeight":
        """In the memory of one like it, which a captured graph may be reading."""
        facts = operator.attrgetter("shape", "dtype", "format", "group", "kernel", "device")
        if old is None or facts(old) != facts(self):
            return self
        for to, new in zip((*old.stored, old.prepared), (*self.stored, self.prepared), strict=True):
            if to is not None:
                to.data.copy_(new)
        return old

    def multiply(
        self, x: Tensor, bias: Tensor | None, activation: str | None, kernel: str = ""
    ) -> Tensor:
        n, k = self.shape
        for name, tensor in (("x", x),) if bias is None else (("x", x), ("bias", bias)):
            if tensor.dtype != self.dtype:
                raise TypeError(f"{name} is {tensor.dtype}, but this weight takes {self.dtype}")
            if tensor.device != self.stored[0].device:
                raise ValueError(f"{name} is on {tensor.device}, and this weight on {self.device}")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Unsupported("a quantised weight gives no gradients: use torch.no_grad()")
        if not x.dim() or x.shape[-1] != k or (bias is not None and bias.shape != (n,)):
            raise ValueError(f"a weight of {n}×{k} takes x of [..., {k}] and a bias of [{n}]")
        run = _operator if is_watched() or type(x) not in PLAIN else _product
        weight = self.stored, self.prepared, self.format, str(self.group), n
        return run(x, *weight, bias, activation, kernel if ":" in kernel else self.kernel)


@dataclass(frozen=True)
class TransposedWeight:
    T: QuantizedWeight

    @property
    def shape(self) -> tuple[int, int]:
        return self.T.shape[::-1]

    @property
    def as_operand(self) -> Operand:
        return self.T.as_operand


def quantize(weight: Tensor, dtype: str = "w4a16", group: Any = 128) -> QuantizedWeight:
    """Round an [outputs, inputs] weight to nearest, and prepare it on its device.

    `group` is how many integer weights share a scale, or "row". An fp16 weight then takes fp16
    activations, and any other takes bf16.
    """
    if not is_dense(weight):
        raise TypeError(f"weight must be a plain, dense torch tensor, not {type(weight).__name__}")
    require_weight_format(dtype)
    if group != "row" and type(group) is not int:
        raise ValueError(f'group is a whole number or "row", not {group!r}')
    if weight.dim() != 2 or not weight.is_floating_point():
        raise ValueError(
            f"weight must be a matrix of floats, not {weight.dtype}{list(weight.shape)}"
        )
    weight = weight.detach().resolve_neg()
    TORCH.require_plain("weight", weight)
    activations, (n, k) = activation_type(weight), weight.shape
    try:
        recipe, roles = _recipe(dtype, str(group), activations)
        problem = _problem(recipe, n, k)
    except UsageError as error:
        raise ValueError(str(error).removeprefix("dtype.")) from error
    if not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ValueError("weight holds NaN or infinity")
    stored = list(map(rounded(weight, problem).get, roles))
    return _prepared(QuantizedWeight((n, k), activations, dtype, group, "", stored, None))


def activation_type(weight: Tensor) -> torch.dtype:
    return torch.float16 if weight.dtype == torch.float16 else torch.bfloat16


def require_weight_format(name: str) -> None:
    if name not in WEIGHT_ONLY:
        raise ValueError(f"quantised weights are one of {', '.join(WEIGHT_ONLY)}, not {name!r}")


def _prepared(weight: QuantizedWeight) -> QuantizedWeight:
    """Our backends pack alike for every M and epilogue, so all plans share the result."""
    codes = weight.stored[0]
    posed = Product(1, *weight.shape, weight.recipe, False, None, codes.get_device())
    with planning(TORCH, posed.ordinal) as kernels:
        variant = kernels.best_variant(posed.problem) if posed.ordinal == CPU else ""
        plan = plan_of(kernels, posed, variant)
        prepared = None
        if isinstance(plan, LibraryPlan) and plan.prepared_bytes:
            # torch starts it on a cache line, so the packing holds in any copy of it.
            prepared = codes.new_empty(plan.prepared_bytes)
            workspace = codes.new_zeros(plan.workspace_bytes)
            data = {role: each.data_ptr() for role, each in weight.by_role.items()}
            stream = 0 if codes.is_cpu else TORCH.stream(posed.ordinal)
            plan.prepare(Arguments(data, workspace.data_ptr(), stream, prepared.data_ptr()))
    return replace(weight, kernel=f"{kernels.name}:{variant}", prepared=prepared)


@functools.cache
def _recipe(format: str, group: str, dtype: torch.dtype) -> tuple[Dtype, tuple[Role, ...]]:
    """Also the roles of what is stored."""
    wide = next(name for name, each in TYPES.items() if each == dtype)
    fields: dict[str, Any] = {
        "a": wide,
        "d": wide,
        "group": "row" if group == "row" else int(group),
    }
    recipe = replace(presets()[format], **fields)
    return recipe, tuple(sorted(_problem(recipe, 1, 1).tensors.keys() - {Role.A, Role.D}))


def _problem(recipe: Dtype, n: int, k: int) -> Problem:
    return Product(1, n, k, recipe, False, None, CPU).problem


def _product(
    x: Tensor,
    stored: list[Tensor],
    prepared: Tensor | None,
    format: str,
    group: str,
    n: int,
    bias: Tensor | None,
    activation: str | None,
    kernel: str,
) -> Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], output_width(n, activation)))
    x, bias = tight(x), None if bias is None else tight(bias)
    described = format, group, n, bias is not None, activation, kernel
    launch, shape = _launch(x.shape, x.dtype, x.get_device(), *described)
    out = x.new_empty(*shape)
    launch(
        *(x.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()),
        *map(Tensor.data_ptr, stored),
        prepared=0 if prepared is None else prepared.data_ptr(),
    )
    return out


@functools.lru_cache(MOST_PLANS)
def _launch(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    ordinal: int,
    format: str,
    group: str,
    n: int,
    has_bias: bool,
    activation: str | None,
    kernel: str,
) -> tuple[Launch, tuple[int, ...]]:
    """Also the shape of the result."""
    (*leading, k), width = shape, output_width(n, activation)
    recipe, roles = _recipe(format, group, dtype)
    posed = Product(math.prod(leading), n, k, recipe, has_bias, activation, ordinal)
    return launch_of(posed, kernel, (Role.A, Role.D, Role.BIAS, *roles)), (*leading, width)


_operator = torch.library.custom_op("gemm_pipeline::quantized_linear", _product, mutates_args=())


@_operator.register_fake
def _empty_result(x: Tensor, *arguments: Any) -> Tensor:
    *_, n, _bias, activation, _kernel = arguments
    return x.new_empty((*x.shape[:-1], output_width(n, activation)))
