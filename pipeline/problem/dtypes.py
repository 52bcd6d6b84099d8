"""What a `dtype=` expands to: a format for each operand, its scales and the accumulator."""

from dataclasses import dataclass
from typing import Literal

from pipeline.formats import FORMATS

InputFormat = Literal[
    "fp64", "fp32", "tf32", "fp16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1", "int8"
]
WeightFormat = Literal[InputFormat, "int4", "uint4", "uint8"]
OutputFormat = Literal["fp64", "fp32", "fp16", "bf16", "e4m3", "e5m2", "int32"]
ScalingName = Literal["none", "tensor", "row", "1x128", "128x128", "mx", "nvfp4"]
WeightScalingName = Literal[ScalingName, "group"]
Accumulator = Literal["fp32", "fp32_fast", "fp64", "int32"]
ScaleRule = Literal["floor", "ceil"]


@dataclass(frozen=True)
class Scaling:
    """An operand's values are (code − zero point) × the block's scale × the tensor's scale."""

    format: str | None = None  # of the block scales, if there are any
    outer: int = 1  # rows of A, or columns of B, in a block
    depth: int | None = None  # steps along K in a block; None for all of K
    per_tensor: bool = False
    zero_points: bool = False  # one beside each block scale
    reordered: bool = False  # a block's steps are scattered along K, as Role.SCALE_INDEX says


SCALINGS = {
    "none": Scaling(),
    "tensor": Scaling(per_tensor=True),
    "row": Scaling("fp32"),
    "1x128": Scaling("fp32", 1, 128),
    "128x128": Scaling("fp32", 128, 128),
    "mx": Scaling("e8m0", 1, 32),
    "nvfp4": Scaling("e4m3", 1, 16, per_tensor=True),
}


@dataclass(frozen=True)
class Dtype:
    """The keys of a file in conf/dtype/."""

    name: str
    a: InputFormat
    b: WeightFormat
    d: OutputFormat
    c: OutputFormat | None = None  # None for usual_c_format(d)
    scale_a: ScalingName = "none"
    scale_b: WeightScalingName = "none"
    scale_rule: ScaleRule = "floor"
    accumulator: Accumulator = "fp32"
    group: int | Literal["row"] = 128  # weights that share a scale, where scale_b is "group"
    reordered: bool = False  # as GPTQ's desc_act leaves the groups


def usual_c_format(d_format: str) -> str:
    return "bf16" if FORMATS[d_format].bits == 8 else d_format
