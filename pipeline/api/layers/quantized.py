"""`pipeline.quantize`: a layer's weight, rounded and prepared once for `linear` and `gemm`."""

import functools
import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pipeline.api.describe import activation_named
from pipeline.api.frameworks import CPU
from pipeline.api.launcher import Launch
from pipeline.api.layers.modes import PLAIN, is_dense, is_watched
from pipeline.api.layers.planning import TORCH, Product, launch_of, plan_of
from pipeline.api.layers.product import output_width, tight
from pipeline.api.layers.rounding import TYPES, rounded, values_of
from pipeline.api.plans import MOST_PLANS, planning
from pipeline.backends.base import Arguments
from pipeline.backends.library import LibraryPlan
from pipeline.errors import Unsupported, UsageError
from pipeline.problem import Dtype, Problem, Role
from pipeline.workloads.presets import presets
from pipeline.workloads.stand_ins import WEIGHT_ONLY

# For `gemm`: a problem with this B, any variant that it must run, and the names of the stored
# tensors after B.
Operand = tuple[Problem, str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    shape: tuple[int, int]  # outputs and inputs, as in nn.Linear
    dtype: torch.dtype  # of the activations that it multiplies, and of the result
    format: str  # such as "w4a16"
    group: int | str
    kernel: str  # a CPU's packing suits only the instruction set that it was made for
    stored: list[Tensor] = field(repr=False)  # the bytes of the codes, the scales and any zeros
    prepared: dict[str | None, Tensor | None] = field(repr=False)  # by `_packing`
    _group_name: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # With dynamic shapes torch.compile takes the number for a symbol, which has no text.
        object.__setattr__(self, "_group_name", str(self.group))

    @property
    def device(self) -> torch.device:
        return self.stored[0].device

    @property
    def T(self) -> "TransposedWeight":
        """As `gemm`'s b."""
        return TransposedWeight(self)

    @property
    def recipe(self) -> Dtype:
        return _recipe(self.format, self._group_name, self.dtype)[0]

    @property
    def by_role(self) -> dict[Role, Tensor]:
        roles = _recipe(self.format, self._group_name, self.dtype)[1]
        return dict(zip(roles, self.stored, strict=True))

    @functools.cached_property
    def as_operand(self) -> Operand:
        names = tuple(role.key for role in self.by_role if role is not Role.B)
        return _problem(self.recipe, *self.shape), self.kernel.partition(":")[2], names

    def dequantize(self) -> Tensor:
        """The values that its codes stand for, in fp32."""
        return values_of(self.by_role, _problem(self.recipe, *self.shape))

    def to(self, device: torch.device | str | int) -> "QuantizedWeight":
        """The same codes, prepared for that device."""
        return _on_device(self, [each.to(device) for each in self.stored], None)

    def prepared_for(self, activation: str | None) -> Tensor | None:
        """None if the kernels read the stored codes."""
        if (packing := self._packing(activation)) not in self.prepared:
            prepare = torch.compiler.disable(_prepare) if is_compiling() else _prepare
            self.prepared[packing] = prepare(self, packing)
        return self.prepared[packing]

    def _packing(self, activation: str | None) -> str | None:
        """All else shares one packing, but a GPU pairs each row of the gate with one of up."""
        return activation if activation == "swiglu" and self.stored[0].is_cuda else None

    def in_place_of(self, old: "QuantizedWeight | None") -> "QuantizedWeight":
        """In the memory of one like it, which a captured graph may be reading."""
        facts = operator.attrgetter("shape", "dtype", "format", "group", "kernel", "device")
        if old is None or facts(old) != facts(self):
            return self
        pairs = [(each, self.prepared_for(packing)) for packing, each in old.prepared.items()]
        for to, new in (*zip(old.stored, self.stored, strict=True), *pairs):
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
        weight = self.stored, self.prepared_for(activation), self.format, self._group_name, n
        return run(x, *weight, bias, activation, kernel if ":" in kernel else self.kernel)


@dataclass(frozen=True)
class TransposedWeight:
    T: QuantizedWeight

    @property
    def shape(self) -> tuple[int, int]:
        return self.T.shape[::-1]


def quantize(
    weight: Tensor, dtype: str = "w4a16", group: Any = 128, activation: str | None = None
) -> QuantizedWeight:
    """Round an [outputs, inputs] weight to nearest, and prepare it on its device.

    `group` is how many integer weights share a scale, or "row". An fp16 weight then takes fp16
    activations, and any other takes bf16. `activation="swiglu"` prepares it for that epilogue at
    once, and not at its first use.
    """
    if not is_dense(weight):
        raise TypeError(f"weight must be a plain, dense torch tensor, not {type(weight).__name__}")
    require_weight_format(dtype)
    activation_named(activation)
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
    described = QuantizedWeight((n, k), activations, dtype, group, "", [], {})
    return _on_device(described, stored, activation)


def activation_type(weight: Tensor) -> torch.dtype:
    return torch.float16 if weight.dtype == torch.float16 else torch.bfloat16


def require_weight_format(name: str) -> None:
    if name not in WEIGHT_ONLY:
        raise ValueError(f"quantised weights are one of {', '.join(WEIGHT_ONLY)}, not {name!r}")


def _on_device(
    like: QuantizedWeight, stored: list[Tensor], activation: str | None
) -> QuantizedWeight:
    with planning(TORCH, stored[0].get_device()) as kernels:
        variant = (
            kernels.best_variant(_problem(like.recipe, *like.shape)) if stored[0].is_cpu else ""
        )
    kernel = f"{kernels.name}:{variant}"
    weight = replace(like, kernel=kernel, stored=list(map(_static, stored)), prepared={})
    weight.prepared_for(activation)
    return weight


def _prepare(weight: QuantizedWeight, activation: str | None) -> Tensor | None:
    codes, (n, k) = weight.stored[0], weight.shape
    output_width(n, activation)  # which refuses an odd N for swiglu
    posed = Product(1, n, k, weight.recipe, False, activation, codes.get_device())
    with planning(TORCH, posed.ordinal) as kernels:
        plan = plan_of(kernels, posed, weight.kernel.partition(":")[2])
        if not (isinstance(plan, LibraryPlan) and plan.prepared_bytes):
            return None
        # torch starts it on a cache line, so the packing holds in any copy of it.
        prepared, workspace = map(codes.new_empty, (plan.prepared_bytes, plan.workspace_bytes))
        data = {role: each.data_ptr() for role, each in weight.by_role.items()}
        stream = 0 if codes.is_cpu else TORCH.stream(posed.ordinal)
        plan.prepare(Arguments(data, workspace.data_ptr(), stream, prepared.data_ptr()))
        if codes.is_cuda and not TORCH.is_capturing():
            torch.cuda.current_stream().synchronize()  # any stream may use it next
    return _static(prepared)


def _static(tensor: Tensor) -> Tensor:
    """torch.compile's CUDA graphs read a parameter where it lies, and copy any other tensor."""
    return torch.nn.Parameter(tensor, requires_grad=False)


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
