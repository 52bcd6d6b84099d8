"""gemm-pipeline dtype=bf16 kernel=examples/triton_gemm.py

bf16 or fp16 in any layout: the strides come with the tensors. The tuner picks among VARIANTS.
"""

import torch
import triton
import triton.language as tl

VARIANTS = ["128x256", "128x128", "64x64"]


@triton.jit
def kernel(
    a: tl.tensor,
    b: tl.tensor,
    d: tl.tensor,
    sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    d_strides: tl.tuple,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    m, n, k = sizes
    rows = (tl.program_id(0).to(tl.int64) * TILE_M + tl.arange(0, TILE_M))[:, None]
    cols = (tl.program_id(1).to(tl.int64) * TILE_N + tl.arange(0, TILE_N))[None, :]
    sums = tl.zeros((TILE_M, TILE_N), tl.float32)
    for front in range(0, k, 64):
        across, down = front + tl.arange(0, 64)[None, :], front + tl.arange(0, 64)[:, None]
        left = tl.load(
            a + rows * a_strides[0] + across * a_strides[1], (rows < m) & (across < k), 0
        )
        right = tl.load(b + down * b_strides[0] + cols * b_strides[1], (down < k) & (cols < n), 0)
        sums = tl.dot(left, right, sums)
    tl.store(d + rows * d_strides[0] + cols * d_strides[1], sums, (rows < m) & (cols < n))


def gemm(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor, variant: str) -> None:
    if d.ndim != 2:
        raise NotImplementedError("it takes no batch")
    (m, k), n = a.shape, b.shape[1]
    tile_m, tile_n = map(int, variant.split("x"))
    grid = (triton.cdiv(m, tile_m), triton.cdiv(n, tile_n))
    strides = a.stride(), b.stride(), d.stride()
    kernel[grid](a, b, d, (m, n, k), *strides, tile_m, tile_n, num_warps=8, num_stages=3)
