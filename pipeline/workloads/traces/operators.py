"""PyTorch's GEMM operators, as record_shapes=True records them. Sizes are row-major."""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pipeline.problem import Request
from pipeline.problem.tensors import ceil_div
from pipeline.workloads.gemm import Found, Gemm, Matrix, Unusable
from pipeline.workloads.presets import find_format
from pipeline.workloads.source import BadValue, real, whole
from pipeline.workloads.stand_ins import planned_for
from pipeline.workloads.traces import scales

# The arguments of each operator, in order. `matmul` and `linear` enclose these, so are not listed.
_ADDING = "c a b beta alpha"
_ARGUMENTS = {
    "aten::mm": "a b",
    "aten::bmm": "a b",
    "aten::_int_mm": "a b",
    "aten::addmm": _ADDING,
    "aten::addmm_": _ADDING,
    "aten::baddbmm": _ADDING,
    "aten::baddbmm_": _ADDING,
    "aten::_addmm_activation": _ADDING + " gelu",
    "aten::_scaled_mm": "a b scale_a scale_b bias scale_d out_dtype fast",
    "aten::_scaled_mm_v2": "a b scale_a recipe_a _ scale_b recipe_b _ bias out_dtype _ fast",
    "aten::_grouped_mm": "a b offsets bias out_dtype",
    "aten::_scaled_grouped_mm": "a b scale_a scale_b offsets bias scale_d out_dtype fast",
    "aten::_scaled_grouped_mm_v2": (
        "a b scale_a recipe_a _ scale_b recipe_b _ offsets bias out_dtype _ fast"
    ),
}
# Packed weights hide their sizes: the scheme, and the argument and dimension that give N.
_QUANTISED_WEIGHTS = {
    "aten::_weight_int4pack_mm": ("w4a16_zp", 3, 1),
    "aten::_weight_int4pack_mm_for_cpu": ("w4a16_zp", 3, 1),
    "aten::_weight_int4pack_mm_with_scales_and_zeros": ("w4a16_zp", 3, 1),
    "aten::_weight_int8pack_mm": ("w8a16", 1, 0),
}
_UNUSABLE = {
    "aten::addbmm": "a sum over the batch has no counterpart here",
    "aten::_cslt_sparse_mm": "sparse operands have no counterpart here",
    "aten::_dyn_quant_matmul_4bit": "4-bit weights with int8 activations have no counterpart here",
    "aten::_mixed_dtypes_linear": "its packed weights are not read",
}
NAMES = frozenset([*_ARGUMENTS, *_QUANTISED_WEIGHTS, *_UNUSABLE])
RECORDED = ("Input Dims", "Input Strides", "Input type", "Concrete Inputs")
_PLAIN = ("aten::mm", "aten::addmm", "aten::addmm_")
_MOST_GROUPS = 2**16
# c10::ScalarType and ScalingType, which the trace records by number.
_SCALAR_TYPES = {"5": "half", "6": "float", "7": "double", "15": "bfloat16", "23": "e5m2"}
_SCALAR_TYPES |= {"24": "e4m3", "25": "e5m2fnuz", "26": "e4m3fnuz"}
_RECIPES = ("tensor", "row", "nvfp4", "mx", "1x128", "128x128")


@dataclass(frozen=True)
class _Argument:
    dims: list[Any]
    strides: list[Any] | None
    type: str
    value: str


class Call(NamedTuple):
    operator: str
    arguments: str  # the values of RECORDED, as JSON
    groups: tuple[int, ...] = ()  # their rows, if the trace shows them

    def shapes(self) -> Any:
        return json.loads(self.arguments)[0]


def emulated(outer: Call, inner: list[Call]) -> Call | None:
    """The call to plan, if `inner` is only how PyTorch does `outer` where it has no kernel."""
    if outer.operator in (*_PLAIN, *_UNUSABLE):
        return None
    if any(each.operator not in _PLAIN for each in inner):
        return None
    if "grouped" not in outer.operator:
        return outer
    try:
        (rows, _), (count, _, _), *_ = outer.shapes()
        groups = tuple(int(each.shapes()[0][0]) for each in inner)
    except (TypeError, IndexError, KeyError, ValueError):  # its groups do not share out rows
        return None
    return outer._replace(groups=groups) if len(groups) == count and sum(groups) <= rows else None


