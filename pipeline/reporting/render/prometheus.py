"""metrics.prom: a run in Prometheus's text format, for the node exporter or a push gateway."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import get_args

from pipeline.records.results import FAILED, Result, Status
from pipeline.reporting import wording
from pipeline.reporting.model.labels import describe, point_name, shape
from pipeline.reporting.model.summary import Summary

Labels = dict[str, str]
Sample = tuple[Labels, float | None]


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


FIGURES: dict[str, tuple[str, Callable[[Result], float | None]]] = {
    "ok": ("1 if the result was checked and is right.", lambda row: row.status == "ok"),
    "failed": (
        "1 if it is wrong, crashed, hung or did not build.",
        lambda row: row.status in FAILED,
    ),
    "time_seconds": ("The time of one launch.", lambda row: _scaled(row.time_us, 1e-6)),
    "tflops": ("Its speed in TFLOP/s.", lambda row: row.tflops),
    "bytes_per_second": ("Every tensor once, over that time.", lambda row: _scaled(row.gbps, 1e9)),
    "roofline_ratio": ("Its share of the device's peak.", lambda row: row.roofline_share),
    "speedup_ratio": ("The baseline's time over its own.", lambda row: row.speedup),
}


def prometheus_text(summary: Summary) -> str:
    """No sample carries a time stamp, because the node exporter refuses those."""
    results = list(_labelled([entry.row for entry in summary.entries]))
    families: dict[str, tuple[str, list[Sample]]] = {
        f"gemm_result_{name}": (meaning, [(labels, figure(row)) for labels, row in results])
        for name, (meaning, figure) in FIGURES.items()
    }
    statuses: list[Sample] = [({"status": s}, summary.statuses[s]) for s in get_args(Status)]
    families["gemm_results"] = "Results and probes by status.", statuses
    families["gemm_unfinished_cases"] = "Cases without a verdict.", [({}, summary.sweep.unfinished)]
    if latest := max((row.measured_at for row in summary.rows), default=""):
        seconds = datetime.fromisoformat(latest).timestamp()
        families["gemm_measured_timestamp_seconds"] = "When the run last measured.", [({}, seconds)]
    lines = []
    for name, (meaning, samples) in families.items():
        known = [(labels, v) for labels, v in samples if v is not None and math.isfinite(v)]
        if known:
            lines += [f"# HELP {name} {meaning}", f"# TYPE {name} gauge"]
            lines += [f"{name}{_braced(labels)} {value:.12g}" for labels, value in known]
    return "\n".join(lines) + "\n"


def _labelled(rows: list[Result]) -> Iterator[tuple[Labels, Result]]:
    """Labels stay the same from night to night, and a file with two equal sets is refused."""
    seen: Counter[str] = Counter()
    for row in rows:
        labels = {
            "backend": point_name(row),
            "shape": shape(row),
            "dtype": row.dtype,
            "problem": describe(row),
            "case": row.case,
            "timing": row.timing,
            "options": ",".join(f"{key}={value}" for key, value in row.options.items()),
            "repeat": str(row.repeat or ""),
            "host": row.host,
            "device": row.device or row.hw,
            "device_id": row.device_id,
        }
        seen[text := _braced(labels)] += 1
        yield labels | {"copy": str(seen[text]) if seen[text] > 1 else ""}, row


def _braced(labels: Labels) -> str:
    pairs = ",".join(f'{key}="{_escaped(text)}"' for key, text in labels.items() if text.strip())
    return f"{{{pairs}}}" if pairs else ""


def _escaped(text: str) -> str:
    return wording.one_line(text).replace("\\", "\\\\").replace('"', '\\"')
