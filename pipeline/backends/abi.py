"""The structs of kernels/abi.h, for ctypes."""

import ctypes
from ctypes import c_double, c_int32, c_int64, c_void_p
from dataclasses import fields

from pipeline.backends.base import Arguments
from pipeline.formats import FORMATS
from pipeline.problem import Precision, Problem

ABI_VERSION = 1
MAX_ROLES = 24
OK, UNSUPPORTED = 0, 1

_TENSOR_SIZES = "batch rows cols batch_stride row_stride col_stride block_rows block_cols"
_PRECISION_FIELDS = [field.name for field in fields(Precision)]
_PRECISION_FIELDS.insert(_PRECISION_FIELDS.index("flush_inputs"), "unused")


class CTensor(ctypes.Structure):
    _fields_ = (
        ("format", c_int32),
        ("column_major", c_int32),
        *((name, c_int64) for name in _TENSOR_SIZES.split()),
    )


class CProblem(ctypes.Structure):
    _fields_ = (
        ("abi_version", c_int32),
        ("accumulator", c_int32),
        ("fast_accumulation", c_int32),
        ("activation", c_int32),
        *((name, c_int64) for name in ("m", "n", "k", "batch", "groups")),
        ("group_rows", ctypes.POINTER(c_int64)),
        ("alpha", c_double),
        ("beta", c_double),
        ("tensors", CTensor * MAX_ROLES),
    )


class CPrecision(ctypes.Structure):
    _fields_ = tuple((name, c_int32) for name in _PRECISION_FIELDS)


class CPlanned(ctypes.Structure):
    _fields_ = (("plan", c_void_p), ("workspace_bytes", c_int64), ("precision", CPrecision))


class CArguments(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p * MAX_ROLES),
        *((name, c_void_p) for name in ("workspace", "stream", "prepared")),
    )


class CTileLog(ctypes.Structure):
    """Of kernels/tile_log.h."""

    _fields_ = (("count", c_void_p), ("tiles", c_void_p), ("capacity", ctypes.c_uint32))


class CText(ctypes.Structure):
    _fields_ = (("text", ctypes.POINTER(ctypes.c_char)), ("capacity", ctypes.c_size_t))

    @classmethod
    def empty(cls, capacity: int = 4096) -> "CText":
        return cls(ctypes.create_string_buffer(capacity), capacity)

    def read(self) -> str:
        return ctypes.string_at(self.text).decode(errors="replace")


def c_problem(problem: Problem) -> CProblem:
    struct = CProblem(
        ABI_VERSION,
        FORMATS[problem.accumulator.removesuffix("_fast")].abi_code,
        problem.accumulator.endswith("_fast"),
        problem.activation,
        *(problem.m, problem.n, problem.k, problem.batch, len(problem.groups)),
        (c_int64 * len(problem.groups))(*problem.groups) if problem.groups else None,
        problem.alpha,
        problem.beta,
    )
    for role, tensor in problem.tensors.items():
        code = FORMATS[tensor.format].abi_code
        sizes = (*tensor.shape, *tensor.strides, *tensor.block)
        struct.tensors[role] = CTensor(code, tensor.column_major, *sizes)
    return struct


def c_arguments(arguments: Arguments) -> CArguments:
    struct = CArguments(
        workspace=arguments.workspace, stream=arguments.stream, prepared=arguments.prepared
    )
    for role, address in arguments.data.items():
        struct.data[role] = address
    return struct
