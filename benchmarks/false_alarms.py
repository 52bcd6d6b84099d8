"""How often stage=compare flags an unchanged sweep, and how often it finds a slowed one.

    python -m benchmarks.false_alarms outputs/repeats --runs 8 hw=cpu shape=smoke

Runs the sweep into numbered folders, keeping those already there, and compares every two of them.
A slowdown is made by scaling one side's recorded times, so it meets the real noise between runs.
"""

import argparse
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from pipeline.records.results import RESULTS_FILE, Result, Row, read_results
from pipeline.reporting.compare.verdicts import CompareSettings, compare_rows

TARGET = 0.01


def measure(folder: Path, runs: int, overrides: list[str]) -> list[list[Row]]:
    for index in range(runs):
        out = folder / str(index)
        if not (out / RESULTS_FILE).exists():
            command = [sys.executable, "-m", "pipeline", *overrides, "tracking=off", f"out={out}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [read_results(folder / str(index)) for index in range(runs)]


def slowed(row: Row, factor: float, with_baseline: bool) -> Row:
    if not isinstance(row, Result) or not row.time_us:
        return row
    if row.backend == row.baseline and not with_baseline:
        return row
    loss = 1 if with_baseline else factor
    return replace(
        row,
        time_us=row.time_us * factor,
        samples_us=[sample * factor for sample in row.samples_us],
        speedup=row.speedup and row.speedup / loss,
        speedup_low=row.speedup_low and row.speedup_low / loss,
        speedup_high=row.speedup_high and row.speedup_high / loss,
    )


def false_alarms(sweeps: list[list[Row]]) -> float:
    verdicts: Counter[str] = Counter()
    failed_gates = []
    for base, new in permutations(sweeps, 2):
        comparison = compare_rows(base, new, CompareSettings())
        verdicts.update(c.verdict for c in comparison.changes if c.change is not None)
        failed_gates.append(comparison.regressions > 0)
    rate = (verdicts["slower"] + verdicts["faster"]) / verdicts.total()
    print(f"unchanged: {rate:.2%} false alarms in {verdicts.total()} results {dict(verdicts)}")
    print(f"unchanged: {sum(failed_gates)} of {len(failed_gates)} comparisons exit with 1")
    return rate


def detection(sweeps: list[list[Row]], factor: float, with_baseline: bool) -> None:
    found, failed_gates = [], []
    for base, new in permutations(sweeps, 2):
        changed = [slowed(row, factor, with_baseline) for row in new]
        ids = {row.id for row, before in zip(changed, new, strict=True) if row is not before}
        comparison = compare_rows(base, changed, CompareSettings())
        found += [c.verdict == "slower" for c in comparison.changes if c.pair.row.id in ids]
        failed_gates.append(comparison.regressions > 0)
    if found:
        print(
            f"{'every backend' if with_baseline else 'the rivals'} {factor - 1:.0%} slower: found "
            f"in {sum(found) / len(found):.0%} of results; {sum(failed_gates)} of "
            f"{len(failed_gates)} comparisons exit with 1"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=6, choices=range(2, 100), metavar="N")
    arguments, overrides = parser.parse_known_args()
    sweeps = measure(arguments.folder, arguments.runs, overrides)
    rate = false_alarms(sweeps)
    for factor in (1.5, 2, 3) if sweeps[0][0].hw == "cpu" else (1.05, 1.1):
        for with_baseline in False, True:
            detection(sweeps, factor, with_baseline)
    return int(rate >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