def parse(call: Call) -> Found:
    operator, recorded = call.operator, json.loads(call.arguments)
    if operator in _UNUSABLE:
        raise Unusable(f"{operator}: {_UNUSABLE[operator]}")
    if not recorded[0]:
        raise Unusable("the event has no sizes. Profile with record_shapes=True")
    try:
        arguments = _arguments(*recorded)
        if operator in _QUANTISED_WEIGHTS:
            return _with_quantised_weights(operator, arguments)
        given = _named(operator, arguments)
        if not (given["a"].dims and given["b"].dims):
            raise Unusable("an operand is nested or sparse, and the trace has no sizes for it")
        return _grouped(given, call.groups) if "grouped" in operator else _found(operator, given)
    except (TypeError, IndexError, KeyError, ValueError):
        raise BadValue(f"the arguments of this {operator} are not as PyTorch writes them") from None


def _arguments(dims: Any, strides: Any, types: Any, values: Any) -> list[_Argument]:
    """Older releases record neither strides nor values."""
    return [
        _Argument(each, strides and strides[at], str(types[at]), str(values[at]) if values else "")
        for at, each in enumerate(dims)
    ]


def _named(operator: str, arguments: list[_Argument]) -> dict[str, _Argument]:
    names = _ARGUMENTS[operator].split()
    if names == ["a", "b"] and len(arguments) > 2 and arguments[2].type == "Scalar":
        names.append("out_dtype")
    elif names[0] == "c" and len(arguments) > 5 and "gelu" not in names and not arguments[5].dims:
        names.insert(3, "out_dtype")
    elif operator == "aten::_scaled_mm" and arguments[3].type in ("Scalar", ""):  # before 2.5
        names = ["a", "b", "bias", "out_dtype", "scale_a", "scale_b", "scale_d", "fast"]
    return dict(zip([*names, "out"], arguments, strict=False))


def _with_quantised_weights(operator: str, arguments: list[_Argument]) -> Found:
    scheme, argument, dimension = _QUANTISED_WEIGHTS[operator]
    m, k = (whole("a size", each) for each in arguments[0].dims)
    n = whole("a size", arguments[argument].dims[dimension])
    activations = find_format(arguments[0].type)
    if activations not in ("bf16", "fp16", "fp32"):
        raise Unusable(f"the input type {arguments[0].type} has no counterpart here")
    plain = Request(m, n, k, 1, layout="nt", out_layout="n", epilogue="none", alpha=1.0, beta=0.0)
    group = "row" if scheme == "w8a16" else arguments[2].value
    planned = planned_for(f"{scheme} {group}", activations)
    request = replace(plain, dtype=planned.dtype, dtype_overrides=planned.overrides)
    return Found(request, (planned.note,) if planned.note else ())


