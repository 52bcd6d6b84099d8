"""GPU memory as an object that torch, CuPy, JAX and numba take without a copy."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np

DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}

# DLDataTypeCode, by numpy's name for the type
TYPE_CODES = {
    "int8": 0,
    "int32": 0,
    "uint8": 1,
    "uint16": 1,
    "float16": 2,
    "float32": 2,
    "float64": 2,
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class _ManagedTensor(ctypes.Structure):
    """DLManagedTensor, with its nested structs written out."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("type_bits", c_uint8),
        ("type_lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("context", c_void_p),
        ("deleter", c_void_p),
    )


_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"


@dataclass(frozen=True)
class DeviceArray:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype
    device: tuple[int, int]  # DLPack's device type, and the ordinal
    stream: int  # the one to launch on
    owner: object = None

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(self, **options: Any) -> object:
        # One block holds the struct and both lists, so that C's free() can be the deleter.
        ndim, head = len(self.shape), ctypes.sizeof(_ManagedTensor)
        block = _libc.malloc(ctypes.c_size_t(head + 16 * ndim))
        shape, strides = (
            (c_int64 * ndim).from_address(block + head + 8 * ndim * i) for i in (0, 1)
        )
        shape[:], strides[:] = [*self.shape], [*self.strides]
        element = (TYPE_CODES[self.dtype.name], 8 * self.dtype.itemsize, 1)
        free = ctypes.cast(_libc.free, c_void_p)
        struct = _ManagedTensor(
            self.address, *self.device, ndim, *element, shape, strides, 0, None, free
        )
        ctypes.memmove(block, ctypes.byref(struct), head)
        return _new_capsule(block, _CAPSULE_NAME, None)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": tuple(step * self.dtype.itemsize for step in self.strides),
            "typestr": self.dtype.str,
        }
