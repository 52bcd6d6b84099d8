"""The body of the `linear` operator: from tensors as torch holds them to one launch."""

from typing import Any

import torch
from torch import Tensor

from pipeline.api.describe import require_plain_arrays
from pipeline.api.frameworks import CPU, framework_of
from pipeline.api.multiply import GPU_ALIGNMENT, MOST_PLANS, Call, launch, plan_call

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": lambda y: torch.nn.functional.gelu(y, approximate="tanh"),
}
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_TORCH = framework_of(Tensor)

# For operands that the kernels read where they lie: the plan, and the shape of the result.
_calls: dict[tuple[Any, ...], tuple[Call, tuple[int, ...]]] = {}


def product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """activation(x @ weight.T + bias), contiguous. Autograd and autocast are the caller's."""
    key = (_signature(x), _signature(weight), bias is not None and _signature(bias), activation)
    if known := _calls.get(key):
        call, shape = known
        out = x.new_empty(shape)
        addresses = [x.data_ptr(), weight.data_ptr(), out.data_ptr()]
        if bias is not None:
            addresses.append(bias.data_ptr())
        is_aligned = not (addresses[0] | addresses[1] | addresses[-1]) % GPU_ALIGNMENT
        if (is_aligned or call.ordinal == CPU) and 0 not in addresses:
            _run(call, addresses)
            return out

    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    require_plain_arrays(_TORCH, {name: each.resolve_neg() for name, each in given.items()})
    out = empty_result(x, weight, bias, activation)
    if not out.numel():
        return out
    n, k = weight.shape
    if not k:
        return out.copy_(ACTIVATIONS[activation](out.zero_() if bias is None else bias))
    arrays = {"a": _readable(x.reshape(-1, k)), "b": _readable(weight).T, "out": out.view(-1, n)}
    if bias is not None:
        arrays["bias"] = _readable(bias.contiguous()[None])[0]
    addresses = [each.data_ptr() for each in arrays.values()]
    if 0 in addresses:
        raise ValueError("x, weight or bias has no memory behind it")

    as_read = ("as read", *map(_signature, arrays.values()), activation)
    if not (known := _calls.get(as_read)):
        if len(_calls) >= MOST_PLANS:
            _calls.clear()
        call = plan_call(_TORCH, arrays, 1, 0, activation, None)
        _calls[as_read] = known = call, tuple(arrays["out"].shape)
    if addresses[:2] + addresses[3:] == [each.data_ptr() for each in given.values()]:
        _calls[key] = known[0], tuple(out.shape)
    _run(known[0], addresses)
    return out


def empty_result(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    """Raises RuntimeError for tensors that pose no product, as F.linear does."""
    if x.dim() < 1 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        raise RuntimeError(
            "linear takes x of [..., K] and weight of [N, K], and got "
            f"{list(x.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"bias is {list(bias.shape)}, and must be [{weight.shape[0]}]")
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and (each.dtype != x.dtype or each.device != x.device):
            raise RuntimeError(
                f"x is {x.dtype} on {x.device}, but {name} is {each.dtype} on {each.device}"
            )
    if x.dtype not in DTYPES:
        raise TypeError(f"linear takes {', '.join(map(str, DTYPES))}, not {x.dtype}")
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _run(call: Call, addresses: list[int]) -> None:
    if call.ordinal == CPU or call.ordinal == _TORCH.current_ordinal():
        return launch(_TORCH, call, addresses)
    with _TORCH.on_device(call.ordinal):
        launch(_TORCH, call, addresses)


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("linear takes dense tensors, not sparse or nested ones")
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()


def _readable(matrix: Tensor) -> Tensor:
    """Itself if the kernels can read it where it lies, or else a copy."""
    (rows, cols), (down, across) = matrix.shape, matrix.stride()
    by_rows = (cols == 1 or across == 1) and (rows == 1 or down >= cols)
    by_columns = (rows == 1 or down == 1) and (cols == 1 or across >= rows)
    is_aligned = matrix.is_cpu or not matrix.data_ptr() % GPU_ALIGNMENT
    if (by_rows or by_columns) and is_aligned and not matrix.is_neg():
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)
