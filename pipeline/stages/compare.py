"""The compare stage: did the results in one folder get slower or wrong since those in another?"""

from pathlib import Path

from rich.console import Console

from pipeline.errors import UsageError
from pipeline.records.results import read_results
from pipeline.reporting.compare import report
from pipeline.reporting.compare.verdicts import CompareSettings, compare_rows


def compare(base: Path, out: Path, settings: CompareSettings, console: Console) -> bool:
    """Show the comparison and write it into `out`. Return whether it found a regression."""
    before, after = read_results(base), read_results(out)
    if not before:
        raise UsageError(f"{base} holds no results to compare with. Give base= a finished run.")
    comparison = compare_rows(before, after, settings)
    view = report.view_of(comparison, base, out)
    report.show(comparison, view, console)
    try:
        report.write_files(comparison, view, base, out)
    except OSError as error:
        raise UsageError(
            f"Cannot write the comparison into {out}: {error.strerror}. "
            "Copy that folder to where you can write."
        ) from error
    return comparison.regressions > 0
