"""What is planned for a layer whose quantisation has no `dtype=` of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StandIn:
    dtype: str | None  # None is the type of the layer's activations
    note: str


# Integer weights are widened before they are multiplied, so the activations' type is nearest.
_NEAREST = {
    "w4a16": ("4-bit integer weights with wide activations", None),
    "w4a16_zp": ("4-bit integer weights with zero points and wide activations", None),
    "w8a16": ("8-bit integer weights with wide activations", None),
    "w8a8": ("int8 weights and activations with scales", "int8"),
    "fp8_a16": ("fp8 weights with wide activations", "fp8"),
    "mxfp4_a16": ("MXFP4 weights with wide activations", "mxfp4"),
    "nvfp4_a16": ("NVFP4 weights with wide activations", "nvfp4"),
}


def stand_in(scheme: str) -> StandIn:
    """Every reader asks here. `scheme` is a key of _NEAREST, or the words for another."""
    what, dtype = _NEAREST.get(scheme, (scheme, None))
    if dtype is None:
        planned = "both operands have the activations' type"
    elif dtype == "int8":
        planned = "they are planned as int8, without scales and into int32"
    else:
        planned = f"they are planned as {dtype}, activations included"
    return StandIn(dtype, f"there is no dtype for {what}, so {planned}")
