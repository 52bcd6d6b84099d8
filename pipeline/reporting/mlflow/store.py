"""Finding, creating and opening an MLflow store."""

import gc
import logging
import os
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.files import cache_folder, replacing

DEFAULT_DATABASE = Path("outputs/mlflow.db")
ARTIFACTS_FOLDER = "mlflow-artifacts"
SQLITE = "sqlite:///"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
DEFAULT_SETTINGS = {
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    # MLflow's own defaults wait for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


@dataclass(frozen=True)
class Store:
    uri: str

    @classmethod
    def at(cls, uri: str | None) -> "Store":
        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or str(DEFAULT_DATABASE)
        if uri.startswith(SQLITE) or (uri.endswith(".db") and "://" not in uri):
            return cls(f"{SQLITE}{Path(uri.removeprefix(SQLITE)).expanduser().absolute()}")
        return cls(uri)

    @property
    def database(self) -> Path | None:
        """The file, where the store is one."""
        return Path(self.uri.removeprefix(SQLITE)) if self.uri.startswith(SQLITE) else None

    @property
    def artifact_root(self) -> str | None:
        """None leaves the choice to the server."""
        return self.database.with_name(ARTIFACTS_FOLDER).as_uri() if self.database else None

    def connect(self) -> Any:
        """An MlflowClient."""
        mlflow = _import_mlflow()
        if database := self.database:
            database.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(database.with_name(f".{database.name}.lock")):
                if not database.exists() or not database.stat().st_size:
                    _create(database, mlflow)
                self.follow_move()
        return mlflow.MlflowClient(self.uri)

    def follow_move(self) -> None:
        """MLflow stores absolute paths, which go stale when the database and its artifacts move."""
        if not self.database or not self.database.with_name(ARTIFACTS_FOLDER).is_dir():
            return
        with closing(sqlite3.connect(self.database, timeout=60)) as connection, connection:
            stale = connection.execute(
                "SELECT DISTINCT artifact_location FROM experiments "
                "WHERE artifact_location GLOB ? AND artifact_location != ?",
                (f"file:*/{ARTIFACTS_FOLDER}", self.artifact_root),
            ).fetchall()
            for (old,) in stale:
                for table, column in ("experiments", "artifact_location"), ("runs", "artifact_uri"):
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        {"old": old, "new": self.artifact_root},
                    )


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def runs_path(experiment_id: str) -> str:
    """An experiment's own link opens an overview that shows no runs."""
    return f"/#/experiments/{experiment_id}/runs?workflowType=machine_learning"


def _import_mlflow() -> Any:
    os.environ.update(DEFAULT_SETTINGS | dict(os.environ) | NO_TELEMETRY)
    # The import makes a million objects and no garbage, so collecting during it only costs time.
    gc.disable()
    try:
        import mlflow
    finally:
        gc.freeze()
        gc.enable()
    logging.getLogger("mlflow").setLevel(logging.CRITICAL)
    return mlflow


def _create(database: Path, mlflow: Any) -> None:
    """MLflow's migrations take seconds and break a store if cut short, so they run once, aside."""
    empty = cache_folder() / "mlflow" / f"empty-{mlflow.__version__}.db"
    if not empty.exists():
        with replacing(empty) as scratch:
            mlflow.MlflowClient(f"{SQLITE}{scratch}").get_experiment("0")
    with replacing(database) as scratch:
        shutil.copyfile(empty, scratch)
        with closing(sqlite3.connect(scratch)) as connection, connection:
            root = database.with_name(ARTIFACTS_FOLDER).as_uri()
            connection.execute("UPDATE experiments SET artifact_location = ?", (root,))
