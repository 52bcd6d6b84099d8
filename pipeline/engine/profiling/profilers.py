"""`profile=`: one more launch under a vendor's profiler or sanitizer, or with phase markers."""

import csv
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from pipeline.compiler.hip import rocm_folder
from pipeline.compiler.toolchain import find_program
from pipeline.engine.process.supervisor import python_command
from pipeline.engine.profiling.launch import ProfiledLaunch
from pipeline.errors import Unsupported, UsageError
from pipeline.files import write_text
from pipeline.processes import output_within
from pipeline.records.device import DeviceInfo
from pipeline.settings import Profile

PROGRAMS = {"ncu": "ncu", "sanitizer": "compute-sanitizer"}
ROCPROF_OPTIONS = {
    "rocprof": ["--kernel-trace", "--marker-trace"],
    "thread_trace": ["--att", "--selected-regions"],
}
MARKER_FLAGS = {"timeline": "-DGEMM_TIMELINE", "thread_trace": "-DGEMM_THREAD_TRACE"}
SLOWDOWN = 5  # a profiler may take this many times timeout_s
SANITIZER_STATUS = 86

# Nsight Compute's metrics in base units, under our names.
NCU_COUNTERS = {
    "gpu__time_duration.sum": "duration_ns",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed": "compute_busy_percent",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed": "tensor_busy_percent",
    "dram__throughput.avg.pct_of_peak_sustained_elapsed": "dram_busy_percent",
    "dram__bytes_read.sum": "dram_read_bytes",
    "dram__bytes_write.sum": "dram_written_bytes",
    "lts__t_sector_hit_rate.pct": "l2_hit_percent",
    "sm__warps_active.avg.pct_of_peak_sustained_active": "occupancy_percent",
    "launch__registers_per_thread": "registers_per_thread",
}


@dataclass
class ProfileResult:
    counters: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, Path] = field(default_factory=dict)
    note: str | None = None  # why there is no profile
    fault: str | None = None  # what the sanitizer found


def require_profiler(profile: Profile, device: DeviceInfo) -> None:
    if profile == "timeline":
        return
    kind, vendor = ("cuda", "NVIDIA") if profile in PROGRAMS else ("hip", "AMD")
    if device.kind != kind:
        raise UsageError(
            f"profile={profile} needs an {vendor} GPU, and this job runs on {device.name}."
        )
    try:
        _program(profile)
    except Unsupported as error:
        raise UsageError(str(error)) from error


def _program(profile: Profile) -> str:
    if profile in ROCPROF_OPTIONS:
        missing = f"profile={profile} needs rocprofv3, from ROCm. Put it on PATH."
        return find_program(["rocprofv3", str(rocm_folder() / "bin/rocprofv3")], missing)
    name = PROGRAMS[profile]
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    missing = f"profile={profile} needs {name}, from the CUDA toolkit. Put it on PATH."
    return find_program([name, f"{toolkit}/bin/{name}"], missing)


def profile_launch(
    profile: Profile, launch: ProfiledLaunch, folder: Path, timeout_s: float
) -> ProfileResult:
    folder.mkdir(parents=True, exist_ok=True)
    collect = {"ncu": _ncu, "sanitizer": _sanitizer, "timeline": _timeline}
    return collect.get(profile, partial(_rocprof, profile))(launch, folder, SLOWDOWN * timeout_s)


def _watch(prefix: list[str], launch: ProfiledLaunch, limit_s: float) -> tuple[int, str]:
    with tempfile.NamedTemporaryFile(suffix=".pickle") as request:
        pickle.dump(launch, request)
        request.flush()
        process = subprocess.Popen(
            [*prefix, *python_command("pipeline.engine.profiling.launch"), request.name],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            process_group=0,
        )
        try:
            printed = output_within(process, limit_s)
        except subprocess.TimeoutExpired:
            return -signal.SIGKILL, f"no end after {limit_s:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return process.returncode, printed


def _failed(tool: str, printed: str, log: Path) -> ProfileResult:
    write_text(log, printed)
    lines = printed.strip().splitlines() or ["it printed nothing"]
    cause = next((line for line in lines if "==ERROR==" in line), lines[-1])
    return ProfileResult(artifacts={f"{tool}_log": log}, note=f"{tool} gave no profile: {cause}")


