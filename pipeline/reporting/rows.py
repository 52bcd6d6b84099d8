"""From a case's records to its lines of results.jsonl."""

import math
import shlex
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.engine.checking.limits import peak_tflops, with_own_peaks
from pipeline.engine.timing import samples
from pipeline.identity import short_hash
from pipeline.problem import Problem
from pipeline.records.cases import case_fields
from pipeline.records.results import FAILED, Result, Status
from pipeline.records.runs import Finding, Measurement, Run, Verdicts
from pipeline.reporting.model.labels import grouped
from pipeline.reporting.reproduce import reproduce_command
from pipeline.settings import BackendSpec, Job, PlannedCase, Scalar, Settings

Reproduce = Callable[[Job, PlannedCase, BackendSpec, str | None], str]

SUPERBENCH_TYPES = {"e4m3": "fp8e4m3", "e5m2": "fp8e5m2", "e2m1": "fp4e2m1"}


def where_measured(settings: Settings, run: Run) -> dict[str, Any]:
    fields = {
        "hw": settings.hw.name,
        "measured_at": run.measured_at,
        "environment": run.environment,
    }
    if not (device := run.device):
        return fields
    short_id = device.id.removeprefix("0000:")
    return fields | {"host": device.host, "device": device.name, "device_id": short_id}


def case_rows(
    job: Job,
    planned: PlannedCase,
    run: Run,
    verdicts: Verdicts,
    inside: Path,
    reproduce: Reproduce = reproduce_command,
) -> list[Result]:
    """`inside` is where the case's files lie within its run's folder."""
    settings = replace(job.settings, hw=with_own_peaks(job.settings.hw, run.device))
    problem = planned.case.problem
    judged = list(zip(run.measurements, verdicts.findings, strict=True))
    timed = [record for record, finding in judged if _has_speed(record, finding)]
    baseline = next((each for each in timed if each.backend == settings.baseline), None)
    specs = {spec.name: spec for spec in settings.backends}
    shared = case_fields(planned) | where_measured(settings, run)

    rows = []
    for record, finding in judged:
        if record.stand_in:
            continue
        spec, status = specs[record.backend], _status(record, finding)
        fields: dict[str, Any] = shared | {
            "id": short_hash([run.id, record.backend]),
            "backend": spec.kernel_name,
            "grid": spec.grid,
            "status": status,
            "reason": _reason(record, finding),
            "prepared": record.prepared,
            "simulated": record.simulated and status != "unsupported",
            "environment": run.environment | record.versions,
            "artifacts": {name: str(inside / path) for name, path in record.artifacts.items()},
            "options": _options(spec),
            "repeat": settings.repeat,
            "timing": settings.timing.mode,
            "statistic": settings.timing.statistic,
            "baseline": settings.baseline,
            "peak_tflops": peak_tflops(settings.hw, problem),
            "peak_gbps": settings.hw.peak_gbps,
            "quantization_error": run.quantization_error,
        }
        for name in ("variant", "route", "workspace_bytes", "build", "candidates", "counters"):
            fields[name] = getattr(record, name)
        fields |= {"soak_s": settings.soak, "soak": record.soak}
        if record.soak and (record.soak.compared or record.soak.mismatches):
            fields["mismatches"] = record.soak.mismatches
        if record.precision:
            fields["precision"] = record.precision.shortfall(problem.accumulator) or None
        if finding:
            fields |= {name: value for name, value in vars(finding).items() if name != "reason"}
        if status in FAILED:
            fields["candidates"] = [each for each in record.candidates if each.time_us is None]
            fields["kept_tensors"] = record.kept_tensors and str(inside / record.kept_tensors)
            fields["reproduce"] = reproduce(job, planned, spec, record.variant)
        if _has_speed(record, finding):
            fields |= _speed(settings, problem, record, baseline)
        rows.append(Result(**fields))
    return _ranked(rows)


def _options(spec: BackendSpec) -> dict[str, Scalar | None]:
    """For a user's kernel, whatever a sweep could vary without changing its name."""
    if not spec.is_users:
        return spec.options
    target = next(iter(spec.targets.values()))
    settings = {"compile.flags": shlex.join(target.flags), "precision": target.precision}
    settings["arrays"] = "" if target.arrays == "auto" else target.arrays
    return {key: text for key, text in settings.items() if text}


def _ranked(rows: list[Result]) -> list[Result]:
    """The points of each grid side by side, the fastest first."""
    ordered = []
    for points in grouped(rows, lambda row: row.backend).values():
        points.sort(key=lambda row: row.time_us or math.inf)
        ordered += [
            replace(row, rank=rank) if row.grid and row.time_us else row
            for rank, row in enumerate(points, 1)
        ]
    return ordered


def _status(record: Measurement, finding: Finding | None) -> Status:
    if record.stopped:
        return record.stopped
    return "unchecked" if finding is None else "wrong" if finding.reason else "ok"


def _reason(record: Measurement, finding: Finding | None) -> str | None:
    first = finding.reason if finding and finding.reason and not record.stopped else record.reason
    return "\n".join(filter(None, (first, *record.remarks))) or None


def _has_speed(record: Measurement, finding: Finding | None) -> bool:
    return _status(record, finding) in ("ok", "unchecked") and bool(record.samples_us)


def _speed(
    settings: Settings, problem: Problem, record: Measurement, baseline: Measurement | None
) -> dict[str, Any]:
    statistic, samples_us = settings.timing.statistic, record.samples_us
    time_us = samples.typical_us(samples_us, statistic)
    tflops, gbps = problem.flops / time_us / 1e6, problem.moved_bytes / time_us / 1e3
    fields: dict[str, Any] = {
        "time_us": time_us,
        "spread": samples.spread(samples_us),
        "samples_us": samples_us,
        "cpu_threads": record.cpu_threads,
        "samples_waited": record.samples_waited,
        "samples_pace_us": record.samples_pace_us,
        "unhindered": record.unhindered,
        "unhindered_pace_us": record.unhindered_pace_us,
        "tflops": tflops,
        "gbps": gbps,
    }
    for name in ("timing_method", "rotation_bytes", "cpu_wait", "telemetry", "deterministic"):
        fields[name] = getattr(record, name)
    fields |= {"launches_timed": record.launches_timed, "launches_checked": record.launches_checked}
    if peak := peak_tflops(settings.hw, problem):
        fields["roofline_share"] = max(tflops / peak, gbps / (settings.hw.peak_gbps or math.inf))
    powers_w = [reading.power_w for reading in record.telemetry if reading.power_w]
    if settings.timing.mode == "sustained" and powers_w:
        fields["tflop_per_joule"] = tflops / statistics.median(powers_w)
    if baseline:
        baseline_us = samples.typical_us(baseline.samples_us, statistic)
        low, high = samples.speedup_interval(baseline.samples_us, samples_us, statistic)
        fields |= {"baseline_time_us": baseline_us, "speedup": baseline_us / time_us}
        fields |= {"speedup_low": low, "speedup_high": high}
        fields["baseline_dtype"] = "bf16" if baseline.stand_in else None
    if settings.metric_names == "superbench" and record.backend == settings.baseline:
        fields["metric_names"] = [_superbench_name(problem)]
    return fields


def _superbench_name(problem: Problem) -> str:
    """BLAS is column-major, so its m is our N."""
    kind = SUPERBENCH_TYPES.get(problem.a.format, problem.a.format)
    batch = problem.batch if problem.batch > 1 else 0
    return f"cublaslt-gemm/{kind}_{batch}_{problem.n}_{problem.m}_{problem.k}_flops"
