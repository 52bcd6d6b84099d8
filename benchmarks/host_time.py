"""Microseconds that one call keeps the host busy, for ours and for torch's.

python -m benchmarks.host_time

On a CPU a call returns only with its result, so there the products are tiny.
"""

import random
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import pipeline
from pipeline.api.acceleration.turns import seconds

CALLS, TURNS = 100, 31  # few enough calls that the stream's queue never fills
NEW_ROW_COUNTS = 200
GPU_SHAPES = ((16, 4096, 4096), (1024, 1024, 1024), (1025, 1025, 1025))
CPU_SHAPES = ((1, 16, 16), (4, 32, 32))

Call = Callable[[], object]


def host_us(call: Call, count: int) -> float:
    seconds(lambda: None)  # which waits for the GPU
    start = time.perf_counter()
    for _ in range(count):
        call()
    return 1e6 * (time.perf_counter() - start) / count


def compare(name: str, ours: Call, theirs: Call) -> None:
    turns = [(host_us(ours, CALLS), host_us(theirs, CALLS)) for _ in range(TURNS)]
    ours_us, theirs_us = map(statistics.median, zip(*turns, strict=True))
    print(f"| {name} | {ours_us:.1f} | {theirs_us:.1f} |")


def compare_new_rows(x: torch.Tensor, weight: torch.Tensor) -> None:
    """What the first call with an M takes beyond the second. A few compile: see the mean."""
    turns = []
    for m in random.Random(0).sample(range(1, len(x)), NEW_ROW_COUNTS):
        calls = [partial(each, x[:m], weight) for each in (pipeline.linear, functional.linear)]
        turns.append([host_us(call, 1) - host_us(call, 1) for call in calls])
    for statistic in (statistics.median, statistics.mean):
        ours_us, theirs_us = map(statistic, zip(*turns, strict=True))
        print(f"| linear, a new M, {statistic.__name__} | {ours_us:.0f} | {theirs_us:.0f} |")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    normal = partial(torch.randn, device="cuda" if has_gpu else "cpu", dtype=torch.bfloat16)
    if not has_gpu:
        normal = partial(normal, dtype=torch.float32)
    print("| Call | Ours, µs | torch, µs |\n|---|---|---|")
    for m, n, k in GPU_SHAPES if has_gpu else CPU_SHAPES:
        x, w, bias = normal(1, m, k), normal(n, k), normal(n)
        for name, ours, theirs, arguments in (
            ("gemm", pipeline.gemm, torch.mm, (x[0], w.T)),
            ("linear", pipeline.linear, functional.linear, (x, w)),
            ("linear with a bias", pipeline.linear, functional.linear, (x, w, bias)),
            ("linear in training", pipeline.linear, functional.linear, (x, torch.nn.Parameter(w))),
        ):
            compare(f"{name}, {m}×{n}×{k}", partial(ours, *arguments), partial(theirs, *arguments))
    side = 4096 if has_gpu else 16
    compare_new_rows(normal(2048, side), normal(side, side))


if __name__ == "__main__":
    main()
