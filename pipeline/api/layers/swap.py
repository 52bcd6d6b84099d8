"""Finding a model's linear layers, and switching them to our kernels and back.

A layer is switched by giving it a subclass. Its parameters, hooks and place in the model stay, and
it can still be copied and pickled.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.api.layers.choices import Choice, Kind
from pipeline.api.layers.linear import (
    PLAIN,
    autocast_dtype,
    is_transformed,
    linear,
    needs_gradient,
)
from pipeline.api.layers.product import DTYPES

CONV1D = "transformers.pytorch_utils.Conv1D"
# Least M, most M, the product's type, whether it is on a GPU, and whether it records gradients.
Range = tuple[int, int, torch.dtype, bool, bool]


class Accelerated:
    ranges: tuple[Range, ...] = ()
    stock_class: type

    def is_chosen(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        if not (is_dense(x) and type(weight) in PLAIN):
            return False
        m = math.prod(x.shape[:-1])
        for least_m, most_m, dtype, is_cuda, is_training in self.ranges:
            if (
                least_m <= m <= most_m
                and (x.is_cuda if is_cuda else x.is_cpu)
                and autocast_dtype(x) == dtype
                and needs_gradient(x, weight, bias) == is_training
            ):
                return not is_transformed()
        return False


class AcceleratedLinear(Accelerated, nn.Linear):
    stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        multiply = linear if self.is_chosen(input, weight, bias) else nn.functional.linear
        return multiply(input, weight, bias)


def restore(model: nn.Module) -> None:
    """Undo `accelerate`."""
    for layer in model.modules():
        if isinstance(layer, Accelerated):
            vars(layer).pop("ranges", None)
            if "stock_class" in vars(type(layer)):  # else something has subclassed it since
                layer.__class__ = layer.stock_class


def switch(layer: Any, ranges: tuple[Range, ...]) -> None:
    if not isinstance(layer, Accelerated):
        if isinstance(layer, nn.Linear):
            layer.__class__ = AcceleratedLinear
        else:
            from pipeline.api.layers.conv1d import AcceleratedConv1D

            layer.__class__ = AcceleratedConv1D
    layer.ranges = ranges


def ranges_of(choices: Iterable[Choice]) -> tuple[Range, ...]:
    ranges = []
    for each in choices:
        dtype, is_cuda = getattr(torch, each.kind.dtype), each.kind.device == "cuda"
        ranges.append((each.least_m, each.most_m, dtype, is_cuda, each.kind.is_training))
    return tuple(ranges)


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or CONV1D in map(_full_name, type(layer).__mro__):
            yield name or type(layer).__name__, layer


def why_not_served(layer: nn.Module) -> str | None:
    if type(layer) is not nn.Linear and _full_name(type(layer)) != CONV1D:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer):
        return "something else has replaced its forward"
    for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
        if tensor is not None and type(tensor) not in PLAIN:
            return f"its {name} is a {type(tensor).__name__}"
    weight = layer.weight
    if not is_dense(weight) or weight.dim() != 2 or not weight.numel():
        return "its weight is empty or not a dense matrix"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on {weight.device.type}"
    return None if weight.dtype in DTYPES else f"its weight is {weight.dtype}"


def is_dense(x: Any) -> bool:
    return type(x) in PLAIN and x.layout == torch.strided and not x.is_nested


def weight_of(layer: nn.Module) -> Tensor:
    """As [N,K]."""
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T


def kind_of(layer: nn.Module, dtype: Any, is_training: bool) -> Kind:
    weight = weight_of(layer)
    (n, k), has_bias, is_transposed = weight.shape, layer.bias is not None, weight.stride(1) != 1
    return Kind(n, k, has_bias, is_transposed, dtype, weight.device.type, is_training)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
