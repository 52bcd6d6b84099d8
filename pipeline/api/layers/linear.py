"""`pipeline.linear`, and the torch operator `gemm_pipeline::linear` behind it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pipeline.api.layers.product import ACTIVATIONS, empty_result, product
from pipeline.api.layers.quantized import QuantizedWeight
from pipeline.errors import Unsupported

PLAIN = (Tensor, torch.nn.Parameter)
WEIGHTS = (Tensor, QuantizedWeight)

operator = torch.library.custom_op(
    "gemm_pipeline::linear",
    product,
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
)
operator.register_fake(empty_result)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) on our kernels, as torch.nn.functional.linear.

    `activation` is "relu", "gelu" (the tanh form) or None. Raises Unsupported for what the kernels
    cannot do, and never hands the product to torch.
    """
    if not (isinstance(x, Tensor) and isinstance(weight, WEIGHTS)):
        raise TypeError(
            f"linear takes torch tensors, not {type(x).__name__} and {type(weight).__name__}"
        )
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation is "relu", "gelu" or None, not {activation!r}')
    if is_transformed():
        raise Unsupported("linear has no rule for torch.func or for forward-mode gradients")
    if isinstance(weight, QuantizedWeight):
        if torch._C._is_tracing():
            raise Unsupported("a quantised weight cannot be traced")
        is_compiling = torch.compiler.is_compiling()
        run = torch.compiler.disable(weight.multiply) if is_compiling else weight.multiply
        return run(x, bias, activation)
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
        bias = None if bias is None else autocast(bias)
    if weight.dim() == 1:
        return linear(x, weight[None], bias, activation).squeeze(-1)
    if bias is not None and bias.shape != weight.shape[:1]:
        y = multiply(x, weight)
        return ACTIVATIONS[activation](y + bias.to(y.dtype).expand_as(y))
    if activation and needs_gradient(x, weight, bias):
        # Its gradient needs the sums, which a fused activation would not keep.
        return ACTIVATIONS[activation](multiply(x, weight, bias))
    return multiply(x, weight, bias, activation)


def multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """Skips torch's dispatcher, which costs more than a small product, where nothing needs it."""
    if (
        torch.compiler.is_compiling()
        or type(x) not in PLAIN
        or type(weight) not in PLAIN
        or (bias is not None and type(bias) not in PLAIN)
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    ):
        return operator(x, weight, bias, activation)
    if needs_gradient(x, weight, bias):
        return _OurLinear.apply(x, weight, bias, activation)
    return product(x, weight, bias, activation)


def needs_gradient(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The type that F.linear would multiply it in."""
    if torch._C._is_any_autocast_enabled() and not tensor.is_meta:
        kind = tensor.device.type
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        if is_eligible and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))


def _activation_gradient(gradient: Tensor, sums: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, sums, 0)
    return torch.ops.aten.gelu_backward(gradient, sums, approximate="tanh")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.activation = inputs
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    ctx.x_shape, ctx.is_transposed = x.shape, weight.stride(1) != 1
    if ctx.activation:
        ctx.save_for_backward(x, weight, bias)
    else:  # a frozen layer must not keep its input alive
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None, None)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias = ctx.saved_tensors
    if ctx.activation:
        gradient = _activation_gradient(gradient, multiply(x, weight, bias), ctx.activation)
    m = math.prod(ctx.x_shape[:-1])
    rows = gradient.reshape(m, gradient.shape[-1])
    of_x = of_weight = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = multiply(gradient, weight.T)
    if ctx.needs_input_grad[1]:
        # In the weight's own order, or autograd would copy it.
        inputs = x.reshape(m, x.shape[-1]).T
        of_weight = multiply(inputs, rows.T).T if ctx.is_transposed else multiply(rows.T, inputs)
    if ctx.needs_input_grad[2]:
        of_bias = rows.sum(0)
    return of_x, of_weight, of_bias, None


operator.register_autograd(_backward, setup_context=_save)


class _OurLinear(torch.autograd.Function):
    """The operator's gradients, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = product(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)
