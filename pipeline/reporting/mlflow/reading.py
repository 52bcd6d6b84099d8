"""The sweeps of an MLflow experiment, read back as runs."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.records.results import RESULTS_FILE
from pipeline.reporting import wording
from pipeline.reporting.compare.recorded import RecordedRun, read_run
from pipeline.reporting.mlflow.moving import every
from pipeline.reporting.mlflow.runs import CASE_PARAMS
from pipeline.reporting.mlflow.store import Store, without_password
from pipeline.reporting.mlflow.views import SWEEPS_ONLY


def read_experiment(uri: str | None, name: str, notes: list[str]) -> Iterator[RecordedRun]:
    """Each sweep's results are its own artifact, so its folder need not exist any more."""
    store = Store.at(uri)
    try:
        if store.database and not store.database.exists():
            raise UsageError("there is no such store. Give tracking_uri=, or runs=FOLDERS")
        client = store.connect()
        if not (experiment := client.get_experiment_by_name(name)):
            names = wording.some([each.name for each in every(client.search_experiments)], 10)
            raise UsageError(f"it has no experiment {name}, but {names}")
        sweeps = list(every(client.search_runs, [experiment.experiment_id], SWEEPS_ONLY))
    except Exception as error:  # MLflow passes on the errors of every driver beneath it
        raise UsageError(without_password(f"Cannot read {store.uri}: {error}.")) from error
    for sweep in reversed(sweeps):
        try:
            yield _downloaded(client, sweep)
        except Exception as error:
            cause = without_password(wording.one_line(str(error)))
            notes.append(f"Left out the MLflow run {sweep.info.run_name}: {cause}")


def _downloaded(client: Any, sweep: Any) -> RecordedRun:
    with tempfile.TemporaryDirectory() as folder:
        client.download_artifacts(sweep.info.run_id, RESULTS_FILE, folder)
        run = read_run(Path(folder))
    tags = sweep.data.tags
    return replace(
        run,
        name=tags.get("folder", sweep.info.run_name),
        command=tags.get("command", ""),
        created=datetime.fromtimestamp(sweep.info.start_time / 1000, UTC).isoformat(),
        settings={key: text for key, text in sweep.data.params.items() if key not in CASE_PARAMS},
    )
