"""The view that our links open in MLflow's UI: the sweeps alone, with their times."""

import json
from collections.abc import Collection
from urllib.parse import quote

SWEEPS_ONLY = "metrics.results > 0"  # in the whole list, results crowd out the older sweeps
COLUMNS = (
    *("metrics.`total_time_us`", "metrics.`results`", "metrics.`results_failed`"),
    *("params.`hw`", "params.`dtype`", "params.`shape`", "params.`backend`", "tags.`comparison`"),
)
VIEW = "sweeps"
# The UI keeps a shared view in a tag of the experiment. A link can give a filter, but no columns.
VIEW_TAGS = {
    f"mlflow.sharedViewState.{VIEW}": json.dumps(
        {"searchFilter": SWEEPS_ONLY, "selectedColumns": COLUMNS}
    )
}


def sweeps_query(experiment_tags: Collection[str]) -> str:
    has_view = all(tag in experiment_tags for tag in VIEW_TAGS)
    return f"viewStateShareKey={VIEW}" if has_view else f"searchFilter={quote(SWEEPS_ONLY)}"
