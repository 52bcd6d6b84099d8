"""From a GEMM as a user or a workload file states it to a checked `Problem`."""

import math
from dataclasses import dataclass, replace

from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.problem.dtypes import Dtype, usual_c_format
from pipeline.problem.epilogues import EPILOGUES
from pipeline.problem.gemm import Operand, Problem
from pipeline.problem.tensors import round_up

LAYOUTS = ("nt", "nn", "tn", "tt")
LARGEST_SIZE = 2**40
GROUP_MULTIPLE = 16

Overrides = tuple[tuple[str, str | int], ...]


@dataclass(frozen=True)
class Request:
    """Row-major throughout. None leaves a choice to the command line, or to the default."""

    m: int
    n: int
    k: int
    batch: int | None = None
    groups: tuple[int, ...] = ()
    layout: str | None = None
    out_layout: str | None = None  # of C and D: "n", or "t" for column-major
    epilogue: str | None = None
    alpha: float | None = None
    beta: float | None = None
    lda: int | None = None
    ldb: int | None = None
    ldc: int | None = None
    ldd: int | None = None
    stride_a: int | None = None
    stride_b: int | None = None
    stride_c: int | None = None
    stride_d: int | None = None
    dtype: str | None = None  # a file of conf/dtype/
    dtype_overrides: Overrides = ()  # fields of Dtype, such as ("d", "fp32")


def make_problem(request: Request, dtype: Dtype) -> Problem:
    """Raises UsageError, naming the option at fault."""
    m, n, k = request.m, request.n, request.k
    batch = 1 if request.batch is None else request.batch
    layout, out_layout = request.layout or "nt", request.out_layout or "n"
    epilogue = request.epilogue or "none"
    alpha = 1.0 if request.alpha is None else float(request.alpha)
    beta = 0.0 if request.beta is None else float(request.beta)

    for name, size in (("M", m), ("N", n), ("K", k), ("batch", batch)):
        if not 1 <= size <= LARGEST_SIZE:
            raise UsageError(f"{name} is {size}, but sizes run from 1 to 2^40")
    for name, value, choices in (
        ("layout", layout, LAYOUTS),
        ("out_layout", out_layout, ("n", "t")),
        ("epilogue", epilogue, tuple(EPILOGUES)),
    ):
        if value not in choices:
            raise UsageError(f"{name}={value} is unknown. Choose from {', '.join(choices)}.")
    if not (math.isfinite(alpha) and math.isfinite(beta)):
        raise UsageError("alpha and beta must be finite")
    if request.groups and (min(request.groups) < 0 or sum(request.groups) != m or batch != 1):
        raise UsageError("groups are row counts of 0 or more that add up to M, with batch=1")
    _check_formats(dtype)

    def operand(name: str, format: str, shape: tuple[int, int], order: str) -> Operand:
        lines, length = shape[::-1] if order == "t" else shape
        per_byte = max(1, 8 // FORMATS[format].bits)
        ld = _stride(request, f"ld{name}", round_up(length, per_byte), per_byte)
        stride = _stride(request, f"stride_{name}", lines * ld, per_byte)
        return Operand(format, order == "t", ld, stride, getattr(dtype, f"scale_{name}", "none"))

    c_format = dtype.c or usual_c_format(dtype.d)
    b = operand("b", dtype.b, (k, n), layout[1])
    if dtype.scale_b == "group":
        group = k if dtype.group == "row" else min(dtype.group, k)
        b = replace(b, group=group, reordered=dtype.reordered and group < k)
    return Problem(
        dtype=dtype.name,
        m=m,
        n=n,
        k=k,
        batch=batch,
        groups=request.groups,
        a=operand("a", dtype.a, (m, k), layout[0]),
        b=b,
        c=operand("c", c_format, (m, n), out_layout),
        d=operand("d", dtype.d, (m, EPILOGUES[epilogue].activation.output_columns(n)), out_layout),
        accumulator=dtype.accumulator,
        scale_rule=dtype.scale_rule,
        alpha=alpha,
        beta=beta,
        epilogue=epilogue,
    )


def _stride(request: Request, option: str, tight: int, per_byte: int) -> int:
    given: int | None = getattr(request, option)
    if given is None:
        return tight
    if given < tight:
        raise UsageError(
            f"{option}={given} is too small for {request.m}x{request.n}x{request.k} "
            f"in this layout: it must be at least {tight}"
        )
    if given % per_byte:
        raise UsageError(f"{option}={given} must be even, because 4-bit elements come in pairs")
    return given


def _check_formats(dtype: Dtype) -> None:
    names = (dtype.a, dtype.b, dtype.c or dtype.d, dtype.d, dtype.accumulator)
    integers = ["int" in name for name in names]
    is_plain_int8 = all(integers) and dtype.scale_a == dtype.scale_b == "none"
    if dtype.scale_b == "group" or dtype.b in ("int4", "uint4", "uint8"):
        _check_groups(dtype)
    if dtype.b == "int8" and dtype.scale_b in ("row", "tensor") and not any(integers[2:]):
        if dtype.a == "int8" and dtype.scale_a not in ("row", "tensor"):
            raise UsageError("int8 activations against scaled weights need dtype.scale_a=row")
    elif dtype.scale_b != "group" and any(integers) and not is_plain_int8:
        raise UsageError(
            "int8 operands go with int32 for C, D and the accumulator, and no scales. "
            "dtype=w8a8 and dtype=w8a16 have scales"
        )
    if "fp64" in names and dtype.accumulator != "fp64":
        raise UsageError("fp64 tensors need dtype.accumulator=fp64")
    for format, scaling in ((dtype.a, dtype.scale_a), (dtype.b, dtype.scale_b)):
        if scaling != "none" and FORMATS[format].bits > 8:
            raise UsageError(f"scales go with 8-bit and 4-bit operands, not with {format}")


def _check_groups(dtype: Dtype) -> None:
    if dtype.scale_b != "group" or not FORMATS[dtype.b].is_integer:
        raise UsageError(
            "dtype.scale_b=group goes with int4, uint4, int8 or uint8 weights, and all but int8 "
            "need it. dtype.group=row gives one scale for each output"
        )
    if dtype.a not in ("bf16", "fp16") or "int32" in (dtype.c, dtype.d, dtype.accumulator):
        raise UsageError("weights in groups need bf16 or fp16 for dtype.a, and no int32")
    if dtype.group != "row" and (dtype.group < 1 or dtype.group % GROUP_MULTIPLE):
        raise UsageError(
            f"dtype.group is {dtype.group}, but must be a multiple of {GROUP_MULTIPLE}, "
            "such as 32, 64 or 128, or the word row"
        )
