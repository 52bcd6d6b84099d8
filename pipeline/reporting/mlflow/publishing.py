"""Making MLflow mirror a folder: a parent run for the sweep and a child for each result."""

import json
import re
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock

from pipeline.errors import UsageError
from pipeline.records.results import Row
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.mlflow.moving import EXPERIMENT_TAGS, PARENT_TAG, every
from pipeline.reporting.mlflow.runs import ROW_TAG, SWEEP_TAG, Run, child_runs, parent_run
from pipeline.reporting.mlflow.store import DEFAULT_DATABASE, Store, runs_path, without_password
from pipeline.reporting.mlflow.views import VIEW_TAGS
from pipeline.reporting.model.labels import grouped

DESCRIPTION_TAG = "mlflow.note.content"
COMPARE_LINK = re.compile(r"\[Compare [^]]*\]\(#/compare-runs[^)]*\)")
COMPARED_RUNS = 64  # the link must fit in a tag


def publish(folder: Path, rows: list[Row], sweep: Sweep, uri: str | None, experiment: str) -> str:
    """Return a line that tells where to look."""
    store = None
    try:
        store = Store.at(uri)
        client = store.connect()
        found = _experiment(client, store, experiment)
        with FileLock(folder / ".publish.lock"):
            _Mirror(client, found.experiment_id).publish(folder, rows, sweep)
    except Exception as error:  # MLflow passes on the errors of every driver beneath it
        cause = wording.one_line(str(error) or type(error).__name__).rstrip(".")
        place = f" at {store.uri}" if store else ""
        raise UsageError(
            without_password(
                f"Publishing to MLflow{place} failed: {cause}\nThe results are safe in "
                f"{folder}. To publish them later, add your tracking options, if any, to: "
                f"python -m pipeline stage=report {shlex.quote(f'out={folder}')}"
            )
        ) from error
    return without_password(f"MLflow: {_where(store, found)}")


def _where(store: Store, experiment: Any) -> str:
    if store.uri.startswith(("http://", "https://")):
        return store.uri.rstrip("/") + runs_path(experiment.experiment_id, experiment.tags)
    if store.database == DEFAULT_DATABASE.absolute():
        return f"{DEFAULT_DATABASE}; open it with `make ui` or `python -m pipeline.reporting.ui`"
    return f"open it with `python -m pipeline.reporting.ui --uri {shlex.quote(store.uri)}`"


def _experiment(client: Any, store: Store, name: str) -> Any:
    from mlflow.exceptions import MlflowException

    if not (found := client.get_experiment_by_name(name)):
        try:
            tags = EXPERIMENT_TAGS | VIEW_TAGS
            return client.get_experiment(client.create_experiment(name, store.artifact_root, tags))
        except MlflowException:
            # Another run may have made it meanwhile.
            if not (found := client.get_experiment_by_name(name)):
                raise
    if found.lifecycle_stage != "active":
        raise UsageError(f"the experiment {name} is deleted; restore it, or name another")
    return found


class _Mirror:
    """A run gets its final status last, so a publication that was cut short can be told."""

    def __init__(self, client: Any, experiment_id: str) -> None:
        self.client = client
        self.experiment_id = experiment_id

    def publish(self, folder: Path, rows: list[Row], sweep: Sweep) -> None:
        stored = grouped(self._stored_runs(sweep), lambda run: run.data.tags.get(ROW_TAG))
        parent = parent_run(folder, rows, sweep)
        twins = stored.pop(None, [])
        # The user may have written notes around the link.
        notes = COMPARE_LINK.sub("", twins[0].data.tags.get(DESCRIPTION_TAG, "") if twins else "")
        # A param cannot change, so a folder that was measured with other settings gets a new run.
        if twins and twins[0].data.params.items() <= parent.params.items():
            stored_parent = twins.pop(0)
        else:
            stored_parent = self._create(parent, {DESCRIPTION_TAG: notes.strip()})
        link = {PARENT_TAG: stored_parent.info.run_id}
        children = child_runs(folder, rows, sweep)

        kept = {}
        for row_id, runs in stored.items():
            for run in runs:
                fits = row_id in children and _can_become(run, children[row_id], link)
                if fits and row_id not in kept:
                    kept[row_id] = run
                else:
                    twins.append(run)
        for run in twins:
            self.client.delete_run(run.info.run_id)

        run_ids, timed_ids = [], []
        for row_id, child in children.items():
            run = kept.get(row_id) or self._create(child, link)
            run_ids.append(run.info.run_id)
            timed_ids += [run.info.run_id] if "tflops" in child.metrics else []
            if run.info.status != child.status or any(_missing(run, child)):
                self._fill(run, child, ended_ms=run.info.start_time)
        # The view plots the first metric that all its runs have, so one without a speed spoils it.
        compare_link = self._compare_link(timed_ids or run_ids)
        parent.tags[DESCRIPTION_TAG] = f"{compare_link}\n\n{notes.strip()}".strip()
        last_ms = max((child.started_ms or 0 for child in children.values()), default=0)
        self._fill(stored_parent, parent, ended_ms=max(last_ms, stored_parent.info.start_time))

    def _compare_link(self, run_ids: list[str]) -> str:
        chosen = {"runs": run_ids[:COMPARED_RUNS], "experiments": [self.experiment_id]}
        query = "&".join(f"{key}={quote(json.dumps(ids))}" for key, ids in chosen.items())
        return f"[Compare {wording.counted(len(chosen['runs']), 'result')}](#/compare-runs?{query})"

    def _stored_runs(self, sweep: Sweep) -> Iterator[Any]:
        ours = f"tags.`{SWEEP_TAG}` = '{sweep.id}'"
        return every(self.client.search_runs, [self.experiment_id], ours)

    def _create(self, run: Run, link: dict[str, str]) -> Any:
        return self.client.create_run(self.experiment_id, run.started_ms, run.tags | link, run.name)

    def _fill(self, stored: Any, run: Run, ended_ms: int) -> None:
        from mlflow.entities import Metric, Param, RunTag

        run_id = stored.info.run_id
        for path in run.files:
            self.client.log_artifact(run_id, str(path))
        for name, text in run.texts.items():
            self.client.log_text(run_id, text, name)
        params, metrics, tags = _missing(stored, run)
        now_ms = round(time.time() * 1000)
        self.client.log_batch(
            run_id,
            [Metric(key, value, now_ms, 0) for key, value in metrics],
            [Param(*pair) for pair in params],
            [RunTag(*pair) for pair in tags],
            synchronous=True,
        )
        self.client.set_terminated(run_id, run.status, ended_ms)


def _missing(stored: Any, run: Run) -> list[list[tuple[str, Any]]]:
    """The params, metrics and tags that `stored` lacks."""
    return [
        [
            pair
            for pair in getattr(run, kind).items()
            if pair not in getattr(stored.data, kind).items()
        ]
        for kind in ("params", "metrics", "tags")
    ]


def _can_become(stored: Any, run: Run, link: dict[str, str]) -> bool:
    """MLflow cannot take back a param or a metric, such as the speed of a row found wrong."""
    return (
        stored.data.params.items() <= run.params.items()
        and stored.data.metrics.items() <= run.metrics.items()
        and link.items() <= stored.data.tags.items()
        and ("reason" in run.tags or "reason" not in stored.data.tags)
    )
