"""Publishing to MLflow, checked in the store's own tables."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from report_rows import SWEEP, everything, race, result, wrong
from rich.console import Console

from pipeline.cli.composer import Composer
from pipeline.cli.jobs import plan_jobs
from pipeline.errors import UsageError
from pipeline.records.results import write_results
from pipeline.reporting.compare.verdicts import CompareSettings
from pipeline.reporting.export import write_all
from pipeline.reporting.mlflow.attaching import attach_comparison
from pipeline.reporting.mlflow.publishing import publish
from pipeline.reporting.mlflow.store import Store
from pipeline.stages.compare import compare
from pipeline.stages.history import read_history
from pipeline.stages.plan import plan

CUBE = (4096, 4096, 4096)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


def stored(database="outputs/mlflow.db"):
    """The live runs, oldest first, so a sweep's parent leads."""
    with closing(sqlite3.connect(database)) as store:
        runs = []
        for run_id, name, status, artifacts in store.execute(
            "SELECT run_uuid, name, status, artifact_uri FROM runs "
            "WHERE lifecycle_stage = 'active' ORDER BY rowid"
        ):
            root = Path(artifacts.removeprefix("file://").replace("%20", " "))
            run = {"id": run_id, "name": name, "status": status}
            run["files"] = {path.name: path for path in root.glob("*")}
            for table in "params", "latest_metrics", "tags":
                query = f"SELECT key, value FROM {table} WHERE run_uuid = ?"
                run[table.removeprefix("latest_")] = dict(store.execute(query, (run_id,)))
            runs.append(run)
        return runs


def test_a_sweep_is_a_parent_with_a_child_for_each_result(folder):
    rows = everything(folder)
    write_results(folder, rows)
    write_all(folder, rows, SWEEP)
    assert "outputs/mlflow.db" in publish(folder, rows, SWEEP, None, "gemm")
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert {path.name for path in Path().iterdir()} == {"run", "outputs"}

    parent, *children = stored()
    assert {"report.html", "results.jsonl", "results.csv"} <= parent["files"].keys()
    assert Path("outputs").absolute() in parent["files"]["report.html"].parents
    assert {child["tags"]["mlflow.parentRunId"] for child in children} == {parent["id"]}
    by_name = {child["name"]: child for child in children}
    assert len(by_name) == len(rows)

    mine = by_name["mine qkv 2048x6144x4096 bf16 nt"]
    expected = {"m": "2048", "backend": "mine", "dtype": "bf16"}
    assert expected.items() <= mine["params"].items()
    assert mine["tags"]["environment.driver"] == "580.65"
    assert mine["metrics"]["time_us"] == 170
    assert mine["metrics"]["cublaslt-gemm/bf16_0_6144_2048_4096_flops"] == mine["metrics"]["tflops"]
    assert mine["files"].keys() == {"trace.json", "candidates.csv"}
    assert "128x256,chosen,0,170.0,606.0" in mine["files"]["candidates.csv"].read_text()

    failed = by_name["last_row qkv 2048x6144x4096 bf16 nt"]
    assert (failed["status"], failed["tags"]["status"]) == ("FAILED", "wrong")
    assert "tflops" not in failed["metrics"]


def test_sweeps_are_named_by_folder_carry_their_settings_and_can_be_read_back(folder):
    def published(out, time_us, *overrides):
        composer, given = Composer(None), ["hw=cpu", "shape=8x8x8", *overrides]
        out.mkdir(parents=True, exist_ok=True)
        manifest = plan(
            out, plan_jobs(composer, composer.expand(given, False), None)[0], given, False, []
        )
        rows = race(CUBE, 200, time_us, calls=2)
        write_results(out, rows)
        sweep = replace(SWEEP, id=manifest.id, created=f"2026-01-05T09:{time_us // 10}:00+00:00")
        publish(out, rows, sweep, None, "gemm")

    monday, friday = folder / "monday", folder / "friday"
    published(monday, 100)
    published(friday, 140, "tune.search=exhaustive")
    published(friday, 150, "tune.search=first")
    assert compare(monday, friday, CompareSettings(), Console(quiet=True))
    assert "run/friday" in attach_comparison(friday, None)
    for text in (friday / f"comparison.{kind}" for kind in ("md", "html")):
        for words in (
            "tune.search: heuristic → first",
            "shape=8x8x8 tune.search=first",
            "2026-01-05",
        ):
            assert words in text.read_text()

    sweeps = [run for run in stored() if "results" in run["metrics"]]
    assert [
        (run["name"].split(":")[0], run["params"]["tune.search"], run["metrics"]["total_time_us"])
        for run in sweeps
    ] == [("run/monday", "heuristic", 200), ("run/friday", "first", 300)]
    assert (
        sweeps[1]["tags"]["comparison"] == "regression" and "comparison.html" in sweeps[1]["files"]
    )

    shutil.rmtree(folder)
    history = read_history(["mlflow:gemm"], CompareSettings())
    (shift,) = (shift for trend in history.trends for shift in trend.shifts)
    assert (shift.first.run.name, shift.changed) == (
        str(friday),
        {"tune.search": ("heuristic", "first")},
    )
    with pytest.raises(UsageError, match=r"no experiment gem, but .*gemm"):
        read_history(["mlflow:gem"], CompareSettings())


