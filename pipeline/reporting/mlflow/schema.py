"""Creating a store's tables, and upgrading them only in a store that we created.

MLflow's client migrates an older database as soon as it opens it, and the MLflow that made the
database then refuses it. So the version is read before any client sees the store.
"""

import shlex
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from pipeline import __version__
from pipeline.errors import UsageError
from pipeline.files import cache_folder, replacing

ARTIFACTS_FOLDER = "mlflow-artifacts"
DEFAULT_EXPERIMENT = "0"
CREATOR_TAG = "gemm.store_created_by"


def prepare(uri: str, database: Path) -> None:
    """Leaves a store in this file that the installed MLflow opens as it is."""
    import mlflow

    revision = _revision(uri) if database.exists() else None
    if revision is None:
        _copy(empty_store(), database)
        mlflow.MlflowClient(uri).set_experiment_tag(DEFAULT_EXPERIMENT, CREATOR_TAG, __version__)
    elif revision != _current_revision() and not _upgrade_if_ours(database, revision):
        raise _other_version(uri)


def require_current(uri: str) -> None:
    """For a database server. In an empty database MLflow may create its tables."""
    if _revision(uri) not in (None, _current_revision()):
        raise _other_version(uri)


def _other_version(uri: str) -> UsageError:
    import mlflow

    return UsageError(
        f"another version of MLflow made this store, and this is {mlflow.__version__}, so it was "
        "left as it is. Name another store, or install that version. If that version is older and "
        f"nobody needs it any more, back the store up and run: mlflow db upgrade {shlex.quote(uri)}"
    )


def _revision(uri: str) -> str | None:
    """None for a database without tables."""
    from alembic.migration import MigrationContext
    from sqlalchemy import NullPool, create_engine, inspect

    with create_engine(uri, poolclass=NullPool).connect() as connection:
        if not (tables := inspect(connection).get_table_names()):
            return None
        revision = MigrationContext.configure(connection).get_current_revision()
    if not (revision and "experiments" in tables):
        raise UsageError("this database is another program's, so it was left as it is")
    return revision


def _current_revision() -> str | None:
    return _revision(_uri(empty_store()))


def empty_store() -> Path:
    """MLflow's migrations take seconds and break a store if cut short, so they run once, aside."""
    import mlflow

    empty = cache_folder() / "mlflow" / f"tables-{mlflow.__version__}.db"
    if not (empty.exists() and empty.stat().st_size):
        with replacing(empty) as scratch:
            _upgrade(scratch)
    return empty


def _upgrade_if_ours(database: Path, revision: str) -> bool:
    """A copy is upgraded first, because only then can MLflow say who created it."""
    import mlflow
    from alembic.util import CommandError

    if not database.with_name(ARTIFACTS_FOLDER).is_dir():
        return False
    with tempfile.TemporaryDirectory() as folder:
        _copy(database, upgraded := Path(folder) / "upgraded.db")
        try:
            _upgrade(upgraded)
        except CommandError:  # a later MLflow's
            return False
        default = mlflow.MlflowClient(_uri(upgraded)).get_experiment(DEFAULT_EXPERIMENT)
        # The first release set no tag, but a location that MLflow itself never gives.
        is_first_release = default.artifact_location.endswith(f"/{ARTIFACTS_FOLDER}")
        if not (CREATOR_TAG in default.tags or is_first_release):
            return False
        with replacing(database.with_name(f"{database.name}.{revision}.backup")) as backup:
            _copy(database, backup)
            shutil.copymode(database, backup)
        _copy(upgraded, database)
    return True


def _upgrade(database: Path) -> None:
    """`mlflow db upgrade`, without the seconds that a new process would take."""
    from mlflow.db import commands

    commands.main(["upgrade", _uri(database)], standalone_mode=False)


def _copy(source: Path, target: Path) -> None:
    """In one transaction, so that neither a crash nor a reader meets half a database."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def _uri(database: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(database)).render_as_string()