def _ncu(launch: ProfiledLaunch, folder: Path, limit_s: float) -> ProfileResult:
    program, report, log = _program("ncu"), folder / "profile.ncu-rep", folder / "ncu.txt"
    options = ["--clock-control", "none", "--profile-from-start", "off", "--nvtx", "--set", "full"]
    options += ["--metrics", ",".join(NCU_COUNTERS), "--force-overwrite", "--export", str(report)]
    status, printed = _watch([program, *options], launch, limit_s)
    if status or not report.exists():
        return _failed("ncu", printed, log)

    def page(*choice: str) -> str:
        command = [program, "--import", str(report), "--page", *choice]
        return subprocess.run(command, capture_output=True, errors="replace").stdout

    write_text(log, page("details"))
    raw = page("raw", "--csv", "--print-units", "base")
    return ProfileResult(ncu_counters(raw), {"ncu_report": report, "ncu_log": log})


def ncu_counters(raw_page: str) -> dict[str, float]:
    """Of the launch's longest kernel. The page has a line of names, one of units, one a kernel."""
    kernels = [
        {
            name: float(text)
            for metric, name in NCU_COUNTERS.items()
            if re.fullmatch(r"[\d.]+", text := (line.get(metric) or "").replace(",", ""))
        }
        for line in list(csv.DictReader(raw_page.splitlines()))[1:]
    ]
    longest = max(kernels, key=lambda each: each.get("duration_ns", 0), default={})
    return longest | {"kernels": len(kernels)}


def _sanitizer(launch: ProfiledLaunch, folder: Path, limit_s: float) -> ProfileResult:
    options = ["--tool", "memcheck", "--padding", "256", "--report-api-errors", "no"]
    options += ["--show-backtrace", "device", "--error-exitcode", str(SANITIZER_STATUS)]
    log = folder / "sanitizer.txt"
    status, printed = _watch([_program("sanitizer"), *options], replace(launch, warmup=0), limit_s)
    summary = re.search(r"ERROR SUMMARY: (\d+) error", printed)
    errors = int(summary[1]) if summary else 0
    if not summary or (status and not errors):
        return _failed("sanitizer", printed, log)
    write_text(log, printed)
    first = re.search(r"^=+ ((?:Invalid|Misaligned|Illegal|Out).*)", printed, re.MULTILINE)
    fault = f"compute-sanitizer found {errors} errors" + (f": {first[1]}" if first else "")
    counters: dict[str, float] = {"sanitizer_errors": errors}
    return ProfileResult(counters, {"sanitizer_log": log}, fault=fault if errors else None)


def _rocprof(
    profile: Profile, launch: ProfiledLaunch, folder: Path, limit_s: float
) -> ProfileResult:
    traces, log = folder / profile, folder / "rocprofv3.txt"
    options = [*ROCPROF_OPTIONS[profile], "--output-directory", str(traces), "--"]
    status, printed = _watch([_program(profile), *options], launch, limit_s)
    if status or not traces.is_dir():
        return _failed("rocprofv3", printed, log)
    write_text(log, printed)
    archive = Path(shutil.make_archive(str(traces), "zip", traces))
    shutil.rmtree(traces)
    return ProfileResult(artifacts={profile: archive, "rocprofv3_log": log})


def _timeline(launch: ProfiledLaunch, folder: Path, limit_s: float) -> ProfileResult:
    markers, trace = folder / "markers.csv", folder / "timeline.json"
    status, printed = _watch([], replace(launch, timeline=markers), limit_s)
    if status:
        return _failed("timeline", printed, folder / "timeline.txt")
    if not markers.exists():
        return ProfileResult()
    events, shares = chrome_trace(markers.read_text())
    markers.unlink()
    write_text(trace, json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))
    return ProfileResult(shares, {"timeline": trace})


def chrome_trace(markers: str) -> tuple[list[dict[str, object]], dict[str, float]]:
    """A process for each block and a track for each warp role; and each phase's share of a role."""
    phases = [
        (int(block), role, phase, int(start), int(end))
        for block, role, phase, start, end in csv.reader(markers.splitlines())
    ]
    origin_ns = min(each[3] for each in phases)
    tracks = {role: index for index, role in enumerate(sorted({each[1] for each in phases}))}
    events: list[dict[str, object]] = []
    for block, role in sorted({each[:2] for each in phases}):
        label = {"ph": "M", "pid": block, "tid": tracks[role]}
        events.append({**label, "name": "process_name", "args": {"name": f"block {block}"}})
        events.append({**label, "name": "thread_name", "args": {"name": role}})
    spent_ns: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for block, role, phase, start, end in phases:
        span = {"ts": (start - origin_ns) / 1000, "dur": (end - start) / 1000}
        events.append(
            {"ph": "X", "name": phase, "cat": role, "pid": block, "tid": tracks[role]} | span
        )
        spent_ns[role][phase] += end - start
    return events, {
        f"{role}_{phase}_percent": 100 * each / max(1, sum(by_phase.values()))
        for role, by_phase in spent_ns.items()
        for phase, each in by_phase.items()
    }
