"""What a PyTorch user can do about odd sizes: pad to multiples of 64, multiply, and copy back."""

import torch
from torch.nn.functional import pad


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    rows, cols = (-size % 64 for size in matrix.shape)
    return pad(matrix, (0, cols, 0, rows)) if rows or cols else matrix


def gemm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor) -> None:
    """For the layout `nt`."""
    a, weights = _padded(a), _padded(b.T)
    if d.shape == (len(a), len(weights)):
        torch.mm(a, weights.T, out=d)
    else:
        d.copy_(torch.mm(a, weights.T)[: d.shape[0], : d.shape[1]])
