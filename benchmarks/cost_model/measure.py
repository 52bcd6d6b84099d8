"""Time variants of `hopper` on drawn shapes, beside cuBLASLt. It needs an H100 and torch.

python -m benchmarks.cost_model.measure OUT.jsonl --draws 101 102 [--dtypes bf16 w4a16]

Each case gets the variants that the model likes best, and a sample of the others. A kernel that
hangs or faults is reported, and the run goes on with the next case.
"""

import argparse
import json
import os
import random
import sys
import time
from collections.abc import Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.cost_model.kernels import VENDOR, cublaslt, hopper, problem_of
from pipeline.backends.on_demand import OnDemandBackend
from pipeline.compiler.cache import Built
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.errors import Unsupported
from pipeline.workloads.drawn import CLASSES, STACKED_CLASSES, draw_class

MOST_FAULTS = 5
BEST, SAMPLED, SAMPLED_FROM = 8, 12, 120
VENDOR_CANDIDATES = 4


@dataclass(frozen=True)
class Job:
    case: dict[str, Any]
    draw: int | None = None


def drawn_jobs(draw: int, dtype: str, classes: Sequence[str]) -> list[Job]:
    return [
        Job({key: value for key, value in vars(request).items() if value} | {"dtype": dtype}, draw)
        for name in classes
        for request, _ in draw_class(name, draw)
    ]


def chosen_variants(job: Job, backend: OnDemandBackend, compiled: Container[str]) -> list[str]:
    """Compiling takes far longer than timing, so the sample favours kernels that exist."""
    problem = problem_of(job.case)
    ranked = backend.variants(problem)
    others = ranked[BEST:]
    sample = random.Random(str(job)).sample(others, min(3 * SAMPLED, len(others)))

    def new_kernels(name: str) -> int:
        return sum(each not in compiled for each in backend.missing_sources(problem, name))

    sample.sort(key=new_kernels)
    return [*ranked[:BEST], *sample[:SAMPLED]]


def _work(jobs: list[Job], out: Path, progress: Any, deadline: float) -> None:
    device = open_device(DeviceRequest("cuda", 0))
    ours, vendor = hopper(listed=SAMPLED_FROM), cublaslt()
    compilers = ThreadPoolExecutor(os.cpu_count(), initializer=os.nice, initargs=(10,))
    todo = []
    compiled: dict[str, Future[Built]] = {}
    for job in jobs[progress.value :]:
        problem, variants = problem_of(job.case), chosen_variants(job, ours, compiled)
        sources = [each for name in variants for each in ours.missing_sources(problem, name)]
        for source in sources:
            if source not in compiled:
                compiled[source] = compilers.submit(ours.compile_source, source)
        todo.append((job, problem, variants, [compiled[source] for source in sources]))

    from benchmarks.cost_model.stopwatch import Stopwatch

    stopwatch = Stopwatch(device, out.with_suffix(".last"))
    while todo and time.time() < deadline:
        job, problem, variants, builds = todo.pop(0)
        progress.value += 1
        for build in builds:
            build.result()
        plans = {name: ours.plan(problem, name) for name in variants}
        with suppress(Unsupported):
            for index, name in enumerate(vendor.variants(problem)[:VENDOR_CANDIDATES]):
                plans[f"{VENDOR} {index}"] = vendor.plan(problem, name)
        row = {"case": job.case, "draw": job.draw, "times_us": stopwatch.race(problem, plans)}
        with out.open("a") as file:
            print(json.dumps(row), file=file)
    progress.value = len(jobs)
    compilers.shutdown(cancel_futures=True)


def measure(jobs: list[Job], out: Path, seconds: float) -> None:
    """Appends a line to `out` for each job, in a worker that is replaced if it dies."""
    context = get_context("spawn")
    progress, deadline = context.Value("i", 0), time.time() + seconds
    for _ in range(MOST_FAULTS):
        done = progress.value
        worker = context.Process(target=_work, args=(jobs, out, progress, deadline))
        worker.start()
        worker.join()
        if worker.exitcode == 0:
            return
        if progress.value == done:
            sys.exit("The worker failed before it ran a kernel.")
        print(f"failed: {out.with_suffix('.last').read_text()}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--draws", type=int, nargs="+", required=True)
    parser.add_argument("--dtypes", nargs="+", default=["bf16"])
    classes = [*CLASSES, *STACKED_CLASSES]
    parser.add_argument("--classes", nargs="+", default=classes, choices=classes)
    parser.add_argument("--seconds", type=float, default=600, help="after which no case starts")
    given = parser.parse_args()
    jobs = [
        job
        for draw in given.draws
        for dtype in given.dtypes
        for job in drawn_jobs(draw, dtype, given.classes)
    ]
    measure(jobs, given.out, given.seconds)


if __name__ == "__main__":
    main()
