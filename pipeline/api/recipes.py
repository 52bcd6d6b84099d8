"""The dtype that arrays pose, from their formats and the shapes of their scales."""

from collections.abc import Mapping
from typing import Any

from pipeline.formats import FORMATS
from pipeline.problem.request import GROUP_MULTIPLE
from pipeline.problem.tensors import ceil_div

Scales = Mapping[str, tuple[str, tuple[int, ...]]]  # a format and a shape, by argument


def recipe_of(formats: Mapping[str, str], scales: Scales, m: int, n: int, k: int) -> dict[str, Any]:
    """The fields of a Dtype. `formats` has those of a, b, d and any c. Raises ValueError."""
    fields: dict[str, Any] = {"name": "", **formats}
    fields["scale_a"] = _scaling("scale_a", scales, m, k)
    is_in_groups = FORMATS[formats["b"]].is_integer and FORMATS[formats["a"]].bits == 16
    if is_in_groups and "scale_b" in scales:
        shape = scales["scale_b"][1]
        fields |= {"scale_b": "group", "group": _group(shape[-2] if len(shape) > 1 else 1, k)}
    else:
        fields["scale_b"] = _scaling("scale_b", scales, n, k)
    is_integer = formats["a"] == "int8" and not scales
    wide = "fp64" if "fp64" in formats.values() else "fp32"
    return fields | {"accumulator": "int32" if is_integer else wide}


def _scaling(name: str, scales: Scales, outer: int, k: int) -> str:
    """A's scales are [M blocks, K blocks], and B's the other way round."""
    if name not in scales:
        return "tensor" if f"tensor_{name}" in scales else "none"
    format, shape = scales[name]
    if f"tensor_{name}" in scales:
        return "nvfp4"
    if format == "e4m3":
        raise ValueError(f"an e4m3 {name} is NVFP4's, and goes with tensor_{name}")
    if format == "e8m0":
        return "mx"
    if all(size == 1 for size in shape):
        return "tensor"
    if len(shape) == 1:
        return "row"
    lines, blocks = shape[-2:] if name == "scale_a" else shape[:-3:-1]
    if lines != outer:
        return "128x128"
    return "row" if blocks == 1 else "mx" if blocks == ceil_div(k, 32) else "1x128"


def _group(count: int, k: int) -> int | str:
    """Equal groups, or else a power of two with a shorter last group."""
    if count == 1:
        return "row"
    if k % (count * GROUP_MULTIPLE) == 0:
        return k // count
    return max(GROUP_MULTIPLE, 1 << (ceil_div(k, count) - 1).bit_length())
