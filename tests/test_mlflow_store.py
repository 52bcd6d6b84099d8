"""Stores that moved, that are other people's, or that another version of MLflow made."""

import sqlite3
import tarfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from report_rows import SWEEP, race, result

from pipeline.errors import UsageError
from pipeline.records.results import write_results
from pipeline.reporting import ui
from pipeline.reporting.mlflow.publishing import publish
from pipeline.reporting.mlflow.store import Store

OLDER_STORE = Path(__file__).parent / "data/release-1/store-of-mlflow-3.15.tar.xz"
DATABASE = Path("outputs/mlflow.db")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    write_results(tmp_path / "run", [result()])
    return tmp_path / "run"


def sql(statement, database=DATABASE):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def unpack_older_store():
    with tarfile.open(OLDER_STORE) as archive:
        archive.extractall(filter="data")


def runs_of(client, experiment):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_our_own_older_store_is_upgraded_after_a_backup(folder):
    unpack_older_store()
    revision = sql("SELECT * FROM alembic_version")
    publish(folder, [result()], SWEEP, None, "gemm-pipeline")
    client = Store.at(None).connect()
    runs = runs_of(client, "gemm-pipeline")
    (old,) = (run for run in runs if run.info.run_name == "sweep cpu bf16 8x8x8")
    assert len(runs) == 4 and len(client.list_artifacts(old.info.run_id)) == 5
    (backup,) = Path("outputs").glob("*.backup")
    assert sql("SELECT * FROM alembic_version", backup) == revision


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ("UPDATE experiments SET artifact_location = '/mlruns/0'", "mlflow db upgrade sqlite:///"),
        ("UPDATE alembic_version SET version_num = 'later'", "install that version"),
        ("DROP TABLE alembic_version", "another program's"),
    ],
)
def test_any_other_database_is_left_as_it_is(folder, change, advice):
    unpack_older_store()
    sql(change)
    before = DATABASE.read_bytes()
    with pytest.raises(UsageError, match=advice):
        publish(folder, [result()], SWEEP, None, "gemm")
    with pytest.raises(UsageError, match=advice):
        ui._latest_runs(Store.at(None))
    assert DATABASE.read_bytes() == before


@pytest.mark.parametrize("cut_short", [None, "create_experiment", "log_artifacts", "delete_run"])
def test_our_runs_follow_a_move_and_nobody_elses_are_touched(folder, monkeypatch, cut_short):
    publish(folder, race((8, 8, 8), 2, 1), SWEEP, None, "gemm")
    client = Store.at(None).connect()
    ours = {run.info.run_name: run.data for run in runs_of(client, "gemm")}
    for place in "file:///nfs/team/mlflow-artifacts", Store.at(None).artifact_root:
        client.create_run(client.create_experiment(place, place), run_name="theirs")
    client.create_run(client.get_experiment_by_name("gemm").experiment_id, run_name="theirs")
    theirs = "SELECT * FROM runs WHERE name = 'theirs'", "SELECT * FROM experiments LIMIT 2, 2"
    before = [sql(query) for query in theirs]

    Path("outputs").rename("moved")
    store = Store.at("moved/mlflow.db")
    if cut_short:
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(type(client), cut_short, None)
            store.connect()
    client = store.connect()

    assert [sql(query, store.database) for query in theirs] == before
    runs = runs_of(client, "gemm")
    assert sorted((run.info.run_name, run.data.params, run.data.metrics) for run in runs) == sorted(
        (name, data.params, data.metrics) for name, data in ours.items()
    )
    (parent,) = (run for run in runs if "results" in run.data.metrics)
    assert [file.path for file in client.list_artifacts(parent.info.run_id)] == ["results.jsonl"]
    for child in (run for run in runs if run is not parent):
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.info.run_id in parent.data.tags["mlflow.note.content"]
    assert not Path("outputs").exists()


def test_a_store_reached_through_a_link_has_not_moved(folder):
    publish(folder, [result()], SWEEP, None, "gemm")
    Path("link").symlink_to("outputs")
    Store.at("link/mlflow.db").connect()
    assert sql("SELECT count(*) FROM runs") == [(2,)]


def test_every_spelling_of_a_uri_reaches_one_database(folder):
    spellings = [
        "my runs/a.db",
        "sqlite:///my%20runs/a.db",
        "sqlite:///my runs/a.db?timeout=60",
        f"sqlite+pysqlite:///{Path.cwd()}/my runs/a.db",
        "sqlite:///file:my%20runs/a.db?uri=true",
    ]
    for index, uri in enumerate(spellings):
        publish(folder, [result()], replace(SWEEP, id=str(index)), uri, "gemm")
    assert sql("SELECT count(*) FROM runs", "my runs/a.db") == [(2 * len(spellings),)]
    assert list(Path().rglob("a.db*")) == [Path("my runs/a.db")]


@pytest.mark.parametrize("uri", ["sqlite://", "sqlite:///:memory:", "sqlite://a.db", "sqlite:a.db"])
def test_a_uri_that_names_no_file_is_refused(folder, uri):
    with pytest.raises(UsageError, match="names no file"):
        publish(folder, [result()], SWEEP, uri, "gemm")


def test_mlflows_own_advice_is_told_in_full(folder):
    with pytest.raises(UsageError, match=r"unsupported URI.*storage locations\nThe results"):
        publish(folder, [result()], SWEEP, "nonsense://x", "gemm")
