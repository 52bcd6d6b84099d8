"""`make bench`: run the sweeps of goals.py, and print the figures of docs/performance.md.

python -m benchmarks.figures [--out FOLDER] [SWEEP ... | cpu]
"""

import argparse
import statistics
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

from benchmarks.goals import CPU_SWEEPS, GOALS, GPU_SWEEPS, Goal
from pipeline.records.results import RESULTS_FILE, Result, read_results

# Scripts that need torch, by the sweep that they follow.
SCRIPTS = {
    "timer": ["-m", "benchmarks.torch_mm", "4096", "8192"],
    "classic": ["-m", "benchmarks.host_time"],
}


def run_sweeps(names: list[str], out: Path) -> None:
    for name in names:
        started = time.monotonic()
        overrides = [*(GPU_SWEEPS | CPU_SWEEPS)[name], f"out={out / name}", "tracking=off"]
        command = [sys.executable, "-m", "pipeline", *overrides]
        if (status := subprocess.run(command, stdout=subprocess.DEVNULL).returncode) > 1:
            sys.exit(status)
        print(f"{name}: exit status {status}, {time.monotonic() - started:.0f} s", file=sys.stderr)
        if name in SCRIPTS:
            with (out / name / "script.txt").open("w") as printed:
                subprocess.run([sys.executable, *SCRIPTS[name]], stdout=printed)


def rows_of(folder: Path) -> list[Result]:
    rows = read_results(folder) if (folder / RESULTS_FILE).exists() else []
    return [row for row in rows if isinstance(row, Result)]


def speedup(goal: Goal, rows: list[Result]) -> float | None:
    """None unless every case is validated and timed beside the baseline."""
    pairs = [(row.baseline_time_us or 0, row.time_us or 0, row.calls) for row in rows]
    if not rows or any(row.status != "ok" or not row.speedup for row in rows):
        return None
    if goal.by_total_time:
        return sum(base * n for base, _, n in pairs) / sum(ours * n for _, ours, n in pairs)
    return statistics.geometric_mean(base / ours for base, ours, _ in pairs)


def figure_line(goal: Goal, out: Path) -> str | None:
    burst, sustained = (
        [row for row in rows_of(out / name) if row.backend == goal.backend and goal.covers(row)]
        for name in (goal.sweep, f"{goal.sweep}_sustained")
    )
    if not burst:
        return None
    reached, held = speedup(goal, burst), speedup(goal, sustained)
    if reached is None:
        return f"| {goal.label} | not all validated | | | |"
    ratios = sorted(row.speedup or 0 for row in burst)
    detail = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    if len(burst) == 1:
        share = burst[0].roofline_share
        detail = f"{burst[0].time_us:,.1f} µs, {burst[0].tflops:.4g} TFLOP/s"
        detail += f", {share:.0%} of the roofline" if share else ""
    target = (
        f"{goal.target}×, {'met' if reached >= goal.target else 'missed'}" if goal.target else ""
    )
    sustained_cell = f"{held:.3f}×" if held else ""
    return f"| {goal.label} | {reached:.3f}× | {sustained_cell} | {target} | {detail} |"


def loss_lines(sweep: str, out: Path) -> list[str]:
    return [
        f"  {sweep}: {row.dtype} {row.m}x{row.n}x{row.k} {row.layout}, {row.speedup:.3f}×"
        for row in rows_of(out / sweep)
        if row.backend == "hopper" and row.speedup and row.speedup < 1 and not row.baseline_dtype
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help="default: all for an H100; cpu: those for a CPU")
    parser.add_argument("--out", type=Path, default=f"outputs/bench/{datetime.now():%F-%H-%M-%S}")
    given = parser.parse_args()
    names = [*CPU_SWEEPS] if given.sweeps == ["cpu"] else given.sweeps or [*GPU_SWEEPS]
    if unknown := set(names) - {*GPU_SWEEPS, *CPU_SWEEPS}:
        parser.error(f"{min(unknown)} is none of {', '.join(GPU_SWEEPS | CPU_SWEEPS)}")
    run_sweeps(names, given.out)

    print("| Case | Burst | Sustained | Target | Range, or time |\n|---|---|---|---|---|")
    print(*filter(None, (figure_line(goal, given.out) for goal in GOALS)), sep="\n")
    if losses := [line for name in names for line in loss_lines(name, given.out)]:
        print("\nslower than the baseline:", *losses, sep="\n")
    for name in SCRIPTS.keys() & set(names):
        print(f"\n{name}:")
        for row in rows_of(given.out / name):
            print(f"  {row.backend} {row.m}³: {row.time_us} µs, {row.tflops} TFLOP/s")
        print((given.out / name / "script.txt").read_text().strip() or "  (its script needs torch)")


if __name__ == "__main__":
    main()
