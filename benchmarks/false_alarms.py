"""How often stage=compare flags an unchanged sweep, and how often it finds a slowed one.

    python -m benchmarks.false_alarms outputs/repeats --runs 8 hw=cpu shape=smoke

Runs the sweep into numbered folders, keeping those already there, and compares every two of them.
A slowdown is made by scaling one side's recorded times, so it meets the real noise between runs.
With --slower FOLDER, the runs in there, of kernels that really do more work, are compared too.
"""

import argparse
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

from pipeline.records.results import RESULTS_FILE, Result, Row, read_results
from pipeline.reporting.compare.own_time import waits_are_known
from pipeline.reporting.compare.verdicts import CompareSettings, compare_rows

TARGET = 0.01


def measure(folder: Path, runs: int, overrides: list[str]) -> list[list[Row]]:
    for index in range(runs):
        out = folder / str(index)
        if not (out / RESULTS_FILE).exists():
            command = [sys.executable, "-m", "pipeline", *overrides, "tracking=off", f"out={out}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return [read_results(folder / str(index)) for index in range(runs)]


def slowed(row: Row, factor: float, backends: set[str]) -> Row:
    if not isinstance(row, Result) or not row.time_us or row.backend not in backends:
        return row
    loss = 1 if row.baseline in backends else factor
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


def detection(title: str, pairs: Iterable[tuple[list[Row], list[Row]]], names: set[str]) -> None:
    found: dict[bool, list[bool]] = {False: [], True: []}  # by whether a pool of threads stalled
    failed_gates = []
    for base, new in pairs:
        changes = compare_rows(base, new, CompareSettings()).changes
        own = [each for each in changes if each.pair.row.backend in names]
        for each in own:
            if isinstance(row := each.pair.new, Result) and each.change is not None:
                is_stalled = bool(row.samples_waited) and not waits_are_known(row)
                found[is_stalled].append(each.verdict == "slower")
        failed_gates.append(any(each.verdict == "slower" for each in own))
    steady, stalled = (f"{sum(each)} of {len(each)}" for each in found.values())
    print(
        f"{title}: found in {steady} results"
        + (f", and in {stalled} whose threads stalled" if found[True] else "")
        + f"; {sum(failed_gates)} of {len(failed_gates)} comparisons exit with 1"
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=6, choices=range(2, 100), metavar="N")
    parser.add_argument("--slower", type=Path, metavar="FOLDER")
    arguments, overrides = parser.parse_known_args()
    sweeps = measure(arguments.folder, arguments.runs, overrides)
    rate = false_alarms(sweeps)
    backends = list(dict.fromkeys(row.backend for row in sweeps[0]))
    groups = {name: {name} for name in backends} | {"every backend": set(backends)}
    factors = (1.5, 3) if sweeps[0][0].hw == "cpu" else (1.05, 1.1)
    for factor, (title, names) in product(factors, groups.items()):
        pairs = permutations(sweeps, 2)
        scaled = ((base, [slowed(row, factor, names) for row in new]) for base, new in pairs)
        detection(f"{title} {factor - 1:.0%} slower", scaled, names)
    if arguments.slower:
        slower = [read_results(path.parent) for path in arguments.slower.glob(f"*/{RESULTS_FILE}")]
        for name in backends:
            detection(f"{name} in {arguments.slower}", product(sweeps, slower), {name})
    return int(rate >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
