"""The body of the `linear` operator: from tensors as torch holds them to one launch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch.nn import functional

from pipeline.api.describe import require_plain_arrays
from pipeline.api.launcher import GPU_ALIGNMENT, Launch
from pipeline.api.layers.planning import DTYPE_NAMES, TORCH, Product, launch_of
from pipeline.api.plans import MOST_PLANS

MOST_ALIKE = 16  # calls that agree in their shapes, and differ otherwise
STATIC_SHAPES = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}


def _swiglu(sums: Tensor) -> Tensor:
    half = output_width(sums.shape[-1], "swiglu")
    return functional.silu(sums[..., :half]) * sums[..., half:]


ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda sums: sums,
    "relu": torch.relu,
    "gelu": lambda sums: functional.gelu(sums, approximate="tanh"),
    "swiglu": _swiglu,
}


class _Known(NamedTuple):
    """A call whose operands the kernels read where they lie."""

    is_alike: Callable[..., bool]  # takes x, the weight and any bias
    launch: Launch
    new_result: Callable[[], Tensor]
    low_bits: int  # these must be clear in an address


_known: dict[tuple[Any, ...], tuple[_Known, ...]] = {}


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, kernel: str = ""
) -> Tensor:
    """activation(x @ weight.T + bias), contiguous. Autograd and autocast are the caller's."""
    try:
        key = x.shape, weight.shape, bias is None, activation, kernel
    except RuntimeError:  # a nested tensor has no shape
        _require_plain(x, weight, bias)
        raise
    for is_alike, launch, new_result, low_bits in _known.get(key, ()):
        if is_alike(x, weight) if bias is None else is_alike(x, weight, bias):
            a, b, c = x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
            if not (a and b and (c or bias is None)) or (a | b | c) & low_bits:
                break
            out = new_result()
            launch(a, b, out.data_ptr(), c)
            return out
    return _planned(key, x, weight, bias, activation, kernel)


def _planned(
    key: tuple[Any, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    kernel: str,
) -> Tensor:
    out = empty_result(x, weight, bias, activation)
    if x.is_meta:
        return out
    _require_plain(x, weight, bias)
    if not out.numel():
        return out
    n, k = weight.shape
    if not k:
        return out.copy_(ACTIVATIONS[activation](x.new_zeros(n) if bias is None else bias))
    rows, columns = readable(x.reshape(-1, k)), readable(weight)
    added = None if bias is None else readable(bias.contiguous()[None])
    a, b, c = addresses = addresses_of(rows, columns, added)
    launch = launch_of(product_of(rows, columns, bias is not None, activation), kernel)
    if addresses == addresses_of(x, weight, bias):
        if len(_known) >= MOST_PLANS:
            _known.clear()
        # It compares types, strides and devices in one call, several times quicker than Python.
        given = (x, weight) if bias is None else (x, weight, bias)
        guards = TensorGuards(*given, **STATIC_SHAPES)
        known = _Known(guards.check, launch, _allocator(out), 0 if x.is_cpu else GPU_ALIGNMENT - 1)
        _known[key] = (known, *_known.get(key, ()))[:MOST_ALIKE]
    launch(a, b, out.data_ptr(), c)
    return out


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    if like.is_cpu:  # as torch.compile allocates: there F.linear is quick, and this is a µs quicker
        return partial(_empty_strided_cpu, tuple(like.shape), like.stride(), like.dtype)
    return partial(like.new_empty(0).new_empty, *like.shape)


def product_of(rows: Tensor, weight: Tensor, has_bias: bool, activation: str | None) -> Product:
    """Of two readable matrices."""
    (a_by_rows, lda), (b_by_rows, ldb) = _storage(rows), _storage(weight)
    layout = ("n" if a_by_rows else "t") + ("t" if b_by_rows else "n")
    (m, k), n = rows.shape, weight.shape[0]
    return Product(m, n, k, rows.dtype, has_bias, activation, rows.get_device(), layout, lda, ldb)


def empty_result(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, kernel: str = ""
) -> Tensor:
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
    if x.dtype not in DTYPE_NAMES:
        raise TypeError(f"linear takes {', '.join(map(str, DTYPE_NAMES))}, not {x.dtype}")
    return x.new_empty((*x.shape[:-1], output_width(weight.shape[0], activation)))


def output_width(n: int, activation: str | None) -> int:
    if activation != "swiglu":
        return n
    if n % 2:
        raise ValueError(f"swiglu takes the gate's rows and then as many of up's, and got {n}")
    return n // 2


def readable(matrix: Tensor) -> Tensor:
    """Itself if the kernels can read it where it lies, or else a copy."""
    (rows, cols), (down, across) = matrix.shape, matrix.stride()
    by_rows = (cols == 1 or across == 1) and (rows == 1 or down >= cols)
    by_columns = (rows == 1 or down == 1) and (cols == 1 or across >= rows)
    is_aligned = matrix.is_cpu or not matrix.data_ptr() % GPU_ALIGNMENT
    if (by_rows or by_columns) and is_aligned and not matrix.is_neg():
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def tight(tensor: Tensor) -> Tensor:
    """Itself if it is contiguous and aligned, or else such a copy."""
    if not (address := tensor.data_ptr()):
        raise ValueError("x or bias has no memory behind it")
    if tensor.is_contiguous() and not address % GPU_ALIGNMENT and not tensor.is_neg():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def addresses_of(*tensors: Tensor | None) -> list[int]:
    """0 for None."""
    if any(each is not None and not each.data_ptr() for each in tensors):
        raise ValueError("x, weight or bias has no memory behind it")
    return [0 if each is None else each.data_ptr() for each in tensors]


def _storage(matrix: Tensor) -> tuple[bool, int | None]:
    """Whether it lies row by row, and its leading dimension unless that is tight."""
    (rows, cols), (down, across) = matrix.shape, matrix.stride()
    if (cols == 1 or across == 1) and (rows == 1 or down >= cols):
        return True, None if rows == 1 or down == cols else down
    return False, None if cols == 1 or across == rows else across


def _require_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    given = {"x": x, "weight": weight} | ({} if bias is None else {"bias": bias})
    require_plain_arrays(TORCH, {name: each.resolve_neg() for name, each in given.items()})
