"""What the MLflow runs of a sweep hold. docs/reference/reports.md lists the names."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from pathlib import Path
from statistics import fmean, geometric_mean

from pipeline import __version__
from pipeline.records.cases import case_fields
from pipeline.records.folder import read_manifest
from pipeline.records.results import FAILED, RESULTS_FILE, Candidate, CaseRow, Result, Row
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.compare.report import FILES as COMPARISON_FILES
from pipeline.reporting.export import REPORT_FILES
from pipeline.reporting.model.artifacts import artifacts_of
from pipeline.reporting.model.labels import grouped, name_probes, name_results, shape
from pipeline.reporting.model.notes import FailureNote
from pipeline.reporting.model.ranking import rankings
from pipeline.reporting.model.settings import settings_of
from pipeline.reporting.render.spreadsheet import flatten, to_csv

SWEEP_TAG = "gemm.sweep_id"
ROW_TAG = "gemm.row_id"
ATTACHED = (RESULTS_FILE, *REPORT_FILES, *COMPARISON_FILES)
LONGEST_VALUE = 5000  # MLflow refuses longer params and tags
# The compare view starts by plotting the first metric that was logged.
METRICS = (
    *("tflops", "time_us", "gbps", "roofline_share", "spread", "speedup", "speedup_low"),
    *("speedup_high", "baseline_time_us", "tflop_per_joule", "workspace_bytes", "max_error"),
    *("relative_error", "bound_used", "quantization_error", "elements", "differing"),
    *("cpu_wait", "mismatches"),
)
TAGS = (
    # A later validation may change these, and params cannot change.
    *("status", "reason", "reproduce", "deterministic", "launches_checked", "model"),
    "kept_tensors",
    # As params these would crowd out the compare view's first axes.
    *("case", "flops", "bytes", "peak_tflops", "peak_gbps", "build", "rotation_bytes"),
)
CASE_PARAMS = ("shape", "dtype", "layout", "epilogue", "init")
NOT_LOGGED = ("id", "schema", "measured_at")


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    status: str  # MLflow's
    started_ms: int | None
    params: dict[str, str]
    metrics: dict[str, float]
    tags: dict[str, str]
    files: list[Path]
    texts: dict[str, str] = field(default_factory=dict)  # further artifacts, by file name


def parent_run(folder: Path, rows: list[Row], sweep: Sweep) -> Run:
    results = [row for row in rows if isinstance(row, Result)]
    statuses = Counter(row.status for row in rows)
    failed = sum(statuses[status] for status in FAILED)
    metrics: dict[str, float] = {"results": len(rows), "results_ok": statuses["ok"]}
    metrics |= {"results_failed": failed, "cases_unfinished": sweep.unfinished}
    for backend, own in grouped(results, lambda row: row.backend).items():
        if ratios := [row.speedup for row in own if row.speedup]:
            metrics[_key(f"geomean_speedup.{backend}")] = geometric_mean(ratios)
    metrics |= _total_times(results)
    shapes = list(dict.fromkeys(map(shape, results)))
    subject = [
        _few([row.hw for row in rows], "device"),
        _few([row.dtype if isinstance(row, Result) else row.probe for row in rows], "dtype"),
        shapes[0] if len(shapes) == 1 else f"{len(shapes)} shapes" if shapes else "",
    ]
    tags = {
        SWEEP_TAG: sweep.id,
        "gemm.version": __version__,
        "command": sweep.command,
        "folder": folder.absolute(),
        "notes": "\n".join(sweep.notes),
    }
    return Run(
        name=wording.one_line(" ".join([f"{_folder_name(folder)}: sweep", *subject]))[:250],
        status="KILLED" if sweep.unfinished else "FAILED" if failed else "FINISHED",
        started_ms=_milliseconds(sweep.created),
        params=_texts(_sweep_params(folder, results)),
        metrics=metrics,
        tags=_texts(tags),
        files=[folder / name for name in ATTACHED if (folder / name).exists()],
    )


def _folder_name(folder: Path) -> str:
    """With its parent, since many folders are called 09-30-00 or latest."""
    folder = folder.absolute()
    is_telling = folder.parent.name != "outputs" and folder.parent != Path.cwd()
    return f"{folder.parent.name}/{folder.name}" if is_telling else folder.name


def _total_times(results: list[Result]) -> dict[str, float]:
    """A backend has a total only if it timed every case that any backend did."""
    ranked = rankings(name_results(results)[0])
    times = {"total_time_us": sum(each.best_of_each.cost_us for each in ranked)} if ranked else {}
    whole = (total for each in ranked for total in each.totals if total.cases == len(each.choices))
    for backend, own in grouped(whole, lambda total: total.backend).items():
        if len(own) == len(ranked):
            times[_key(f"total_time_us.{backend}")] = sum(total.cost_us for total in own)
    return times


def _sweep_params(folder: Path, results: list[Result]) -> dict[str, str]:
    """From the plan where there is one, so that they stay the same as more results come in."""
    manifest = read_manifest(folder)
    planned = [each for job in manifest.jobs for each in job.cases] if manifest else []
    cases = [CaseRow(**case_fields(each)) for each in planned] or results
    values = {
        key: [shape(c) if key == "shape" else getattr(c, key) for c in cases] for key in CASE_PARAMS
    }
    params = {key: ",".join(dict.fromkeys(found)) for key, found in values.items()}
    return params | (settings_of(manifest) if manifest else {})


def child_runs(folder: Path, rows: list[Row], sweep: Sweep) -> dict[str, Run]:
    """By the id of their rows."""
    entries, _ = name_results([row for row in rows if isinstance(row, Result)])
    probes = name_probes([row for row in rows if not isinstance(row, Result)])
    names = {entry.row.id: f"{entry.backend} {entry.full_case}" for entry in entries}
    names |= {row.id: f"{row.probe} {name}" for name, row in probes}
    return {row.id: _child_run(folder, row, sweep, names[row.id]) for row in rows}


def _child_run(folder: Path, row: Row, sweep: Sweep, name: str) -> Run:
    values = {
        key: value
        for key, value in flatten(row).items()
        if key not in NOT_LOGGED and not key.startswith("artifacts.")
    }
    tags = _take(values, TAGS, "environment.") | {SWEEP_TAG: sweep.id, ROW_TAG: row.id}
    metrics = _take(values, METRICS, "counters.")
    texts = {}
    if (
        lines := ([row.reason or ""] if row.status in FAILED else [])
        + FailureNote(name, row).details
    ):
        texts["details.txt"] = wording.printable("\n".join(lines))
    if isinstance(row, Result):
        values["shape"] = shape(row)
        metrics |= {_key(each, keep="/"): row.tflops for each in row.metric_names}
        if row.telemetry:
            metrics["clock_mhz"] = fmean(reading.clock_mhz for reading in row.telemetry)
            metrics["power_w"] = fmean(reading.power_w for reading in row.telemetry)
        if row.candidates:
            columns = [each.name for each in fields(Candidate)]
            texts["candidates.csv"] = to_csv(columns, [asdict(each) for each in row.candidates])
    return Run(
        name=wording.one_line(name)[:250],
        status="FAILED" if row.status in FAILED else "FINISHED",
        started_ms=_milliseconds(row.measured_at),
        params=_texts(values),
        metrics={
            key: float(value)
            for key, value in metrics.items()
            if isinstance(value, int | float) and math.isfinite(value)
        },
        tags=_texts(tags),
        files=list(artifacts_of(row, folder).values()),
        texts=texts,
    )


def _take(values: dict[str, object], keys: tuple[str, ...], prefix: str) -> dict[str, object]:
    chosen = [*keys, *(key for key in values if key.startswith(prefix))]
    return {_key(key): values.pop(key, None) for key in chosen}


def _few(names: list[str], noun: str) -> str:
    distinct = list(dict.fromkeys(names))
    return ",".join(distinct) if len(distinct) <= 3 else wording.counted(len(distinct), noun)


def _key(name: str, keep: str = "") -> str:
    """MLflow takes few characters in a key."""
    return re.sub(rf"[^\w.\- {keep}]", "_", name)[:250]


def _texts(values: Mapping[str, object]) -> dict[str, str]:
    return {
        _key(key): wording.printable(str(value))[:LONGEST_VALUE]
        for key, value in values.items()
        if value not in (None, "")
    }


def _milliseconds(moment: str) -> int | None:
    return round(datetime.fromisoformat(moment).timestamp() * 1000) if moment else None
