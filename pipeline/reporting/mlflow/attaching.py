"""Adding a comparison to the MLflow run of the sweep that it judged."""

import json
from pathlib import Path

from pipeline.records.folder import read_manifest
from pipeline.reporting import wording
from pipeline.reporting.compare.report import FILES
from pipeline.reporting.mlflow.moving import every
from pipeline.reporting.mlflow.runs import SWEEP_TAG
from pipeline.reporting.mlflow.store import Store, without_password
from pipeline.reporting.mlflow.views import SWEEPS_ONLY


def attach_comparison(folder: Path, uri: str | None) -> str | None:
    """Return a line to show, if any. A store that fails must not change what the gate says."""
    try:
        store, manifest = Store.at(uri), read_manifest(folder)
        if not manifest or (store.database and not store.database.exists()):
            return None
        client = store.connect()
        experiments = [each.experiment_id for each in every(client.search_experiments)]
        ours = f"tags.`{SWEEP_TAG}` = '{manifest.id}' and {SWEEPS_ONLY}"
        sweeps = list(every(client.search_runs, experiments, ours))
        record = json.loads((folder / FILES[0]).read_bytes())
        for sweep in sweeps:
            for name in FILES:
                client.log_artifact(sweep.info.run_id, str(folder / name))
            client.set_tag(sweep.info.run_id, "comparison", record["outcome"])
            client.set_tag(sweep.info.run_id, "comparison.base", record["base"] or "")
    except Exception as error:  # MLflow passes on the errors of every driver beneath it
        cause = wording.one_line(str(error) or type(error).__name__)
        return without_password(f"The comparison was not added to MLflow: {cause}")
    return f"MLflow: added to the run {sweeps[0].info.run_name}" if sweeps else None
