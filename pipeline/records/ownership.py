"""Whether a run may be written into a folder without harming what is there."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.records.folder import CASES_FILE, MANIFEST_FILE, read_record
from pipeline.records.results import RESULTS_FILE
from pipeline.records.runs import Manifest, Run

# All that any stage may write, replace or delete at the top of a run's folder.
OUR_NAMES = (
    *(MANIFEST_FILE, CASES_FILE, RESULTS_FILE, "cases", "earlier", "merged", "launches"),
    *("results.csv", "junit.xml", "report.md", "report.html", "metrics.json", "metrics.prom"),
    *("layers.html", "layers.md", "layers.csv"),
    *("comparison.json", "comparison.md", "comparison.xml", "comparison.html"),
    *("history.json", "history.html"),
)
LOCK_FILES = (".lock", ".publish.lock")  # ours are empty


def require_own_folder(out: Path, inputs: Iterable[Path] = ()) -> None:
    """Raises UsageError unless `out` is new, is a run's, or holds no name that we would write.

    `inputs` are the files that the run reads, which not even its own folder may replace.
    """
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Name a folder.")
    taken = [name for name in OUR_NAMES if os.path.lexists(out / name)]
    taken += [name for name in LOCK_FILES if (out / name).exists() and (out / name).stat().st_size]
    if foreign := _not_written_by_us(out, taken):
        raise UsageError(
            f"{out} holds {', '.join(foreign)}, which no run wrote and this one would replace. "
            "Nothing was written. Name a new folder."
        )
    for given in inputs:
        if any(given.resolve() == out.resolve() / name for name in taken):
            raise UsageError(
                f"This run reads {given}, and would replace it. Copy it out of {out}, or name "
                "another folder."
            )


def _not_written_by_us(out: Path, taken: list[str]) -> list[str]:
    """A run's folder may be a working folder too, where the user has gone on saving files."""
    # The cases' records still tell once a damaged manifest has been deleted.
    has_run = any(read_record(path, Run) for path in out.glob("cases/*/*/run.json"))
    if not has_run and read_record(out / MANIFEST_FILE, Manifest) is None:
        return taken
    if not (has_run or RESULTS_FILE in taken):  # only planned, so it has no report
        return [
            name for name in taken if name.startswith(("results", "junit", "report", "metrics"))
        ]
    return [name for name in taken if name == "metrics.json" and not _are_our_metrics(out / name)]


def _are_our_metrics(path: Path) -> bool:
    """Few runs write this file, and many other programs do."""
    try:
        return all(name.endswith("_flops") for name in dict(json.loads(path.read_bytes())))
    except (OSError, ValueError, TypeError, AttributeError):
        return False
