"""The few things that `gemm` needs of torch, CuPy and numpy. These run on every call."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

CPU = -1


@dataclass(frozen=True, slots=True)
class Scratch:
    """Memory that is needed only by the work enqueued between `take` and `give_back`."""

    take: Callable[[int, int], tuple[int, Any]]  # bytes, stream; gives an address and its owner
    give_back: Callable[[Any], None] = lambda owner: None


HOST_SCRATCH = Scratch(lambda size, stream: ((held := np.empty(size, np.uint8)).ctypes.data, held))


@dataclass(frozen=True, slots=True)
class Framework:
    signature: Callable[[Any], tuple[Any, ...]]  # shape, strides, dtype, device
    strides_count_bytes: bool
    address: Callable[[Any], int]
    empty: Callable[[tuple[int, ...], Any, Any], Any]  # shape, dtype, an array on that device
    dtype_named: Callable[[str], Any]
    ordinal: Callable[[Any], int]  # of an array's GPU, or CPU
    stream: Callable[[int], int]
    current_ordinal: Callable[[], int]
    on_device: Callable[[int], AbstractContextManager[object]]
    gpu_scratch: Scratch


def _framework_of(kind: type) -> Framework:
    for name, attribute, make in (
        ("numpy", "ndarray", _numpy),
        ("torch", "Tensor", _torch),
        ("cupy", "ndarray", _cupy),
    ):
        if name in sys.modules and issubclass(kind, getattr(sys.modules[name], attribute)):
            return make(sys.modules[name])
    raise TypeError(f"gemm takes torch, CuPy or numpy arrays, not {kind.__name__}")


framework_of: Callable[[type], Framework] = functools.cache(_framework_of)


def _numpy(_: Any) -> Framework:
    return Framework(
        signature=lambda array: (array.shape, array.strides, array.dtype, array.flags.writeable),
        strides_count_bytes=True,
        address=lambda array: array.__array_interface__["data"][0],
        empty=lambda shape, dtype, like: np.empty(shape, dtype),
        dtype_named=np.dtype,
        ordinal=lambda array: CPU,
        stream=lambda ordinal: 0,
        current_ordinal=lambda: CPU,
        on_device=nullcontext,
        gpu_scratch=HOST_SCRATCH,
    )


def _torch(torch: Any) -> Framework:
    def ordinal(tensor: Any) -> int:
        if tensor.device.type not in ("cpu", "cuda") or tensor.is_neg():
            raise ValueError(f"gemm takes plain tensors on a CPU or CUDA, not {tensor.device}")
        return int(tensor.get_device())

    def take(size: int, stream: int) -> tuple[int, int]:
        address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)
        return address, address

    return Framework(
        signature=lambda tensor: (tensor.shape, tensor.stride(), tensor.dtype, tensor.device),
        strides_count_bytes=False,
        address=torch.Tensor.data_ptr,
        empty=lambda shape, dtype, like: like.new_empty(shape, dtype=dtype),
        dtype_named=functools.partial(getattr, torch),
        ordinal=ordinal,
        # The public forms of these build Python objects, which takes microseconds.
        stream=lambda ordinal: torch._C._cuda_getCurrentRawStream(ordinal),
        current_ordinal=lambda: torch._C._cuda_getDevice(),
        on_device=torch.cuda.device,
        gpu_scratch=Scratch(take, lambda at: torch._C._cuda_cudaCachingAllocator_raw_delete(at)),
    )


def _cupy(cupy: Any) -> Framework:
    return Framework(
        signature=lambda array: (array.shape, array.strides, array.dtype, array.device.id),
        strides_count_bytes=True,
        address=lambda array: array.data.ptr,
        empty=lambda shape, dtype, like: cupy.empty(shape, dtype),
        dtype_named=np.dtype,
        ordinal=lambda array: array.device.id,
        stream=lambda ordinal: cupy.cuda.get_current_stream().ptr,
        current_ordinal=cupy.cuda.runtime.getDevice,
        on_device=cupy.cuda.Device,
        gpu_scratch=Scratch(lambda size, stream: ((held := cupy.cuda.alloc(size)).ptr, held)),
    )
