"""Finished runs, as comparisons and histories read them: from folders and from globs."""

import glob
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.records.folder import MERGED_FOLDER, read_manifest
from pipeline.records.results import RESULTS_FILE, Row, read_results
from pipeline.reporting.compare.matching import subject
from pipeline.reporting.model.labels import unit
from pipeline.reporting.model.settings import settings_of
from pipeline.reporting.reproduce import command_of

DEEPEST_SEARCH = 4  # folders below the one that was named; outputs/DATE/TIME needs two


@dataclass(frozen=True)
class RecordedRun:
    name: str  # its folder
    rows: list[Row]
    command: str = ""
    created: str = ""
    settings: dict[str, str] = field(default_factory=dict)  # empty where they are not known
    page: Path | None = None  # its report
    measured_at: str = ""

    @property
    def date(self) -> str:
        """When it began to measure, in ISO 8601."""
        moments = filter(None, (row.measured_at for row in self.rows))
        return self.measured_at or min(moments, default=self.created)

    def without_rows(self) -> "RecordedRun":
        return replace(self, rows=[], measured_at=self.date)

    @property
    def record(self) -> dict[str, str]:
        return {"run": self.name, "date": self.date, "command": self.command}

    @property
    def order(self) -> tuple[float, float]:
        return _seconds(self.date), _seconds(self.created)


def read_run(folder: Path) -> RecordedRun:
    page = folder / "report.html"
    run = RecordedRun(str(folder), read_results(folder), page=page if page.is_file() else None)
    with suppress(UsageError):  # the results are enough
        if (manifest := read_manifest(folder)) and (manifest.jobs or manifest.call):
            command, settings = command_of(manifest), settings_of(manifest)
            return replace(run, command=command, created=manifest.created, settings=settings)
    return run


def read_runs(
    patterns: list[str], notes: list[str], without: Path | None = None
) -> Iterator[RecordedRun]:
    """A pattern is a run's folder, a folder of such folders, or a glob.

    A run that was not named by itself is left out if it is `without`, or with a note if it cannot
    be read: one bad night must not stop every later gate.
    """
    seen: set[Path] = set()
    for pattern in patterns:
        named = Path(pattern).expanduser().absolute()
        if is_run := (named / RESULTS_FILE).is_file():
            folders = [named]
        else:
            folders = [each for each in _search(pattern, notes) if each.resolve() != without]
        if not folders:
            raise UsageError(
                f"{pattern} holds no {RESULTS_FILE}{' but that of out=' if without else ''}. "
                "Name the folder of a reported run, a folder of such folders, or a glob."
            )
        for folder in folders:
            if folder.resolve() in seen:
                continue
            seen.add(folder.resolve())
            try:
                yield from _unmerged(read_run(folder))
            except (UsageError, OSError) as error:
                if is_run:
                    raise
                notes.append(f"Left out: {error}")


def _search(pattern: str, notes: list[str]) -> list[Path]:
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
    found = {run for match in matches for run in _runs_under(match.absolute(), notes)}
    # A recursive glob also matches the results that a run keeps inside itself.
    return sorted((run for run in found if found.isdisjoint(run.parents)), key=_natural_order)


def _runs_under(path: Path, notes: list[str], depth: int = 0) -> Iterator[Path]:
    if path.name == RESULTS_FILE and not depth:
        yield path.parent
    elif (path / RESULTS_FILE).is_file():
        yield path
    elif (path / "manifest.json").is_file():
        notes.append(f"Left out: {path} has no results yet.")
    elif path.is_dir() and depth < DEEPEST_SEARCH and path.name != "mlflow-artifacts":
        for inner in path.glob("[!.]*/"):
            yield from _runs_under(inner, notes, depth + 1)


def _unmerged(run: RecordedRun) -> list[RecordedRun]:
    """Merged hosts are one run. Merged nights, which repeat a result on a device, are several."""
    folders = sorted(Path(run.name).glob(f"{MERGED_FOLDER}/*/{RESULTS_FILE}"))
    if not folders:
        return [run]
    parts = [RecordedRun(str(path.parent), read_results(path.parent)) for path in folders]
    merged = {row.id for part in parts for row in part.rows}
    if own := [row for row in run.rows if row.id not in merged]:
        parts.append(replace(run, rows=own))
    measured = [{(subject(row), unit(row)) for row in part.rows} for part in parts]
    repeats = sum(map(len, measured)) > len(set().union(*measured))
    return parts if repeats else [run]


def _natural_order(path: Path) -> list[str]:
    """So that night9 comes before night10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def _seconds(moment: str) -> float:
    try:
        return datetime.fromisoformat(moment).timestamp()
    except ValueError:
        return 0
