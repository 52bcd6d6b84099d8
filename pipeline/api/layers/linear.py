"""`pipeline.linear`, and the torch operator `gemm_pipeline::linear` behind it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from pipeline.api.layers.modes import PLAIN, autocast, is_transformed, is_watched, needs_gradient
from pipeline.api.layers.product import ACTIVATIONS, empty_result, product
from pipeline.api.layers.quantized import QuantizedWeight
from pipeline.errors import Unsupported

operator = torch.library.custom_op(
    "gemm_pipeline::linear",
    product,
    mutates_args=(),
    # Inductor passes a default by name, to a function that has a `kernel` of its own.
    schema="(Tensor x, Tensor weight, Tensor? bias, str? activation, str choice='') -> Tensor",
)
operator.register_fake(empty_result)


def linear(
    x: Tensor,
    weight: Tensor | QuantizedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) on our kernels, as torch.nn.functional.linear.

    `activation` is "relu", "gelu" (the tanh form), "swiglu" or None. With "swiglu" the weight holds
    the gate's rows and then up's, and the result is silu(gate) * up. Raises Unsupported for what
    the kernels cannot do, and never hands the product to torch.
    """
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation is "relu", "gelu", "swiglu" or None, not {activation!r}')
    if is_transformed():
        raise Unsupported("linear has no rule for torch.func or for forward-mode gradients")
    if type(x) not in PLAIN or type(weight) not in PLAIN:
        if not (isinstance(x, Tensor) and isinstance(weight, Tensor | QuantizedWeight)):
            raise TypeError(
                f"linear takes torch tensors, not {type(x).__name__} and {type(weight).__name__}"
            )
        if isinstance(weight, QuantizedWeight):
            return weight.multiply(
                autocast(x), None if bias is None else autocast(bias), activation
            )
    assert not isinstance(weight, QuantizedWeight)
    if weight.dim() == 1:
        return linear(x, weight[None], bias, activation).squeeze(-1)
    if bias is not None and (bias.dim() != 1 or bias.shape[0] != weight.shape[0]):
        y = multiply(x, weight)
        return ACTIVATIONS[activation](y + bias.to(y.dtype).expand_as(y))
    if activation and needs_gradient(x, weight, bias):
        # Its gradient needs the sums, which a fused activation would not keep.
        return ACTIVATIONS[activation](multiply(x, weight, bias))
    return multiply(x, weight, bias, activation)


def multiply(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    kernel: str = "",
) -> Tensor:
    """`linear` for a matrix of weights and a vector of biases, on the named kernel."""
    if _is_any_autocast_enabled():
        x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    if (
        is_watched()
        or type(x) not in PLAIN
        or type(weight) not in PLAIN
        or (bias is not None and type(bias) not in PLAIN)
    ):
        return operator(x, weight, bias, activation, kernel)
    if needs_gradient(x, weight, bias):
        return _recorded(x, weight, bias, activation, kernel)
    return product(x, weight, bias, activation, kernel)


def _activation_gradient(gradient: Tensor, sums: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return torch.ops.aten.threshold_backward(gradient, sums, 0)
    if activation == "gelu":
        return torch.ops.aten.gelu_backward(gradient, sums, approximate="tanh")
    gate, up = sums.chunk(2, -1)
    share = gate.sigmoid()
    of_gate = gradient * up * share * (1 + gate * (1 - share))
    return torch.cat((of_gate, gradient * gate * share), -1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.activation, kernel = inputs
    ctx.backend = kernel.partition(":")[0]  # a variant suits only the product that it was tuned on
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
        of_x = multiply(gradient, weight.T, kernel=ctx.backend)
    if ctx.needs_input_grad[1]:
        inputs = x.reshape(m, x.shape[-1]).T
        if ctx.is_transposed:  # in the weight's own order, or autograd would copy it
            of_weight = multiply(inputs, rows.T, kernel=ctx.backend).T
        else:
            of_weight = multiply(rows.T, inputs, kernel=ctx.backend)
    if ctx.needs_input_grad[2]:
        of_bias = rows.sum(0)
    return (of_x, of_weight, of_bias, None, None)[: len(ctx.needs_input_grad)]


operator.register_autograd(_backward, setup_context=_save)


class _OurLinear(torch.autograd.Function):
    """The operator's gradients, without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = product(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


# Function.apply spends microseconds preparing for torch.func, which our callers have ruled out.
_recorded = super(torch.autograd.Function, _OurLinear).apply
