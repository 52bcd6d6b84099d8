"""What torch is doing around a call: recording gradients, casting, tracing or transforming."""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

PLAIN = (Tensor, torch.nn.Parameter)


def is_dense(x: Any) -> bool:
    return type(x) in PLAIN and x.layout == torch.strided and not x.is_nested


def is_watched() -> bool:
    """Whether something must see an operator. Else we skip the dispatcher, which is slow."""
    return is_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing() or _profiler_enabled()


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def needs_gradient(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    )


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The type that F.linear would multiply it in."""
    if _is_any_autocast_enabled() and not tensor.is_meta:
        kind = tensor.device.type
        is_eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        if is_eligible and torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return tensor.dtype


def autocast(tensor: Tensor) -> Tensor:
    return tensor.to(autocast_dtype(tensor))