def test_publishing_again_or_from_a_copy_adds_nothing(folder):
    rows = race(CUBE, 200, 180)
    publish(folder, rows, SWEEP, None, "gemm")
    first = stored()
    publish(folder, rows, SWEEP, None, "gemm")
    assert stored() == first
    publish(shutil.copytree(folder, folder.with_name("copy")), rows, SWEEP, None, "gemm")
    assert [run["id"] for run in stored()] == [run["id"] for run in first]


def test_the_store_follows_later_verdicts_and_new_measurements(folder):
    right, bad, old = (result(name, status="unchecked") for name in ("right", "bad", "redone"))
    publish(folder, [right, bad, old], SWEEP, None, "gemm")
    later = [replace(right, status="ok"), wrong("bad", id=bad.id), result("redone", time_us=150)]
    publish(folder, later, SWEEP, None, "gemm")
    parent, *children = stored()
    assert parent["metrics"]["results_failed"] == 1
    assert [(c["tags"]["status"], c["metrics"].get("time_us")) for c in children] == [
        ("ok", 200),
        ("wrong", None),
        ("ok", 150),
    ]


@pytest.mark.parametrize("step", ["log_batch", "set_terminated"])
def test_a_publication_that_was_cut_short_is_finished(folder, monkeypatch, step):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    rows = race(CUBE, 200, 180)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(Store.at(None).connect()), step, interrupt)
        publish(folder, rows, SWEEP, None, "gemm")
    publish(folder, rows, SWEEP, None, "gemm")
    assert [(run["status"], run["metrics"].get("time_us")) for run in stored()] == [
        ("FINISHED", time_us) for time_us in (None, 200, 180)
    ]


def test_a_moved_store_keeps_its_artifacts(folder):
    rows = [result()]
    write_results(folder, rows)
    publish(folder, rows, SWEEP, None, "gemm")
    Path("outputs").rename("moved here")
    publish(folder, rows, replace(SWEEP, id="b2"), "sqlite:///moved here/mlflow.db", "gemm")
    parents = [run for run in stored("moved here/mlflow.db") if "results" in run["metrics"]]
    assert [list(parent["files"]) for parent in parents] == [["results.jsonl"]] * 2
    assert {path.name for path in Path().iterdir()} == {"run", "moved here"}


def test_odd_text_is_published_and_files_outside_the_folder_are_not(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///elsewhere/runs.db")
    (folder.parent / "private").write_text("not a result")
    odd = {"counters": {"l1/../%hit": 1.0, "nan": float("nan")}, "route": "x" * 9000}
    row = result("k'\"<é>%", artifacts={"a": "../private", "b": "gone"}, speedup=2.0, **odd)
    publish(folder, [row], SWEEP, None, "gemm")
    _, child = stored("elsewhere/runs.db")
    assert (child["params"]["backend"], child["files"]) == (row.backend, {})


def test_a_failure_says_that_the_results_are_safe(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    Path("broken.db").write_text("no database" * 100)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        server = f"http://me:hunter2@127.0.0.1:{not_listening.getsockname()[1]}"
        for uri in "broken.db", "sqlite:///broken.db/under.db", "nonsense://x", server:
            with pytest.raises(UsageError, match=r"safe.*tracking options.*report out=") as error:
                publish(folder, [result()], SWEEP, uri, "gemm")
            assert "hunter2" not in str(error.value)
    assert Path("broken.db").read_text() == "no database" * 100


EIGHT_AT_ONCE = """
import multiprocessing, dataclasses, pathlib, sys
import mlflow.store.tracking.sqlalchemy_store
from report_rows import SWEEP, race
from pipeline.reporting.mlflow.publishing import publish

def work(index):
    folder = pathlib.Path(str(index))
    folder.mkdir()
    start.wait()
    publish(folder, race((8, 8, 8), 2, 1), dataclasses.replace(SWEEP, id=str(index)), None, "gemm")

forking = multiprocessing.get_context("fork")
start = forking.Barrier(8)
workers = [forking.Process(target=work, args=(index,)) for index in range(8)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]
sys.exit(any(worker.exitcode for worker in workers))
"""


def test_eight_processes_start_on_a_new_store_and_cache_at_once(folder):
    tests = Path(__file__).parent
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tests), str(tests.parent), *sys.path]),
        "GEMM_PIPELINE_CACHE": str(folder / "cache"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
    subprocess.run([sys.executable, "-c", EIGHT_AT_ONCE], env=environment, check=True, timeout=300)
    assert [run["status"] for run in stored()] == ["FINISHED"] * 24


def test_a_folder_made_offline_is_published_whole_elsewhere(cli):
    made = cli("hw=cpu", "shape=8x8x8", "backend=numpy", "out=node")
    assert not (cli.folder / "outputs/mlflow.db").exists()
    rows = made.rows
    made.out.rename(cli.folder / "fetched")
    published = cli("stage=report", "out=fetched", "tracking=mlflow")
    assert published.status == 0, published.output
    parent, child = stored(cli.folder / "outputs/mlflow.db")
    assert parent["files"]["report.html"].read_text() == (published.out / "report.html").read_text()
    assert [child["metrics"]["time_us"]] == [row["time_us"] for row in rows]
