"""`Results`, and `pipeline.load`."""

import io
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.records.folder import (
    MANIFEST_FILE,
    MERGED_FOLDER,
    read_manifest,
    set_results_aside,
    write_record,
)
from pipeline.records.ownership import require_own_folder
from pipeline.records.results import FAILED, RESULTS_FILE, Row, as_json, read_results, write_results
from pipeline.records.runs import Manifest
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.model.summary import summarise
from pipeline.reporting.render.spreadsheet import flatten
from pipeline.reporting.reproduce import command_of

EXPLAINED_FAILURES = 3
TEXT_WIDTH = 120


class Results:
    """What `bench`, `check` or a command measured. It prints as the command line's table."""

    def __init__(self, records: Sequence[Row], sweep: Sweep, objected: Sequence[str] = ()) -> None:
        self.records = list(records)
        self._sweep, self._objected = sweep, objected

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The lines of results.jsonl."""
        return [as_json(record) for record in self.records]

    @property
    def ok(self) -> bool:
        """Whether no kernel failed, which is when the command line exits with 0."""
        return not (self._objected or any(each.status in FAILED for each in self.records))

    def __bool__(self) -> bool:
        return self.ok

    def explain(self) -> str:
        """The first few failures, each with its wrong elements and its likely cause."""
        failures = summarise(self.records, self._sweep).failures
        lines = []
        for failed in failures[:EXPLAINED_FAILURES]:
            body = [*(failed.row.reason or "").splitlines(), *failed.details]
            body += [f"Reproduce: {failed.reproduce}"] if failed.reproduce else []
            lines += [f"{failed.row.status}: {failed.title}", *(f"  {line}" for line in body)]
        if rest := failures[EXPLAINED_FAILURES:]:
            lines.append(f"Also failed: {wording.some([each.title for each in rest])}")
        lines += [f"strict: {line}" for line in self._objected[:EXPLAINED_FAILURES]]
        return wording.printable("\n".join(lines))

    def to_pandas(self) -> Any:
        """A DataFrame with the columns of results.csv."""
        import pandas

        return pandas.DataFrame(map(flatten, self.records))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run folder with its reports. Results saved there before move to earlier/."""
        from pipeline.reporting.export import write_all

        out, sweep = Path(folder).expanduser(), self._sweep
        stored = require_room_to_save(out)
        if stored and stored.id != sweep.id and (out / RESULTS_FILE).exists():
            set_results_aside(out)
        manifest = Manifest(
            id=sweep.id,
            created=sweep.created,
            overrides=[],
            multirun=False,
            jobs=[],
            notes=sweep.notes,
            call=sweep.command or "pipeline.load",
        )
        write_record(out / MANIFEST_FILE, manifest)
        write_results(out / MERGED_FOLDER / "python", self.records)  # where stage=report looks
        write_results(out, self.records)
        write_all(out, self.records, sweep)
        return out

    def __repr__(self) -> str:
        from rich.console import Console

        from pipeline.reporting.render.terminal import show

        text = io.StringIO()
        plain = Console(file=text, width=TEXT_WIDTH, force_terminal=False, force_jupyter=False)
        show(self.records, self._sweep, plain)
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        from pipeline.reporting.render.notebook import notebook_html

        return notebook_html(summarise(self.records, self._sweep))


def require_room_to_save(out: Path) -> Manifest | None:
    """Returns the manifest of what was saved there before. Raises UsageError."""
    require_own_folder(out)
    stored = read_manifest(out)
    if stored and not stored.call:
        raise UsageError(f"{out} is the folder of a command's run. Choose another.")
    return stored


def load(folder: str | os.PathLike[str]) -> Results:
    """The results of a run folder, whether a command or `Results.save` wrote it."""
    out = Path(folder).expanduser()
    out = out.parent if out.name == RESULTS_FILE else out
    rows, manifest = read_results(out), read_manifest(out)
    if manifest is None:
        return Results(rows, Sweep(id=out.absolute().name, created="", command=""))
    return Results(rows, Sweep(manifest.id, manifest.created, command_of(manifest), manifest.notes))
