"""Trends over many runs: made-up nights with a planted change, and none besides."""

import io
import json
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from report_rows import result, wrong
from rich.console import Console

import pipeline
from pipeline.errors import UsageError
from pipeline.records.results import write_results
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.compare.verdicts import CompareSettings
from pipeline.reporting.history.trends import trace
from pipeline.stages.history import read_history, write_history
from pipeline.stages.report import merge_into

DEFAULTS = CompareSettings()
SHAPES = [(m, 4096, 4096) for m in (16, 512, 2048)]


def nights(count, slowed=lambda night: 1, noise=0.005, seed=0, fields=lambda night: {}):
    """`slowed` scales hopper's time on the first shape alone."""
    random = np.random.default_rng(seed)
    for night in range(count):
        date = (datetime(2026, 1, 1, tzinfo=UTC) + timedelta(night)).isoformat()
        yield [
            result(
                backend,
                shape,
                shape[0]
                * np.exp(random.normal(0, noise))
                * (slowed(night) if (backend, shape) == ("hopper", SHAPES[0]) else 1),
                **{"measured_at": date} | fields(night),
            )
            for shape in SHAPES
            for backend in ("cublaslt", "hopper")
        ]


def shifts(runs):
    history = trace((RecordedRun(str(n), rows) for n, rows in enumerate(runs)), DEFAULTS, [])
    return [
        (int(shift.first.run.name), shift.kind, shift.verdict)
        for trend in history.trends
        for shift in trend.shifts
    ]


def written(folder, sources):
    text = io.StringIO()
    history = read_history([str(folder / each) for each in sources], DEFAULTS)
    write_history(history, folder / "history", Console(file=text))
    return text.getvalue(), json.loads((folder / "history/history.json").read_text())


@pytest.mark.parametrize(("count", "at"), [(2, 1), (3, 2), (6, 3), (30, 1), (30, 29), (120, 77)])
@pytest.mark.parametrize(("factor", "verdict"), [(1.08, "slower"), (0.8, "faster")])
def test_a_step_is_laid_on_the_run_where_it_began(count, at, factor, verdict):
    found = shifts(nights(count, lambda night: factor if night >= at else 1))
    assert found == [(at, "step", verdict)]


@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
@pytest.mark.parametrize("count", [8, 60])
def test_noise_alone_is_no_change(count, noise):
    assert [shifts(nights(count, noise=noise, seed=seed)) for seed in range(3)] == [[]] * 3


def test_bad_nights_are_no_change_and_a_regression_that_was_mended_is_two():
    assert shifts(nights(40, lambda night: 1.5 if night in (5, 12, 13, 30, 39) else 1)) == []
    mended = shifts(nights(40, lambda night: 1.1 if 10 <= night < 20 else 1))
    assert mended == [(10, "step", "slower"), (20, "step", "faster")]


