"""Reuniting our runs with their artifacts after a database and its artifact folder have moved.

MLflow stores absolute paths, and has no call that changes one. So the runs are copied to a new
experiment of the same name. Every step can be repeated, should the move be cut short.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import url2pathname

PARENT_TAG = "mlflow.parentRunId"
OUR_RUNS = "tags.`gemm.sweep_id` != ''"
# Without this MLflow's UI asks what kind of experiment it is.
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
NAME_TAG = "gemm.name_before_move"
ORIGINAL_TAG = "gemm.run_before_move"


def follow_move(client: Any, artifacts: Path) -> None:
    for experiment in list(every(client.search_experiments)):
        if _has_moved(client, experiment, artifacts):
            _move(client, experiment, artifacts)


def every(search: Callable[..., Any], *arguments: object) -> Iterator[Any]:
    """All the pages of one of the client's searches."""
    token = None
    while True:
        yield from (page := search(*arguments, page_token=token))
        if not (token := page.token):
            return


def _has_moved(client: Any, experiment: Any, artifacts: Path) -> bool:
    """Only an experiment that we made, and whose runs' files do lie in the new place."""
    location = urlsplit(experiment.artifact_location)
    old = Path(url2pathname(location.path))
    if location.scheme != "file" or old.name != artifacts.name:
        return False
    if old.resolve() == artifacts.resolve() or not EXPERIMENT_TAGS.keys() <= experiment.tags.keys():
        return False
    runs = every(client.search_runs, [experiment.experiment_id], OUR_RUNS)
    return NAME_TAG in experiment.tags or any(
        (artifacts / run.info.run_id).is_dir() for run in runs
    )


def _move(client: Any, old: Any, artifacts: Path) -> None:
    old_id, name = old.experiment_id, old.tags.get(NAME_TAG, old.name)
    client.set_experiment_tag(old_id, NAME_TAG, name)
    client.rename_experiment(old_id, f"{name} (before move {old_id})")
    if found := client.get_experiment_by_name(name):
        new_id = found.experiment_id
    else:
        tags = {key: value for key, value in old.tags.items() if key != NAME_TAG}
        new_id = client.create_experiment(name, artifacts.as_uri(), tags)

    runs = list(every(client.search_runs, [old_id], OUR_RUNS))
    copies = {
        run.data.tags.get(ORIGINAL_TAG): run.info.run_id
        for run in every(client.search_runs, [new_id])
    }
    for run in sorted(runs, key=lambda run: PARENT_TAG in run.data.tags):
        if (run_id := run.info.run_id) not in copies:
            made = client.create_run(new_id, run.info.start_time, {ORIGINAL_TAG: run_id})
            copies[run_id] = made.info.run_id
    relink = partial(_relinked, copies, old_id, new_id)
    for run in runs:
        _copy_run(client, run, copies[run.info.run_id], artifacts, relink)
        client.delete_run(run.info.run_id)
    if client.search_runs([old_id], max_results=1):  # somebody else's, which stay
        client.delete_experiment_tag(old_id, NAME_TAG)
    else:
        client.delete_experiment(old_id)


def _copy_run(
    client: Any, run: Any, copy_id: str, artifacts: Path, relink: Callable[[str], str]
) -> None:
    from mlflow.entities import Metric, Param, RunTag

    info, data = run.info, run.data
    tags = {key: relink(value) for key, value in data.tags.items()} | {ORIGINAL_TAG: info.run_id}
    client.log_batch(
        copy_id,
        [Metric(key, value, info.start_time, 0) for key, value in data.metrics.items()],
        [Param(*pair) for pair in data.params.items()],
        [RunTag(*pair) for pair in tags.items()],
        synchronous=True,
    )
    if (files := artifacts / info.run_id / "artifacts").is_dir():
        client.log_artifacts(copy_id, str(files))
    client.set_terminated(copy_id, info.status, info.end_time)


def _relinked(copies: dict[str, str], old_id: str, new_id: str, text: str) -> str:
    """A tag may name a run's parent, or link to runs and their experiment."""
    old, new = (f"experiments={quote(json.dumps([each]))}" for each in (old_id, new_id))
    # A run's id is 32 hex digits; in a link it follows %22.
    ids = r"[0-9a-f]{32}(?![0-9a-f])"
    return re.sub(ids, lambda found: copies.get(found[0], found[0]), text).replace(old, new)
