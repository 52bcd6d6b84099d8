"""A row of the CUTLASS profiler's CSV. Each tensor is a cell such as `f16:column`."""

import re
from dataclasses import replace

from pipeline.workloads.gemm import Found, Gemm, Matrix, Unusable
from pipeline.workloads.source import BadValue
from pipeline.workloads.tables.cells import Numbers

COLUMNS = {
    title: title
    for title in (
        *("m", "n", "k", "a", "b", "c", "d", "alpha", "beta", "batchcount", "accum", "opclass"),
        *("operationkind", "operation", "gemmkind", "status", "disposition"),
    )
} | {"runtime": "time_ms"}
_DENSE = ("gemm", "block_scaled_gemm", "blockwise_gemm")
_COLUMN_MAJOR = {"row": False, "t": False, "column": True, "n": True}
# Only a kernel's name gives its scales, once for A and once for B.
_SCALES = re.compile(r"_(ue8m0|ue4m3|\d+x\d+f32)x[a-z]")
_SCALINGS = {"ue8m0": "mx", "ue4m3": "nvfp4", "1x128f32": "1x128", "128x128f32": "128x128"}


def recognises(titles: list[str]) -> bool:
    return set(titles) >= set("abc") and bool({"operationkind", "gemmkind", "accum"} & set(titles))


def failed(cells: dict[str, str]) -> bool:
    """Its time is then not that of a right result."""
    is_wrong = cells.get("disposition") in ("incorrect", "failed")
    return is_wrong or cells.get("status", "success") != "success"


def parse(cells: dict[str, str], numbers: Numbers) -> Found:
    kind = cells.get("operationkind", "gemm")
    if kind not in _DENSE:
        raise Unusable(f"the operation {kind} is not one dense GEMM")
    if re.search("sparse|complex|grouped", variant := cells.get("gemmkind", "")):
        raise Unusable(f"a GEMM of the kind {variant} has no counterpart here")
    m, n, k = (numbers.size(key, cells.get(key, "")) for key in "mnk")
    scale_a, scale_b = _scalings(kind, cells.get("operation", ""))
    d = _matrix(cells, "d" if "d" in cells else "c")
    c = None if cells.get("c", "void").startswith("void") else _matrix(cells, "c")
    gemm = Gemm(
        m,
        n,
        k,
        a=replace(_matrix(cells, "a"), scaling=scale_a),
        b=replace(_matrix(cells, "b"), scaling=scale_b),
        c=c,
        d=d,
        batch=numbers.size("batch_count", cells.get("batchcount", "1")),
        alpha=numbers.scalar("alpha", cells.get("alpha", "1")),
        beta=numbers.scalar("beta", cells.get("beta", "0")) if c else 0.0,
        tf32="tensorop" in cells.get("opclass", cells.get("operation", "")),
    )
    assumptions = []
    if cells.get("accum", "f32") not in ("f32", "f64", "s32"):
        assumptions.append(f"the accumulator {cells['accum']} is the types' usual one")
    return (gemm.swapped() if d.column_major else gemm).found(*assumptions)


def _matrix(cells: dict[str, str], key: str) -> Matrix:
    type_name, _, layout = cells.get(key, "").partition(":")
    if not layout:
        raise BadValue(f"{key.upper()} is {type_name[:40]!r}, but must be like f16:row")
    if layout not in _COLUMN_MAJOR:
        raise Unusable(f"the layout {layout} has no counterpart here")
    return Matrix(type_name, _COLUMN_MAJOR[layout])


def _scalings(kind: str, kernel_name: str) -> list[str]:
    if kind == "gemm":
        return ["none", "none"]
    scales = _SCALES.findall(kernel_name)[:2]
    if len(scales) < 2 or not set(scales) <= _SCALINGS.keys():
        raise Unusable(f"the name of this {kind} kernel gives no scales that are known here")
    return [_SCALINGS[each] for each in scales]
