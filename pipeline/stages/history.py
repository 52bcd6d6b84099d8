"""The history stage: how did each result move over many runs, and where did it change?"""

from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

from pipeline.errors import UsageError
from pipeline.reporting.compare.recorded import RecordedRun, read_runs
from pipeline.reporting.compare.verdicts import CompareSettings
from pipeline.reporting.history import report
from pipeline.reporting.history.trends import History, trace
from pipeline.reporting.wording import counted

EXPERIMENT = "mlflow:"
OUR_MARKS = {"history.json": b'{"schema": ', "history.html": b'content="gemm-pipeline '}


def read_history(sources: list[str], settings: CompareSettings, uri: str | None = None) -> History:
    """A source is a folder, a glob, or mlflow:EXPERIMENT in the store at `uri`."""
    notes: list[str] = []
    history = trace(_runs(sources, uri, notes), settings, notes)
    if len(history.runs) < 2:
        found = f"{' '.join(sources)} gives {counted(len(history.runs), 'run')}"
        raise UsageError(" ".join([f"A history needs two runs or more, and {found}.", *notes]))
    return history


def write_history(history: History, out: Path, console: Console) -> None:
    if out.exists() and not out.is_dir():
        raise UsageError(f"out={out} is a file. Name a folder.")
    for name, mark in OUR_MARKS.items():
        if (out / name).exists() and mark not in (out / name).read_bytes()[:1000]:
            raise UsageError(f"{out / name} is another program's, and was kept. Name another out=.")
    report.write_files(history, out)
    report.show(history, console)
    console.print(f"History: {out / report.PAGE}", markup=False, soft_wrap=True)


def _runs(sources: list[str], uri: str | None, notes: list[str]) -> Iterator[RecordedRun]:
    yield from read_runs([each for each in sources if not each.startswith(EXPERIMENT)], notes)
    for source in sources:
        if source.startswith(EXPERIMENT):
            from pipeline.reporting.mlflow.reading import read_experiment

            yield from read_experiment(uri, source.removeprefix(EXPERIMENT), notes)
