"""`pipeline.check` and `pipeline.bench`: the engine, without run folders."""

import uuid
import warnings
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.api.kernels import Kernels, named_kernels
from pipeline.api.keywords import flattened, sweep
from pipeline.api.results import Results, require_room_to_save
from pipeline.backends.user_code.in_memory import Function
from pipeline.engine.lineup import build_lineup
from pipeline.engine.preflight import check_device, device_request
from pipeline.engine.process.caller import CallerProcesses
from pipeline.engine.process.gpu_lock import taking_turns
from pipeline.engine.process.runner import Runner
from pipeline.engine.process.supervisor import Workers
from pipeline.engine.running import run_task
from pipeline.engine.soak.burning import burn_in
from pipeline.engine.task import CaseTask
from pipeline.errors import UsageError
from pipeline.planning.cases import CasePlanner
from pipeline.planning.jobs import is_stated_by_case, jobs_for
from pipeline.planning.lineup import NamedKernels
from pipeline.presets import BuiltInPresets
from pipeline.records.results import Result
from pipeline.records.runs import Verdicts, now
from pipeline.records.sweep import Sweep
from pipeline.reporting.model.strictness import asked_for, objections
from pipeline.reporting.reproduce import reproduce_call
from pipeline.reporting.rows import Reproduce, case_rows
from pipeline.settings import Job

SHAPE_KEYS = ("shape.sizes", "workload", "inputs", "model")
SOAK_FOLDER = Path("soak")  # of the burn-ins' logs, the only files that the engine writes for us


def check(
    kernel: Kernels, *, isolate: bool = False, prepare: Function | None = None, **keys: Any
) -> Results:
    """Raise an AssertionError that explains the fault, unless the kernel is right.

    A kernel is a function, a file or a backend's name. `keys` are the command line's, such as
    shape="17x33x65" and dtype="fp16"; the shapes are the `quick` suite unless given. Nothing is
    timed. `isolate=True` runs the kernel in a worker, where it may crash or hang.
    """
    __tracebackhide__ = True
    passed, flat = named_kernels(kernel, prepare), flattened(keys)
    names = [*passed.own, *passed.aliases]
    if not names or not flat.get("validate", True):
        raise UsageError("check needs a kernel, and cannot go with validate=False.")
    if not flat.keys() & SHAPE_KEYS:
        flat["shape.sizes"] = "quick"
    results = _measure("check", passed, flat | {"baseline": names[0]}, isolate)
    if not results.ok:
        raise AssertionError(results.explain())
    for name in names:
        own = [row for row in results.records if row.backend == name]
        if refusals := objections((row for row in own if row.status == "unsupported"), {name}):
            if len(refusals) == len(own):
                raise AssertionError(f"Nothing was checked: {refusals[0]}")
            warnings.warn(f"{len(refusals)} of {len(own)} not checked: {refusals[0]}", stacklevel=2)
    return results


def bench(
    kernels: Kernels | None = None,
    *,
    isolate: bool = False,
    prepare: Function | None = None,
    **keys: Any,
) -> Results:
    """Check and time kernels side by side with the hardware's baseline.

    `kernels` is one kernel, a list, or a dict that names them; None runs the hardware's backends.
    A kernel that fails raises nothing: see `Results.ok`. The rest is as for `check`.
    """
    return _measure("bench", named_kernels(kernels, prepare), flattened(keys), isolate)


def _measure(function: str, passed: NamedKernels, keys: dict[str, Any], isolate: bool) -> Results:
    out, started = keys.pop("out", None), now()
    if out:  # now, and not once the results would be lost
        require_room_to_save(Path(out).expanduser())
    repeated = {k: v for k, v in keys.items() if not is_stated_by_case(k)}
    reproduce = partial(reproduce_call, repeated)
    planner = CasePlanner(BuiltInPresets())
    rows: list[Result] = []
    with closing(Workers() if isolate else CallerProcesses()) as runners:
        points = list(sweep(keys))
        planner.expect((point, set(keys)) for point in points)
        jobs = [job for p in points for job in jobs_for(planner, p, set(keys), runners, passed)]
        for job in jobs:
            check_device(job, runners.get(device_request(job.settings)))
        for job in jobs:
            runner = runners.get(device_request(job.settings))
            rows += _rows(job, runner, function == "bench", reproduce, out)
    names = [*passed.own, *passed.aliases]
    call = ", ".join([*names, *(f"{k}={v!r}" for k, v in keys.items() if k != "baseline")])
    about = Sweep(uuid.uuid4().hex, started, f"pipeline.{function}({call})", list(planner.notes))
    objected = objections(rows, asked_for(jobs)) if points[0].strict else []
    results = Results(rows, about, objected)
    if out:
        results.save(out)
    return results


def _rows(
    job: Job, runner: Runner, is_timed: bool, reproduce: Reproduce, out: str | None
) -> Iterator[Result]:
    device = runner.info
    lineup = build_lineup(job.settings, device)
    for planned in job.cases:
        task = CaseTask(job.settings, planned.case, lineup.ready, lineup.stopped, is_timed=is_timed)
        with taking_turns(device, lambda: False) if is_timed else nullcontext():
            run = run_task(task, runner)
            log = Path(out).expanduser() / SOAK_FOLDER / f"{run.id}.jsonl" if out else None
            run = burn_in(task, run, runner, log)
        print(runner.take_output(), end="")
        verdicts = Verdicts(run=run.id, findings=[each.finding for each in run.measurements])
        yield from case_rows(job, planned, run, verdicts, SOAK_FOLDER, reproduce)
