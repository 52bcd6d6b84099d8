"""Where each file of a run folder lies, and reading and writing its records."""

import functools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from pipeline.errors import UsageError
from pipeline.files import write_text
from pipeline.identity import identity, short_hash
from pipeline.records.results import RESULTS_FILE, require_schema
from pipeline.records.runs import Manifest, Run, Verdicts
from pipeline.settings import Settings

MANIFEST_FILE = "manifest.json"
CASES_FILE = "cases.jsonl"
MERGED_FOLDER = "merged"  # results that no job of the manifest measured
PROBE_CASE = "probe"

Record = TypeVar("Record")


adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def write_record(path: Path, record: object) -> None:
    write_text(path, adapter(type(record)).dump_json(record).decode() + "\n")


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """None if the file is absent, or is damaged so that its work must be done again."""
    try:
        fields = json.loads(path.read_bytes())
        require_schema(fields["schema"], path)
        record: Record = adapter(kind).validate_python(fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return record


def read_manifest(out: Path) -> Manifest | None:
    path = out / MANIFEST_FILE
    manifest = read_record(path, Manifest)
    if manifest is None and path.exists():
        raise UsageError(
            f"{path} is damaged, or is another program's. Delete it and repeat the first command "
            "(finished cases are kept), or choose another folder."
        )
    return manifest


def set_results_aside(out: Path) -> Path:
    """Returns where in earlier/ they now lie."""
    kept = out / "earlier" / f"results-{datetime.now():%Y%m%d-%H%M%S-%f}.jsonl"
    kept.parent.mkdir(exist_ok=True)
    shutil.move(out / RESULTS_FILE, kept)
    return kept


def settings_key(settings: Settings) -> str:
    fields = identity(settings)
    del fields["reference"], fields["metric_names"]  # neither changes what is measured
    return short_hash(fields)


@dataclass(frozen=True)
class CaseFolder:
    """The records of one case under one job's settings."""

    out: Path
    case: str
    key: str

    @property
    def path(self) -> Path:
        return self.out / "cases" / self.case / self.key

    @property
    def fault(self) -> Path:
        """Says how the machine kept the case from finishing."""
        return self.path / "unfinished.txt"

    @property
    def inputs(self) -> Path:
        """Shared by every job that has the case."""
        return self.path.parent / "inputs"

    @property
    def outputs(self) -> Path:
        return self.path / "outputs"

    @property
    def soak_log(self) -> Path:
        return self.path / "soak.jsonl"

    def read_run(self) -> Run | None:
        return read_record(self.path / "run.json", Run)

    def write_run(self, run: Run) -> None:
        write_record(self.path / "run.json", run)

    def read_verdicts(self, run: Run) -> Verdicts | None:
        verdicts = read_record(self.path / "verdicts.json", Verdicts)
        return verdicts if verdicts and verdicts.run == run.id else None

    def write_verdicts(self, verdicts: Verdicts) -> None:
        write_record(self.path / "verdicts.json", verdicts)
