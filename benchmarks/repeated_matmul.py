"""A threaded CPU kernel with a known slowdown, to see whether `stage=compare` finds it.

It multiplies twice, or as often as REPEATS says: 3 is 1.5 times the work.
"""

import os

import numpy as np

REPEATS = int(os.environ.get("REPEATS", "2"))


def gemm(a: np.ndarray, b: np.ndarray, d: np.ndarray) -> None:
    for _ in range(REPEATS):
        np.matmul(a, b, out=d)
