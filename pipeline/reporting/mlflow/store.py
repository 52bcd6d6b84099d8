"""Finding and opening an MLflow store."""

import gc
import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from filelock import FileLock

from pipeline.errors import UsageError
from pipeline.reporting.mlflow import moving, schema
from pipeline.reporting.mlflow.views import sweeps_query

if TYPE_CHECKING:
    from sqlalchemy import URL

DEFAULT_DATABASE = Path("outputs/mlflow.db")
DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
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
    database: Path | None = None  # the file, where the store is one

    @classmethod
    def at(cls, uri: str | None) -> "Store":
        from sqlalchemy import URL, make_url
        from sqlalchemy.exc import ArgumentError

        uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or str(DEFAULT_DATABASE)
        if _dialect(uri) == "sqlite":
            try:
                return cls._in_file(make_url(uri))
            except (ArgumentError, ValueError) as error:
                raise UsageError(f"{uri} names no file: write sqlite:///PATH") from error
        if uri.endswith(".db") and "://" not in uri:
            return cls._in_file(URL.create("sqlite", database=uri))
        return cls(uri)

    @classmethod
    def _in_file(cls, url: "URL") -> "Store":
        name = url.database or ""
        # With uri=true, SQLite reads the name as a URI of its own.
        is_nested = name.startswith("file:") and "uri" in url.query
        name = unquote(urlsplit(name).path) if is_nested else name
        if url.host or name in ("", ":memory:") or url.query.get("mode") == "memory":
            raise ValueError(name)
        path = Path(name).expanduser().absolute()
        url = url.set(database=path.as_uri() if is_nested else str(path))
        return cls(url.render_as_string(hide_password=False), path)

    @property
    def artifact_root(self) -> str | None:
        """None leaves the choice to the server."""
        return self.database.with_name(schema.ARTIFACTS_FOLDER).as_uri() if self.database else None

    def connect(self) -> Any:
        """An MlflowClient. Raises UsageError where opening the store would harm it."""
        mlflow = _import_mlflow()
        if not (database := self.database):
            if _dialect(self.uri) in DATABASE_SERVERS:
                schema.require_current(self.uri)
            return mlflow.MlflowClient(self.uri)
        database.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(database.with_name(f".{database.name}.lock")):
            schema.prepare(self.uri, database)
            client = mlflow.MlflowClient(self.uri)
            moving.follow_move(client, database.with_name(schema.ARTIFACTS_FOLDER))
        return client


def warm_up() -> None:
    """The seconds of a first connection that touch no store."""
    _import_mlflow()
    schema.empty_store()


def without_password(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


def runs_path(experiment_id: str, tags: Collection[str] = ()) -> str:
    """An experiment's own link opens an overview that shows no runs."""
    query = f"workflowType=machine_learning&{sweeps_query(tags)}"
    return f"/#/experiments/{experiment_id}/runs?{query}"


def _dialect(uri: str) -> str:
    """`postgresql` for postgresql+psycopg://..."""
    return urlsplit(uri).scheme.partition("+")[0]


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
