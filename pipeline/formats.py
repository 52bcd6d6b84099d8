"""The number formats that tensors are stored in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    abi_code: int  # gemm_format in kernels/abi.h
    bits: int  # of storage
    numpy_name: str  # ml_dtypes registers the narrow ones
    precision: int  # significand bits, the implicit one included
    min_exponent: int  # of the smallest normal number
    largest: float

    @property
    def is_integer(self) -> bool:
        return "int" in self.numpy_name

    @property
    def has_zero_points(self) -> bool:
        """Unsigned weights always come with them."""
        return self.name.startswith("uint")

    @property
    def lowest(self) -> float:
        return 0 if self.has_zero_points else -self.largest - self.is_integer

    @property
    def saturates(self) -> bool:
        """Whether a value beyond the range becomes the largest one, and not infinity."""
        return self.bits <= 8 or self.is_integer


def _largest(precision: int, max_exponent: int) -> float:
    return (2 - 2.0 ** (1 - precision)) * 2.0**max_exponent


FORMATS = {
    entry.name: entry
    for entry in (
        Format("fp64", 1, 64, "float64", 53, -1022, _largest(53, 1023)),
        Format("fp32", 2, 32, "float32", 24, -126, _largest(24, 127)),
        Format("tf32", 3, 32, "float32", 11, -126, _largest(11, 127)),
        Format("fp16", 4, 16, "float16", 11, -14, _largest(11, 15)),
        Format("bf16", 5, 16, "bfloat16", 8, -126, _largest(8, 127)),
        Format("e4m3", 6, 8, "float8_e4m3fn", 4, -6, 448),
        Format("e5m2", 7, 8, "float8_e5m2", 3, -14, 57344),
        Format("e4m3fnuz", 8, 8, "float8_e4m3fnuz", 4, -7, 240),
        Format("e5m2fnuz", 9, 8, "float8_e5m2fnuz", 3, -15, 57344),
        Format("e2m1", 10, 4, "float4_e2m1fn", 2, 0, 6),
        Format("e8m0", 11, 8, "float8_e8m0fnu", 1, -127, 2.0**127),
        Format("int8", 12, 8, "int8", 7, 0, 127),
        Format("int32", 13, 32, "int32", 31, 0, 2**31 - 1),
        Format("bit", 14, 1, "uint8", 1, 0, 1),
        Format("int4", 15, 4, "int4", 3, 0, 7),
        Format("uint4", 16, 4, "uint4", 4, 0, 15),
        Format("uint8", 17, 8, "uint8", 8, 0, 255),
    )
}
