"""aiter keeps one table for each family of kernels, and says the formats in their names."""

import re

from pipeline.workloads.gemm import Matrix
from pipeline.workloads.presets import find_format

# The most specific comes first: the words of a name, the format, and the scales of A and B.
_FAMILIES = {
    "a4w4": (r"a4w4|f4gemm", "e2m1", "mx", "mx"),
    "a8w8_blockscale": (r"(a8w8|fp8gemm)\w*_(blockscale|bs_)", "e4m3", "1x128", "128x128"),
    "i8gemm": (r"i8gemm", "int8", "row", "row"),
    "a8w8_bpreshuffle": (r"a8w8_bpreshuffle", "e4m3", "row", "row"),
    "a8w8": (r"a8w8", "int8", "row", "row"),
    "bf16": (r"^bf16_|_bf16_(un)?tuned|bf16gemm|tuned_gemm_bf16", "bf16", "none", "none"),
}


def family(kernel_name: str, file_name: str) -> str | None:
    """A kernel that names its scales or format outranks the file, which may be a merged one."""
    by_kernel, by_file = (
        next((key for key, (words, *_) in _FAMILIES.items() if re.search(words, name)), None)
        for name in (kernel_name, file_name)
    )
    is_vague = by_kernel == "a8w8" and "rowwise" not in kernel_name
    if is_vague and by_file and by_file.startswith("a8w8"):
        return by_file
    return by_kernel or by_file


def operands(name: str, weights: str | None) -> tuple[Matrix, Matrix, list[str]]:
    """A, B and what was assumed. `weights` is the q_dtype_w column."""
    _, format, scale_a, scale_b = _FAMILIES[name]
    assumptions = []
    if weights and name != "a4w4":
        format = weights
    elif name != "bf16":
        assumptions.append(f"{name} in the kernel's or the file's name means {format} operands")
    if find_format(format) == "int8":
        scale_a = scale_b = "row"
    return Matrix(format, scaling=scale_a), Matrix(format, scaling=scale_b), assumptions
