"""What an earlier release offered or wrote still works, and a later one's files are refused."""

import importlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from pipeline.cli.composer import Composer
from pipeline.cli.jobs import plan_jobs
from pipeline.engine.tuning.cache import entry_path, read_winner

VERSION_1 = Path(__file__).parent / "data" / "run-v1"  # left as `stage=run` wrote it
RELEASE_1 = Path(__file__).parent / "data" / "release-1"
IDENTITIES = json.loads((RELEASE_1 / "identities.json").read_text())


@pytest.fixture
def folder(cli):
    return shutil.copytree(VERSION_1, cli.folder / "old")


def test_a_version_1_folder_is_validated_and_reported(cli, folder):
    assert cli("stage=validate", "out=old").status == 0
    rows = cli("stage=report", "out=old").rows
    assert [(row["backend"], row["status"], row["dtype"]) for row in rows] == [
        ("numpy", "ok", "mxfp4"),
        ("native", "ok", "mxfp4"),
        ("cublaslt", "unsupported", "mxfp4"),
    ]
    assert (rows[0]["time_us"], rows[0]["max_error"]) == (pytest.approx(83.76707), 0.0625)


def test_a_newer_folder_is_refused_and_left_alone(cli, folder):
    path = folder / "manifest.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"schema": 99}))
    ran = cli("hw=cpu", "shape=8x8x8", "out=old")
    assert ran.status == 2 and "Upgrade" in ran.stderr and path.read_text() == newer


@pytest.fixture
def written(cli):
    with tarfile.open(RELEASE_1 / "written.tar.gz") as archive:
        archive.extractall(cli.folder, filter="data")
    return cli.folder


@pytest.mark.parametrize("command", IDENTITIES)
def test_cases_jobs_and_tuning_entries_keep_their_names(command):
    composer = Composer(None)
    points = composer.expand(["hw=cpu", "backend=numpy", *command.split()], False)
    (job,), _ = plan_jobs(composer, points, None)
    (planned,) = job.cases
    options = {"threads": 0, "search": "first"}
    entry = entry_path(planned.case.problem, "device", "version", "build", options)
    assert {"case": planned.id, "job": job.key, "tuning": entry.name} == IDENTITIES[command]


def test_a_tuning_cache_is_read(written):
    entries = sorted((written / "cache" / "tuning-v1").iterdir())
    assert [read_winner(entry, "heuristic", 8) for entry in entries] == ["forwards", "backwards"]


def test_a_folder_and_its_store_are_reported_again_with_nothing_lost(cli, written):
    lines = (written / "outputs/whole/results.jsonl").read_text().splitlines()
    ran = cli("stage=report", "out=outputs/whole", "tracking=mlflow")
    assert ran.status == 1, ran.output  # it holds a wrong kernel
    for before, after in zip(map(json.loads, lines), ran.rows, strict=True):
        assert {key: after[key] for key in before} == before

    from pipeline.reporting.mlflow.store import Store

    client = Store.at(str(written / "outputs/mlflow.db")).connect()
    runs = client.search_runs([client.get_experiment_by_name("gemm-pipeline").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert len(runs) == 1 + len(lines)
    assert "report.html" in [each.path for each in client.list_artifacts(parent.info.run_id)]


def test_a_first_abi_library_and_users_backends_run(cli):
    ran = cli(
        *("--config-dir", RELEASE_1 / "conf", "hw=cpu", "dtype=fp32", "shape=12x20x36"),
        *("backend=[by_hand,wrapped]", f"kernel={RELEASE_1 / 'library.c'}", "layout=tt"),
        env={"PYTHONPATH": cli.environment()["PYTHONPATH"] + os.pathsep + str(RELEASE_1)},
    )
    assert [(row["backend"], row["status"], row["precision"]) for row in ran.rows] == [
        ("numpy", "ok", None),
        ("by_hand", "ok", "20-bit inputs"),
        ("wrapped", "ok", None),
        ("library", "ok", "20-bit inputs"),
    ], ran.output


@pytest.mark.parametrize(
    "name",
    [
        "pipeline.errors.Unsupported",
        "pipeline.problem.make_problem",
        "pipeline.reporting.comparison.compare_rows",
        "pipeline.reporting.export.write_all",
        "pipeline.reporting.terminal.show",
        "pipeline.reporting.tracking.publish",
        "pipeline.reporting.ui.main",
    ],
)
def test_python_names_still_import(name):
    module, _, attribute = name.rpartition(".")
    assert callable(getattr(importlib.import_module(module), attribute))
