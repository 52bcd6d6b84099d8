"""`make bench`: run the sweeps of goals.py, and print the figures of docs/reference/performance.md.

python -m benchmarks.figures [--out FOLDER] [--print-only] [SWEEP or PART ...]
"""

import argparse
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from benchmarks.goals import CPU_SWEEPS, GOALS, GPU_SWEEPS, PARTS, Goal
from pipeline.records.results import RESULTS_FILE, Result, read_results

# Scripts that need torch, by the sweep that they follow.
SCRIPTS = {
    "timer": ["-m", "benchmarks.torch_mm", "4096", "8192"],
    "classic": ["-m", "benchmarks.host_time"],
}


def run_sweeps(names: list[str], out: Path) -> None:
    for name in names:
        started = time.monotonic()
        overrides = [*(GPU_SWEEPS | CPU_SWEEPS)[name], "tune.cache=false", "tracking=off"]
        command = [sys.executable, "-m", "pipeline", *overrides, f"out={out / name}"]
        if (status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode) > 1:
            sys.exit(status)
        print(f"{name}: exit status {status}, {time.monotonic() - started:.0f} s", file=sys.stderr)
        if name in SCRIPTS:
            with (out / name / "script.txt").open("w") as printed:
                subprocess.run([sys.executable, *SCRIPTS[name]], stdout=printed)


def rows_of(folder: Path) -> list[Result]:
    rows = read_results(folder) if (folder / RESULTS_FILE).exists() else []
    return [row for row in rows if isinstance(row, Result)]


def over(goal: Goal, row: Result, theirs_us: float) -> Result:
    if goal.or_baseline and row.baseline_time_us:
        theirs_us = min(theirs_us, row.baseline_time_us)
    ratio = theirs_us / row.time_us if row.time_us else None
    return replace(row, baseline_time_us=theirs_us, speedup=ratio)


def compared_rows(goal: Goal, backend: str, out: Path) -> list[Result]:
    """Without the shapes for which the baseline has no kernel, unless it has none for any."""
    covered = list(filter(goal.covers, rows_of(out / goal.sweep)))
    rows = [row for row in covered if row.backend == backend]
    if goal.over:
        rivals = {row.case: row.time_us for row in covered if row.backend == goal.over}
        return [over(goal, row, time_us) for row in rows if (time_us := rivals.get(row.case))]
    lacking = [
        row for row in rows if row.status == "ok" and (row.baseline_dtype or not row.speedup)
    ]
    return [row for row in rows if row not in lacking] or rows


def speedup(goal: Goal, rows: list[Result]) -> float | None:
    """None unless every case is validated and timed beside the baseline."""
    if not rows or any(row.status != "ok" or not row.speedup for row in rows):
        return None
    if goal.calls:
        theirs_us = sum((row.baseline_time_us or 0) * goal.calls(row) for row in rows)
        return theirs_us / sum((row.time_us or 0) * goal.calls(row) for row in rows)
    return statistics.geometric_mean(row.speedup or 0 for row in rows)


def figure_line(goal: Goal, out: Path) -> str | None:
    if not (rows := compared_rows(goal, goal.backend, out)):
        return None
    reached = speedup(goal, rows)
    serial = speedup(goal, compared_rows(goal, "serial", out)) if goal.backend == "hopper" else None
    if reached is None:
        return f"| {goal.label} | not all validated | | | | |"
    ratios = sorted(row.speedup or 0 for row in rows)
    detail = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    if len(rows) == 1:
        share = rows[0].roofline_share
        detail = f"{rows[0].time_us:,.1f} µs, {rows[0].tflops:.4g} TFLOP/s"
        detail += f", {share:.0%} of the roofline" if share else ""
    cells = [
        goal.label,
        f"{reached:.3f}×",
        f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}",
        detail,
        f"{serial:.3f}×" if serial else "",
        f"{goal.target}×, {'met' if reached >= goal.target else 'missed'}" if goal.target else "",
    ]
    return f"| {' | '.join(cells)} |"


def loss_lines(sweep: str, out: Path) -> list[str]:
    return [
        f"  {sweep}: {row.dtype} {row.m}x{row.n}x{row.k} {row.layout}, {row.speedup:.3f}×"
        for row in rows_of(out / sweep)
        if row.backend == "hopper" and row.speedup and row.speedup < 1 and not row.baseline_dtype
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"default: all for an H100; parts: {[*PARTS]}")
    parser.add_argument("--print-only", action="store_true", help="of the sweeps already in --out")
    parser.add_argument("--out", type=Path, default=f"outputs/bench/{datetime.now():%F-%H-%M-%S}")
    given = parser.parse_args()
    names = [name for each in given.sweeps for name in PARTS.get(each, [each])] or [*GPU_SWEEPS]
    if unknown := set(names) - {*GPU_SWEEPS, *CPU_SWEEPS}:
        parser.error(f"{min(unknown)} is none of {', '.join([*PARTS, *GPU_SWEEPS, *CPU_SWEEPS])}")
    if not given.print_only:
        run_sweeps(names, given.out)

    print(
        "| Case | Speed-up | Won | Range, or time | Without overlap | Target |",
        "|---" * 6 + "|",
        sep="\n",
    )
    print(*filter(None, (figure_line(goal, given.out) for goal in GOALS)), sep="\n")
    if losses := [line for name in names for line in loss_lines(name, given.out)]:
        print("\nslower than the baseline:", *losses, sep="\n")
    for name in (each for each in SCRIPTS if (given.out / each / "script.txt").exists()):
        print(f"\n{name}:")
        for row in rows_of(given.out / name):
            print(f"  {row.backend} {row.m}³: {row.time_us} µs, {row.tflops} TFLOP/s")
        print((given.out / name / "script.txt").read_text().strip() or "  (its script needs torch)")


if __name__ == "__main__":
    main()
