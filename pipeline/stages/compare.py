"""The compare stage: did the results in one folder get slower or wrong since earlier ones?"""

from dataclasses import replace
from pathlib import Path

from rich.console import Console

from pipeline.errors import UsageError
from pipeline.reporting.compare import report
from pipeline.reporting.compare.bases import compare_runs
from pipeline.reporting.compare.floors import check_floors, read_rules
from pipeline.reporting.compare.recorded import read_run, read_runs
from pipeline.reporting.compare.verdicts import CompareSettings, Comparison
from pipeline.reporting.wording import counted


def compare(
    base: Path | list[str],
    out: Path,
    settings: CompareSettings,
    console: Console,
    *,
    rules: Path | None = None,
    strict: bool = False,
) -> bool:
    """Show the comparison and write it into `out`. Return whether it fails.

    A list names folders or globs, and may be empty where there are rules.
    """
    patterns = base if isinstance(base, list) else [str(base)]
    floors = read_rules(rules) if rules else []
    notes: list[str] = []
    bases = list(read_runs(patterns, notes, without=out.resolve()))
    new = read_run(out)
    comparison = Comparison(settings, [], {}, new=new)
    if patterns:
        if not bases:
            raise UsageError(" ".join(["base= names no run that can be read.", *notes]))
        comparison = compare_runs(bases, new, settings)
    notes += comparison.notes
    comparison = replace(
        comparison, floors=check_floors(floors, new.rows), notes=notes, strict=strict
    )
    names = [run.name for run in comparison.bases]
    named = f"the best of {counted(len(names), 'run')}" if names[1:] else "".join(names)
    view = report.view_of(comparison, named, out)
    report.show(comparison, view, console)
    try:
        report.write_files(comparison, view, names[-1] if names else None, out)
    except OSError as error:
        raise UsageError(
            f"Cannot write the comparison into {out}: {error.strerror}. "
            "Copy that folder to where you can write."
        ) from error
    return comparison.fails
