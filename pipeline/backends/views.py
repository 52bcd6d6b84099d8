"""A problem's tensors as the arrays that a Python kernel receives."""

import ctypes
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pipeline.backends.dlpack import DEVICE_TYPES, DeviceArray
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.numerics.codec import value_type
from pipeline.problem import WEIGHT_ROLES, Problem, Role, Tensor
from pipeline.problem.tensors import ceil_div

VECTORS = (Role.BIAS, Role.GROUP_OFFSETS, Role.SUM_A, Role.SUM_B, Role.SUM_D, Role.SCALE_INDEX)
UNBATCHED = (Role.BIAS, Role.GROUP_OFFSETS, Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B)


@dataclass(frozen=True)
class View:
    """Formats narrower than a byte appear as their packed bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    size_bytes: int
    owner: object = None  # its arrays hold this, so one that a kernel keeps stays safe to touch


Wrap = Callable[[View], Any]


def view_of(problem: Problem, role: Role, address: int, owner: object = None) -> View:
    tensor = problem.tensors[role]
    shape, strides, dtype = list(tensor.shape), list(tensor.strides), value_type(tensor.format)
    if (per_byte := 8 // FORMATS[tensor.format].bits) > 1:
        packed, dtype = 2 - tensor.column_major, np.dtype(np.uint8)
        shape[packed] = ceil_div(shape[packed], per_byte)
        strides = [1 if axis == packed else step // per_byte for axis, step in enumerate(strides)]
    by_group = bool(problem.groups) and role in WEIGHT_ROLES
    keep = [by_group or (problem.batch > 1 and role not in UNBATCHED), role not in VECTORS, True]
    axes = [axis for axis in range(3) if keep[axis]]
    kept_shape, kept_strides = (tuple(each[axis] for axis in axes) for each in (shape, strides))
    return View(address, kept_shape, kept_strides, dtype, tensor.stored_bytes, owner)


def _host_bytes(view: View) -> np.ndarray:
    memory: Any = (ctypes.c_uint8 * view.size_bytes).from_address(view.address)
    memory.owner = view.owner
    return np.frombuffer(memory, np.uint8)


def as_numpy(view: View) -> np.ndarray:
    flat = _host_bytes(view).view(f"u{view.dtype.itemsize}")
    strides = [step * view.dtype.itemsize for step in view.strides]
    return as_strided(flat, view.shape, strides).view(view.dtype)


def dlpack_wrapper(device: Device) -> Wrap:
    place = (DEVICE_TYPES[device.info.kind], device.ordinal)
    return lambda view: DeviceArray(
        view.address, view.shape, view.strides, view.dtype, place, device.stream, view.owner
    )


def lend_stream_to_torch(device: Device) -> None:
    """Where torch is using the GPU, our stream becomes its current one, and with that Triton's."""
    torch = sys.modules.get("torch")
    if device.info.kind != "cpu" and torch and torch.cuda.is_initialized():
        torch.cuda.set_device(device.ordinal)
        torch.cuda.set_stream(torch.cuda.ExternalStream(device.stream, device.ordinal))


def torch_wrapper(device: Device) -> Wrap:
    if not importlib.util.find_spec("torch"):
        raise Unsupported("torch is not installed")
    import torch

    if device.info.kind != "cpu":
        if not torch.cuda.is_available():
            raise Unsupported("this build of torch has no GPU support")
        torch.cuda.init()
        lend_stream_to_torch(device)
    export = dlpack_wrapper(device)

    def wrap(view: View) -> Any:
        # As bytes, because torch's DLPack import knows fewer types than torch does.
        raw = replace(view, shape=(view.size_bytes,), strides=(1,), dtype=np.dtype(np.uint8))
        flat = torch.from_dlpack(export(raw))
        flat.untyped_storage().owner = view.owner
        return flat.view(getattr(torch, view.dtype.name)).as_strided(view.shape, view.strides)

    return wrap


def usual_wrapper(device: Device) -> Wrap:
    if device.info.kind == "cpu":
        return as_numpy
    try:
        return torch_wrapper(device)
    except Unsupported:
        return dlpack_wrapper(device)


def unpack_4_bits(packed: np.ndarray, tensor: Tensor) -> np.ndarray:
    """numpy has no view of half bytes, so this one is a copy."""
    lines = packed.swapaxes(-1, -2) if tensor.column_major else packed
    codes = np.stack([lines & 15, lines >> 4], axis=-1).reshape(*lines.shape[:-1], -1)
    codes = codes.swapaxes(-1, -2) if tensor.column_major else codes
    return np.asarray(codes[..., : tensor.rows, : tensor.cols].view(value_type(tensor.format)))
