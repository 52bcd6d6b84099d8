"""Timing torch and our kernels in turns, as the caller waits for them: host time included."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Two equal sides pass this by chance in under 2% of races.
TURNS, MOST_LOST_TURNS = 15, 3
LEAST_SPEED_UP = 1.01
WARM_UP_RUNS = 2

Run = Callable[[], object]
Turn = Callable[[], float]  # runs once, and gives its seconds


@dataclass(frozen=True)
class Timing:
    torch_us: float
    ours_us: float
    speed_up: float  # the median over the turns
    is_faster: bool


def in_turns(theirs: Turn, ours: Turn, calls: int = 1) -> Timing:
    """Stops as soon as ours has lost too many turns."""
    pairs: list[tuple[float, float]] = []
    lost = 0
    while len(pairs) < TURNS and lost <= MOST_LOST_TURNS:
        if len(pairs) % 2:
            ours_s, theirs_s = ours(), theirs()
        else:
            theirs_s, ours_s = theirs(), ours()
        pairs.append((theirs_s, ours_s))
        lost += ours_s >= theirs_s
    speed_up = statistics.median(theirs_s / ours_s for theirs_s, ours_s in pairs)
    torch_us, ours_us = (1e6 * statistics.median(side) / calls for side in zip(*pairs, strict=True))
    is_faster = lost <= MOST_LOST_TURNS and speed_up >= LEAST_SPEED_UP
    return Timing(torch_us, ours_us, speed_up, is_faster)


def seconds(run: Run) -> float:
    _wait_for_gpu()
    start = time.perf_counter()
    run()
    _wait_for_gpu()
    return time.perf_counter() - start


def captured(run: Run, warm_up: Run | None = None) -> Run:
    """Its replay as a CUDA graph. The caller keeps alive the tensors that `run` reads."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_RUNS):
            (warm_up or run)()
    torch.cuda.current_stream().wait_stream(stream)
    torch.clear_autocast_cache()  # or the graph would read casts that it does not own
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        run()
    torch.clear_autocast_cache()
    graph.replay()  # the first replay also uploads it
    return graph.replay


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