def _grouped(given: dict[str, _Argument], groups: tuple[int, ...]) -> Found:
    """The offsets share out the one dimension that an operand of two dimensions has too much of."""
    a, b = given["a"], given["b"]
    if len(a.dims) == len(b.dims) == 3:
        return _found("grouped", given)
    count = whole("a size", given["offsets"].dims[0])
    if not 0 < count <= _MOST_GROUPS:
        raise Unusable(f"the number of groups is not from 1 to {_MOST_GROUPS:,}")
    (m, k), (depth, n) = ([whole("a size", size) for size in each.dims[-2:]] for each in (a, b))
    if len(b.dims) == 3:
        assumed = () if groups else ("groups share the rows evenly, as a trace has no offsets",)
        groups = groups or tuple(m // count + (at < m % count) for at in range(count))
        one = {
            "a": replace(a, dims=[sum(groups), k]),
            "b": replace(b, dims=[depth, n], strides=b.strides and b.strides[1:]),
        }
        found = _found("grouped", given | one)
        return Found(replace(found.request, groups=groups), found.assumptions + assumed)
    if len(a.dims) == 2:
        k, depth, shared = ceil_div(k, count), ceil_div(depth, count), "K"
    else:
        n, shared = ceil_div(n, count), "N"
    batch = {"a": _tight(a, count, m, k), "b": _tight(b, count, depth, n)}
    found = _found("grouped", given | batch)
    assumption = f"groups that share out {shared} are a batch of equal ones"
    return Found(found.request, (*found.assumptions, assumption))


def _tight(tensor: _Argument, count: int, rows: int, cols: int) -> _Argument:
    strides = tensor.strides and [
        rows * cols,
        *([cols, 1] if tensor.strides[-1] == 1 else [1, rows]),
    ]
    return replace(tensor, dims=[count, rows, cols], strides=strides)


def _found(operator: str, given: dict[str, _Argument]) -> Found:
    *batch, m, k = (whole("a size", each) for each in given["a"].dims)
    *b_batch, b_rows, n = (whole("a size", each) for each in given["b"].dims)
    if (b_batch, b_rows) != (batch, k) or len(batch) > 1:
        raise Unusable("the sizes of A and B do not fit together")

    assumptions: list[str] = []
    a, b = (_matrix(given[key], assumptions) for key in "ab")
    if find_format(given["a"].type) == "e2m1":  # PyTorch counts pairs
        k, a, b = 2 * k, _unpacked(a), _unpacked(b)
    target = given["c"] if operator.endswith("_") else given.get("out")
    if target and target.dims == [*batch, m, n]:
        d = _matrix(target, assumptions)
    else:
        d = Matrix("int32" if operator == "aten::_int_mm" else a.type, False, n)
    if "out_dtype" in given and (code := given["out_dtype"].value):
        d = replace(d, type=_SCALAR_TYPES.get(code, f"numbered {code}"))
    gemm = Gemm(m, n, k, a, b, d, batch=batch[0] if batch else 1, alpha=1.0, beta=0.0)
    if "c" in given:
        gemm = _with_addend(gemm, given)
    if "scale_a" in given:
        gemm = _with_scales(gemm, given)
    return gemm.found(*assumptions)


def _matrix(tensor: _Argument, assumptions: list[str]) -> Matrix:
    if not tensor.strides:
        assumptions.append("the layout is the command line's, as this trace has no strides")
        return Matrix(tensor.type, None)
    rows, cols = tensor.dims[-2:]
    *between, down, across = (whole("a stride", each) for each in tensor.strides)
    batch_stride = between[0] if between else None
    if across == 1 and (down >= cols or rows == 1):
        return Matrix(tensor.type, False, down, batch_stride)
    if down == 1 and (across >= rows or cols == 1):
        return Matrix(tensor.type, True, across, batch_stride)
    assumptions.append("an operand with no unit stride is row-major, as PyTorch copies it first")
    return Matrix(tensor.type, False, cols)


def _unpacked(matrix: Matrix) -> Matrix:
    return replace(matrix, ld=matrix.ld and 2 * matrix.ld)


def _with_addend(gemm: Gemm, given: dict[str, _Argument]) -> Gemm:
    alpha, beta = (real(key, given[key].value or "1") for key in ("alpha", "beta"))
    dims, parts = given["c"].dims, []
    if beta == 1 and dims[-1:] == [gemm.n] and all(each == 1 for each in dims[:-1]):
        beta, parts = 0.0, ["bias"]
    if "gelu" in given:
        parts.append("gelu" if given["gelu"].value == "True" else "relu")
    return replace(gemm, alpha=alpha, beta=beta, epilogue="_".join(parts) or "none")


def _with_scales(gemm: Gemm, given: dict[str, _Argument]) -> Gemm:
    def recipes(operand: str, outer: int) -> list[str]:
        scale, recipe = given[f"scale_{operand}"], given.get(f"recipe_{operand}")
        if recipe and recipe.value:
            return [_RECIPES[json.loads(recipe.value)[0]]]
        if "offsets" in given and scale.type == "float":  # the only such recipe with groups
            return ["row"]
        dims = scale.dims[0] if recipe else scale.dims  # a list of tensors
        shape = [whole("a size", each) for each in dims]
        return scales.fitting(scale.type, shape if operand == "a" else shape[::-1], outer, gemm.k)

    scale_a, scale_b = scales.choose(recipes("a", gemm.m), recipes("b", gemm.n))
    is_wide = "offsets" in given and not given["out_dtype"].value
    return replace(
        gemm,
        a=replace(gemm.a, scaling=scale_a),
        b=replace(gemm.b, scaling=scale_b),
        d=replace(gemm.d, type="bfloat16") if is_wide else gemm.d,
        epilogue="bias" if given["bias"].dims else "none",
        fast_accumulation="fast" in given and given["fast"].value == "True",
    )
