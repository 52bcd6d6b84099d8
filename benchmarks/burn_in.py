"""Whether a burn-in is clean, and how much of `timing=sustained`'s throughput it keeps.

python -m benchmarks.burn_in [BACKEND [SHAPE [LENGTH]]]      with the GPU to itself
"""

import sys
from typing import Any

import pipeline

LEAST_SHARE = 0.95
SUSTAINED_TURNS = 20  # the speed swings by more than the share that is measured


def main(backend: str = "cublaslt", shape: str = "4096x4096x4096", length: str = "3m") -> int:
    """The sustained turns come just before the burn-in, on the same device and variant."""
    timing: dict[str, Any] = {"timing": "sustained", "timing.turns": SUSTAINED_TURNS}
    results = pipeline.bench(backend, baseline=backend, shape=shape, soak=length, **timing)
    print(results)
    (row,) = results.rows
    if row["status"] != "ok":
        return 1
    soak = row["soak"]
    share = soak["tflops"] / row["tflops"]
    print(
        f"sustained {row['tflops']:.4g} TFLOP/s; burn-in {soak['tflops']:.4g}, comparisons "
        f"included: {share:.1%}, where {LEAST_SHARE:.0%} is wanted"
    )
    return int(share < LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
