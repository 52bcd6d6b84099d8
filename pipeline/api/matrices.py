"""An array as it lies in memory, counted in elements. Raises ValueError."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.api.frameworks import Framework
from pipeline.formats import FORMATS
from pipeline.problem import Tensor
from pipeline.problem.tensors import ceil_div

PACKED_E2M1 = "float4_e2m1fn_x2"  # torch's name for a byte of two
UNPACKED = ("float4_e2m1fn", "int4", "uint4")  # ml_dtypes spends a byte on each
FORMAT_NAMED = {
    each.numpy_name: each.name
    for each in FORMATS.values()
    if each.bits >= 8 and each.name != "tf32"
}


@dataclass(frozen=True)
class Matrix:
    format: str
    shape: tuple[int, ...]
    strides: tuple[float, ...]

    @classmethod
    def of(cls, framework: Framework, array: Any) -> "Matrix":
        name = str(array.dtype).removeprefix("torch.")
        if not (format := "uint8" if name == PACKED_E2M1 else FORMAT_NAMED.get(name)):
            raise ValueError(f"gemm takes {', '.join(FORMAT_NAMED)} and 4-bit codes, not {name}")
        unit = FORMATS[format].bits // 8 if framework.strides_count_bytes else 1
        strides = tuple(step / unit for step in framework.signature(array)[1])
        return cls(format, tuple(array.shape), strides)

    @classmethod
    def like(cls, tensor: Tensor) -> "Matrix":
        return cls(tensor.format, tensor.shape[1:], tensor.strides[1:])

    def storage(self, name: str) -> tuple[str, int | None, int | None]:
        """The order, the leading dimension and the batch stride. One line's stride is no matter."""
        *batch, rows, cols = self.shape
        *between, down, across = self.strides
        stride = int(between[0]) if batch and batch[0] > 1 else None
        is_whole = not any(each % 1 for each in self.strides)
        orders = [("n", rows, cols, down, across), ("t", cols, rows, across, down)]
        if FORMATS[self.format].bits == 4:
            orders = orders[:1] if name == "a" else orders[1:]
        for order, lines, length, ld, step in orders:
            if is_whole and (length == 1 or step == 1) and (lines == 1 or ld >= length):
                if stride is not None and stride < lines * (ld if lines > 1 else length):
                    raise ValueError(
                        f"{name}'s matrices are broadcast, interleaved or in reverse order, and "
                        "gemm copies nothing. Make it contiguous first."
                    )
                return order, int(ld) if lines > 1 else None, stride
        raise ValueError(
            f"{name} is neither row-major nor column-major, and gemm copies nothing. "
            "Make it contiguous first."
        )

    def require_stored_as(self, name: str, tensor: Tensor) -> None:
        wanted = [pair for pair in zip(tensor.shape, tensor.strides, strict=True) if pair[0] > 1]
        given = [pair for pair in zip(self.shape, self.strides, strict=True) if pair[0] > 1]
        if given != wanted or self.format != tensor.format:
            first = 0 if tensor.batch > 1 else 1
            raise ValueError(
                f"{name} must be {FORMATS[tensor.format].numpy_name} of shape "
                f"{tensor.shape[first:]} with strides {tensor.strides[first:]}, counted in elements"
            )


def matrices_of(framework: Framework, arrays: dict[str, Any]) -> dict[str, Matrix]:
    """An operand of unsigned bytes holds two codes in each, unless it is as long as the other."""
    found = {name: Matrix.of(framework, array) for name, array in arrays.items()}
    if min(len(found[name].shape) for name in "ab") < 2:
        return found
    if found["a"].format == "uint8" and "scale_a" in found:
        found["a"] = _halves("a", found["a"], "e2m1", 2 * found["a"].shape[-1])
    b, k = found["b"], found["a"].shape[-1]
    if b.format == "uint8" and "scale_b" in found and b.shape[-2] == ceil_div(k, 2):
        integers = "uint4" if "zero_b" in found else "int4"
        is_float = FORMATS[found["scale_b"].format].bits != 16 or PACKED_E2M1 in str(
            arrays["b"].dtype
        )
        found["b"] = _halves("b", b, "e2m1" if is_float else integers, k)
    return found


def packed_along(axis: int, array: Any) -> Any:
    """Itself, unless it holds 4-bit codes one to a byte. Then a copy, with two to a byte."""
    if not isinstance(array, np.ndarray) or array.dtype.name not in UNPACKED or array.ndim < 2:
        return array
    codes = array.view(np.uint8).swapaxes(axis, -1) & 15
    packed = np.ascontiguousarray(codes[..., 0::2])
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed.swapaxes(axis, -1)


def _halves(name: str, packed: Matrix, format: str, k: int) -> Matrix:
    axis = len(packed.shape) - (1 if name == "a" else 2)
    if packed.strides[axis] != 1 and packed.shape[axis] > 1:
        raise ValueError(f"{name} holds two codes a byte, so K must be its contiguous axis")
    shape = tuple(k if each == axis else size for each, size in enumerate(packed.shape))
    strides = tuple(1 if each == axis else 2 * step for each, step in enumerate(packed.strides))
    return replace(packed, format=format, shape=shape, strides=strides)
