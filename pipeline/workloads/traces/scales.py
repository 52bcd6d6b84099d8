"""Which recipe the scales of a scaled product follow."""

from itertools import product

from pipeline.problem.tensors import ceil_div, round_up
from pipeline.workloads.gemm import Unusable

# Small sizes let one shape fit several recipes. The pairs that PyTorch runs then decide.
_USUAL_PAIRS = (
    ("tensor", "tensor"),
    ("row", "row"),
    ("1x128", "128x128"),
    ("1x128", "1x128"),
    ("128x128", "1x128"),
)


def fitting(type_name: str, shape: list[int], outer: int, k: int) -> list[str]:
    """`outer` is M for A and N for B, and `shape` is in the order [outer, K]."""
    if "e8m0" in type_name.lower():
        return ["mx"]
    if "e4m3" in type_name.lower():
        return ["nvfp4"]
    blocks, outer_blocks = ceil_div(k, 128), ceil_div(outer, 128)
    shapes = {
        "tensor": [[], [1], [1, 1]],
        "row": [[outer], [outer, 1]],
        "1x128": [[outer, blocks], [outer * blocks]],
        "128x128": [[outer_blocks, blocks], [outer_blocks, round_up(blocks, 4)]],
    }
    for each in (shape, shape[::-1]):  # releases differ in which way round they take blocks
        if recipes := [name for name, known in shapes.items() if each in known]:
            return recipes
    raise Unusable("the shape of a scale matches no known recipe")


def choose(for_a: list[str], for_b: list[str]) -> tuple[str, str]:
    pairs = list(product(for_a, for_b))
    return next((pair for pair in _USUAL_PAIRS if pair in pairs), pairs[0])
