"""The few things that `gemm` needs of torch, CuPy and numpy. These run on every call."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

CPU = -1
Allocate = Callable[[Any], Any]  # makes a new array on the device of the one that it is given


@dataclass(frozen=True, slots=True)
class Scratch:
    """Memory that is needed only by the work enqueued between `take` and `give_back`."""

    take: Callable[[int, int], tuple[int, Any]]  # bytes, stream; gives an address and its owner
    give_back: Callable[[Any], None] = lambda owner: None


@dataclass(frozen=True, slots=True)
class Framework:
    signature: Callable[[Any], tuple[Any, ...]]  # shape, strides, and all else that a plan rests on
    strides_count_bytes: bool
    address: Callable[[Any], int]
    allocator: Callable[[tuple[int, ...], Any, Any], Allocate]  # a shape, a dtype, and a's dtype
    dtype_named: Callable[[str], Any]
    ordinal: Callable[[Any], int]  # of an array's GPU, or CPU
    stream: Callable[[int], int]
    current_ordinal: Callable[[], int]
    on_device: Callable[[int], AbstractContextManager[object]]
    gpu_scratch: Scratch | None = None
    uploaded: Callable[[np.ndarray, Any], Any] = lambda values, like: values  # once it has arrived
    is_capturing: Callable[[], bool] = lambda: False
    require_plain: Callable[[str, Any], None] = lambda name, array: None  # its memory is its values
    mark_written: Callable[[Any], None] = lambda array: None
    needs_gradient: Callable[[list[Any]], bool] = lambda arrays: False


def _framework_of(kind: type) -> Framework:
    for name, attribute, make in (
        ("numpy", "ndarray", _numpy),
        ("torch", "Tensor", _torch),
        ("cupy", "ndarray", _cupy),
    ):
        if name in sys.modules and issubclass(kind, getattr(sys.modules[name], attribute)):
            return make(sys.modules[name])  # one for all of a library's subclasses
    raise TypeError(f"gemm takes torch, CuPy or numpy arrays, not {kind.__name__}")


framework_of: Callable[[type], Framework] = functools.cache(_framework_of)


@functools.cache
def _numpy(_: Any) -> Framework:
    def require_plain(name: str, array: Any) -> None:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"{name} is a masked array, whose mask gemm would ignore: use .filled()"
            )

    return Framework(
        signature=lambda x: (x.shape, x.strides, x.dtype, x.flags.writeable, type(x)),
        strides_count_bytes=True,
        address=lambda array: array.__array_interface__["data"][0],
        allocator=lambda shape, dtype, _: lambda like: np.empty(shape, dtype),
        dtype_named=np.dtype,
        ordinal=lambda array: CPU,
        stream=lambda ordinal: 0,
        current_ordinal=lambda: CPU,
        on_device=nullcontext,
        require_plain=require_plain,
    )


@functools.cache
def _torch(torch: Any) -> Framework:
    def require_plain(name: str, tensor: Any) -> None:
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, which does not keep its values as a plain "
                "tensor does: pass the plain tensor that holds them"
            )
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} is sparse, nested or otherwise not a dense tensor")
        if not torch._C._has_storage(tensor):
            raise TypeError(f"{name} has no memory of its own, as under vmap")
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(
                f"gemm takes tensors on a CPU or CUDA, and {name} is on {tensor.device}"
            )
        if tensor.is_neg():
            raise ValueError(
                f"{name} is a negated view, and gemm copies nothing: use .resolve_neg()"
            )

    def allocator(shape: tuple[int, ...], dtype: Any, given: Any) -> Allocate:
        keywords = (
            {} if dtype == given else {"dtype": dtype}
        )  # parsing one takes half a microsecond
        return operator.methodcaller("new_empty", *shape, **keywords)

    def take(size: int, stream: int) -> tuple[int, int]:
        address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        return address, address

    return Framework(
        signature=lambda x: (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), type(x)),
        strides_count_bytes=False,
        address=torch.Tensor.data_ptr,
        allocator=allocator,
        dtype_named=functools.partial(getattr, torch),
        ordinal=torch.Tensor.get_device,
        # The public forms of these build Python objects, which takes microseconds.
        stream=getattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0),
        current_ordinal=getattr(torch._C, "_cuda_getDevice", lambda: CPU),
        on_device=lambda ordinal: nullcontext() if ordinal == CPU else torch.cuda.device(ordinal),
        gpu_scratch=Scratch(take, lambda at: torch._C._cuda_cudaCachingAllocator_raw_delete(at)),
        uploaded=lambda values, like: torch.from_numpy(values).to(like.device),
        is_capturing=torch.cuda.is_current_stream_capturing,
        require_plain=require_plain,
        # Autograd then notices if it had saved the old contents.
        mark_written=torch.autograd.graph.increment_version,
        needs_gradient=lambda xs: torch.is_grad_enabled() and torch._C._any_requires_grad(*xs),
    )


@functools.cache
def _cupy(cupy: Any) -> Framework:
    return Framework(
        signature=lambda x: (x.shape, x.strides, x.dtype, x.device.id, type(x)),
        strides_count_bytes=True,
        address=lambda array: array.data.ptr,
        allocator=lambda shape, dtype, _: lambda like: cupy.empty(shape, dtype),
        dtype_named=np.dtype,
        ordinal=lambda array: array.device.id,
        stream=lambda ordinal: cupy.cuda.get_current_stream().ptr,
        current_ordinal=cupy.cuda.runtime.getDevice,
        on_device=cupy.cuda.Device,
        gpu_scratch=Scratch(lambda size, stream: ((held := cupy.cuda.alloc(size)).ptr, held)),
        uploaded=lambda values, like: cupy.array(values, blocking=True),
        is_capturing=lambda: cupy.cuda.get_current_stream().is_capturing(),
    )
