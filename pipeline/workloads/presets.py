"""From other tools' names for number formats to a file of conf/dtype/ and what differs from it."""

from dataclasses import replace
from functools import cache
from typing import Any

import yaml

from pipeline import CONF
from pipeline.problem import Dtype, Request
from pipeline.workloads.stand_ins import WEIGHT_ONLY

# In lower case: PyTorch's and C++'s names, then those of ROCm, cuBLASLt and CUTLASS.
_SPELLINGS = {
    "fp64": "float64 double f64 f64_r r_64f",
    "fp32": "float32 float single f32 f32_r r_32f",
    "tf32": "tfloat32 xf32 xf32_r",
    "fp16": "float16 half f16 f16_r r_16f",
    "bf16": "bfloat16 bf16_r r_16bf",
    "e4m3": "float8_e4m3fn float8_e4m3 f8_r r_8f_e4m3 fe4m3",
    "e5m2": "float8_e5m2 bf8_r r_8f_e5m2 fe5m2",
    "e4m3fnuz": "float8_e4m3fnuz f8_fnuz_r r_8f_e4m3_fnuz",
    "e5m2fnuz": "float8_e5m2fnuz bf8_fnuz_r r_8f_e5m2_fnuz",
    "e2m1": "float4_e2m1fn_x2 f4_r r_4f_e2m1 fe2m1",
    "int8": "char signedchar i8 i8_r r_8i s8",
    "int32": "int i32 i32_r r_32i s32",
}
_FORMATS = {each: name for name, others in _SPELLINGS.items() for each in (name, *others.split())}
INPUT_FORMATS = frozenset(_SPELLINGS) - {"int32"}
OUTPUT_FORMATS = frozenset({"fp64", "fp32", "fp16", "bf16", "e4m3", "e5m2", "int32"})


def find_format(name: str) -> str | None:
    plain = name.lower().replace(" ", "").removeprefix("torch.").removeprefix("c10::")
    return _FORMATS.get(plain)


@cache
def presets() -> dict[str, Dtype]:
    files = (CONF / "dtype").glob("*.yaml")
    return {path.stem: Dtype(**yaml.safe_load(path.read_bytes())) for path in files}


def dtype_of(request: Request) -> Dtype:
    overrides: dict[str, Any] = dict(request.dtype_overrides)
    return replace(presets()[request.dtype or "bf16"], **overrides)


def name_dtype(stated: dict[str, str]) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The nearest preset to some fields of Dtype, `a` and `b` among them, and those that differ."""
    name = _nearest(stated)
    preset = presets()[name]
    return name, tuple(
        sorted(each for each in stated.items() if getattr(preset, each[0]) != each[1])
    )


def _nearest(stated: dict[str, str]) -> str:
    formats, scalings = stated["a"] + stated["b"], {stated.get("scale_a"), stated.get("scale_b")}
    if stated["a"] in ("bf16", "fp16"):
        weights = stated["b"], stated.get("scale_b")
        for name in WEIGHT_ONLY:
            if weights == (presets()[name].b, presets()[name].scale_b):
                return name
    if "e2m1" in formats:
        return "nvfp4" if "nvfp4" in scalings else "mxfp4"
    if formats == "int8int8" and "row" in scalings and stated.get("d") != "int32":
        return "w8a8"
    if stated["a"] in presets():
        return stated["a"]
    if "mx" in scalings:
        return "mxfp8"
    if scalings & {"1x128", "128x128"}:
        return "fp8_block_fnuz" if "fnuz" in formats else "fp8_block"
    if "e5m2" in formats:
        return "fp8_e5m2"
    return "fp8_fast" if stated.get("accumulator") == "fp32_fast" else "fp8"