@pytest.mark.parametrize("slowed", [lambda n: 1.003**n, lambda n: 1.02 ** (n // 8)])
def test_losses_too_small_to_count_add_up_to_a_creep(slowed):
    assert [found[1:] for found in shifts(nights(40, slowed, noise=0.002))] == [("creep", "slower")]


def test_a_failure_is_a_change_and_leaves_a_gap_in_the_times():
    runs = list(nights(8))
    runs[4][1] = wrong("hopper", SHAPES[0], measured_at=runs[4][0].measured_at)
    assert shifts(runs) == [(4, "status", "broken"), (5, "status", "fixed")]


def test_a_new_host_each_night_is_one_series_and_hosts_that_take_turns_are_two():
    def step(night):
        return 1.1 if night >= 6 else 1

    fresh = nights(12, step, fields=lambda night: {"host": f"pod-{night}"})
    assert shifts(fresh) == [(6, "step", "slower")]
    turns = nights(
        24, lambda n: 1.1 if n // 4 % 2 else 1, fields=lambda n: {"host": f"{n // 4 % 2}"}
    )
    assert shifts(turns) == []


@pytest.mark.parametrize("twin", [{"host": "b"}, {"grid": {"TM": 8}}, {"options": {"threads": 2}}])
def test_a_slow_device_or_point_does_not_hide_behind_its_twin(twin):
    own = nights(10, lambda night: 1.1 if night >= 4 else 1, fields=lambda night: twin)
    others = nights(10, seed=1, fields=lambda night: {"options": {"threads": 1}})
    assert shifts(a + b for a, b in zip(others, own, strict=True)) == [(4, "step", "slower")]


def test_on_a_cpu_a_slow_week_of_the_machine_is_no_step():
    def on_cpu(night):
        pace_us = 5.0 if night >= 6 else 3.0
        return {"hw": "cpu", "samples_waited": [0] * 25, "samples_pace_us": [pace_us] * 25}

    runs = [rows[1:2] for rows in nights(18, lambda n: [1, 1.6, 2.4][n // 6], fields=on_cpu)]
    assert shifts(runs) == [(12, "step", "slower")]


@pytest.fixture
def folders(tmp_path):
    """Their names sort against their dates. The driver changes with the step, at `nights/3`."""

    def environment(night):
        return {"environment": {"driver": "590.1" if night >= 6 else "580.65", "cores": "132"}}

    for night, rows in enumerate(nights(10, lambda n: 1.2 if n >= 6 else 1, fields=environment)):
        write_results(tmp_path / f"nights/{9 - night}", rows)
    return tmp_path


@pytest.mark.parametrize("sources", [["nights"], ["nights/*"], ["**/results.jsonl", "nights/3"]])
def test_a_change_names_its_run_its_result_and_what_else_changed(folders, sources):
    text, record = written(folders, sources)
    (change,) = record["changes"]
    assert (change["run"], change["backend"]) == (str(folders / "nights/3"), "hopper")
    assert change["case"] == result(shape=SHAPES[0]).case
    assert change["change"] == pytest.approx(0.2, abs=0.02)
    assert change["changed"] == {"driver": {"base": "580.65", "new": "590.1"}}
    assert len(record["runs"]) == len(record["results"][0]["times_us"]) == 10
    page = (folders / "history/history.html").read_text()
    assert page.count("<svg") == 6
    assert all("driver: 580.65 → 590.1" in each for each in (text, page))


def test_nights_that_were_merged_are_told_apart_again(folders):
    merge_into(folders / "all", sorted(folders.glob("nights/*")))
    write_results(folders / "all", [])
    (change,) = written(folders, ["all"])[1]["changes"]
    assert change["date"].startswith("2026-01-07")


def test_a_damaged_night_is_left_out_unless_it_was_named(folders):
    (folders / "nights/8/results.jsonl").write_text("{")
    text, record = written(folders, ["nights"])
    assert len(record["runs"]) == 9 and "Left out" in text
    with pytest.raises(UsageError, match="not a result"):
        written(folders, ["nights/8", "nights/7"])


@pytest.mark.parametrize(("source", "said"), [("nights/3", "two runs"), ("days*", "holds no")])
def test_too_few_runs_are_refused(folders, source, said):
    with pytest.raises(UsageError, match=said):
        written(folders, [source])


def test_it_replaces_its_own_files_and_no_others(folders):
    assert written(folders, ["nights"]) == written(folders, ["nights"])
    (folders / "history/history.html").write_text("mine")
    with pytest.raises(UsageError, match="another program's"):
        written(folders, ["nights"])
    assert (folders / "history/history.html").read_text() == "mine"


def test_a_users_kernel_records_the_commit_of_its_own_repository(tmp_path):
    def git(*words):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b.c", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    (tmp_path / "mine.py").write_text("def gemm(a, b, d):\n    d[...] = a @ b\n")
    git("init")
    git("commit", "--allow-empty", "-m", "first")
    rows = pipeline.bench(tmp_path / "mine.py", hw="cpu", dtype="fp32", shape="8x8x8").rows
    commits = {row["backend"]: row["environment"].get("kernel_commit") for row in rows}
    assert commits == {"numpy": None, "mine": git("rev-parse", "HEAD")[:12]}


def test_runs_without_dates_go_by_their_numbers(tmp_path):
    for night, rows in enumerate(nights(12, lambda night: 1.2 if night >= 9 else 1)):
        write_results(tmp_path / f"n{night}", [replace(row, measured_at="") for row in rows])
    assert [each["run"] for each in written(tmp_path, ["n*"])[1]["changes"]] == [f"{tmp_path}/n9"]
