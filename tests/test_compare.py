"""Comparing two runs. benchmarks/false_alarms.py does the same on real sweeps."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from report_rows import probe, result, wrong
from rich.console import Console

import pipeline
from pipeline.errors import UsageError
from pipeline.records.results import write_results
from pipeline.reporting.compare.verdicts import CompareSettings, compare_rows
from pipeline.stages.compare import compare

DEFAULTS = CompareSettings()


def gpu_sweep(seed, cases=12, run_shift=1.0, noise=0.01, **slowed):
    """Rivals that share each turn's noise, in a run that has shifted as a whole."""
    random = np.random.default_rng(seed)
    rows = []
    for case in range(cases):
        shape = (128 * (case + 1), 4096, 4096)
        turns = 10 * (case + 1) * run_shift * np.exp(random.normal(0, noise, 25))
        baseline, rival = (
            turns
            * slowed.get(name, 1)
            * np.exp(random.normal(0, 0.002) + random.normal(0, 0.002, 25))
            for name in ("cublaslt", "hopper")
        )
        low, ratio, high = np.quantile(baseline / rival, [0.3, 0.5, 0.7]).tolist()
        interval = {"speedup": ratio, "speedup_low": low, "speedup_high": high}
        rows.append(result("cublaslt", shape, samples_us=baseline.tolist(), speedup=1.0))
        rows.append(result("hopper", shape, samples_us=rival.tolist(), **interval))
    return rows


def verdicts(base, new, settings=DEFAULTS):
    found = {}
    for change in compare_rows(base, new, settings).changes:
        found.setdefault(change.pair.row.backend, set()).add(change.verdict)
    return found


def run_stage(folder, base, new):
    for name, rows in ("base", base), ("out", new):
        write_results(folder / name, rows)
    text = io.StringIO()
    regression = compare(folder / "base", folder / "out", DEFAULTS, Console(file=text, width=80))
    return regression, text.getvalue(), json.loads((folder / "out/comparison.json").read_text())


@pytest.mark.parametrize("cases", [1, 12])
@pytest.mark.parametrize(
    ("change", "cublaslt", "hopper"),
    [
        ({}, "same", "same"),
        ({"hopper": 1.05}, "same", "slower"),
        ({"hopper": 0.95}, "same", "faster"),
        ({"cublaslt": 0.9}, "faster", "same"),
        ({"cublaslt": 1.05}, "slower", "same"),
        ({"run_shift": 1.05}, "slower", "slower"),
        ({"run_shift": 1.01}, "same", "same"),
    ],
)
def test_five_per_cent_is_found_and_laid_on_the_right_backend(cases, change, cublaslt, hopper):
    found = verdicts(gpu_sweep(1, cases, noise=0.005), gpu_sweep(2, cases, noise=0.005, **change))
    assert found == {"cublaslt": {cublaslt}, "hopper": {hopper}}


def test_the_ratio_to_the_baseline_finds_what_a_wandering_clock_hides():
    found = verdicts(gpu_sweep(1, noise=0.03), gpu_sweep(2, noise=0.03, hopper=1.07))
    assert found["hopper"] == {"slower"}
    assert found["cublaslt"] <= {"same", "unclear"}


def test_half_of_a_backends_shapes_slowing_does_not_pass_for_noise():
    base, new = gpu_sweep(1)[::2], gpu_sweep(2)[:12:2] + gpu_sweep(3, cublaslt=1.08)[12::2]
    assert compare_rows(base, new, DEFAULTS).regressions == 6


@pytest.mark.parametrize("noise", [0.005, 0.05, 0.3])
def test_noise_and_drift_alone_rarely_raise_an_alarm(noise):
    shifts = np.exp(np.random.default_rng(0).normal(0, 0.005, 21))
    runs = [gpu_sweep(seed, run_shift=shift, noise=noise) for seed, shift in enumerate(shifts)]
    changes = [c for run in runs[1:] for c in compare_rows(runs[0], run, DEFAULTS).changes]
    assert sum(change.verdict in ("slower", "faster") for change in changes) < len(changes) / 100


def on_cpu(samples_us, cpu_wait=0.0):
    return [result("native", hw="cpu", samples_us=samples_us, cpu_wait=cpu_wait)]


def test_a_busy_cpu_is_no_regression_and_a_slower_kernel_is():
    quiet = on_cpu([100.0, 101.0, 102.0, 103.0] * 6)
    interrupted = on_cpu([101.0, 300.0, 301.0, 302.0] * 6)
    assert verdicts(quiet, interrupted) == {"native": {"unclear"}}
    assert verdicts(quiet, on_cpu([300.0, 301.0, 302.0, 303.0] * 6)) == {"native": {"slower"}}


@pytest.mark.parametrize(
    ("numpy", "native", "verdict"),
    [(1, 1.5, "slower"), (1.7, 1.8, "unclear"), (2.5, 2.5, "slower"), (0.6, 0.6, "unclear")],
)
def test_on_a_cpu_what_rivals_share_is_drift_up_to_a_point(numpy, native, verdict):
    def sweep(**times_us):
        return [result(name, time_us=time_us, hw="cpu") for name, time_us in times_us.items()]

    found = verdicts(sweep(numpy=1, native=1), sweep(numpy=numpy, native=native))
    assert found["native"] == {verdict}


@pytest.mark.parametrize(
    ("cpu_wait", "verdict"), [(0.5, "slower"), (0.9, "unclear"), (1.4, "unclear")]
)
def test_time_spent_waiting_for_a_core_is_not_held_against_a_kernel(cpu_wait, verdict):
    quiet, stalled = on_cpu([100.0, 101.0, 102.0] * 8), on_cpu([800.0, 801.0, 802.0] * 8, cpu_wait)
    assert verdicts(quiet, stalled) == {"native": {verdict}}
    assert verdicts(stalled, quiet) == {"native": {verdict.replace("slower", "faster")}}


def test_the_settings_move_the_bar():
    base, new = on_cpu([100.0, 100.1, 100.2] * 8), on_cpu([110.0, 110.1, 110.2] * 8)
    assert verdicts(base, new) == {"native": {"unclear"}}
    assert verdicts(base, new, CompareSettings(drift=0.02)) == {"native": {"slower"}}
    assert verdicts(base, new, CompareSettings(drift=0, min_effect=0.2)) == {"native": {"same"}}


def test_more_comparisons_widen_the_margin():
    base, new = gpu_sweep(1, noise=0.03), gpu_sweep(2, noise=0.03)
    alone, among_many = (compare_rows(base[:n], new[:n], DEFAULTS).changes[0] for n in (1, 8))
    assert among_many.margin > alone.margin


def test_one_sample_is_no_evidence():
    assert verdicts(on_cpu([100.0]), on_cpu([900.0])) == {"native": {"unclear"}}


def failed(status):
    return [result(time_us=None, status=status, timing_method=None)]


@pytest.mark.parametrize(
    ("base", "new", "verdict", "regression"),
    [
        ([result()], [wrong("hopper")], "broken", True),
        ([result()], failed("timeout"), "broken", True),
        ([result()], failed("unsupported"), "missing", True),
        ([result()], [], "missing", True),
        ([probe()], [probe(status="wrong")], "broken", True),
        (failed("crashed"), [result()], "fixed", False),
        (failed("wrong"), failed("wrong"), "failing", False),
        (failed("unsupported"), [result()], "new", False),
        (failed("unsupported"), [], "skipped", False),
        (failed("ok"), failed("ok"), "same", False),
        ([result()], [result(seed=5, name="renamed", case="other", host="new")], "same", False),
    ],
)
def test_a_change_of_status(tmp_path, base, new, verdict, regression):
    found, text, record = run_stage(tmp_path, base, new)
    assert found is record["regression"] is regression
    assert [each["verdict"] for each in record["results"]] == [verdict]
    assert f"1 {verdict}" in text


@pytest.mark.parametrize(
    ("difference", "named"),
    [
        ({"timing": "sustained"}, "timing modes.*burst.*sustained"),
        ({"timing": "sustained", "shape": (8, 8, 8)}, "timing modes"),
        ({"timing_method": "events"}, "timing methods.*graph.*events"),
        ({"init": "zeros"}, "input distributions.*normal.*zeros"),
    ],
)
def test_other_conditions_are_refused(tmp_path, difference, named):
    with pytest.raises(UsageError, match=named):
        run_stage(tmp_path, [result()], [result(**difference)])
    assert not (tmp_path / "out/comparison.json").exists()


def test_sweeps_over_conditions_and_fleets_pair_like_with_like():
    base = [
        result(time_us=time_us, timing="sustained" if time_us > 200 else "burst", host=host)
        for time_us, host in [(100, "a"), (150, "b"), (300, "a"), (400, "b")]
    ]
    assert verdicts(base, base[::-1]) == {"hopper": {"same"}}
    assert compare_rows(base, base[1:], DEFAULTS).verdicts == {"same": 3, "missing": 1}
    assert compare_rows(base[:1], base[:2], DEFAULTS).verdicts == {"same": 1, "slower": 1}


def test_the_environment_and_the_variant_are_shown_where_they_changed(tmp_path):
    before = result(variant="small")
    after = replace(before, variant="big", environment=before.environment | {"driver": "590.1"})
    _, text, record = run_stage(tmp_path, [before], [after])
    assert record["schema"] == 1
    assert record["environment"] == {"driver": {"base": "580.65", "new": "590.1"}}
    files = [(tmp_path / f"out/comparison.{kind}").read_text() for kind in ("md", "html")]
    for each in text, *files:
        assert "driver: 580.65 → 590.1" in each
        assert "variant small → big" in each


def test_a_long_comparison_says_what_its_markdown_leaves_out(tmp_path):
    rows = [result(shape=(m, 8, 8)) for m in range(1, 504)]
    run_stage(tmp_path, rows, rows)
    assert "comparison.html has 3 more results" in (tmp_path / "out/comparison.md").read_text()


def test_an_empty_or_absent_base_is_refused(tmp_path):
    with pytest.raises(UsageError, match="no results"):
        run_stage(tmp_path, [], [result()])
    with pytest.raises(UsageError, match="nowhere"):
        compare(tmp_path / "nowhere", tmp_path / "out", DEFAULTS, Console())


@pytest.mark.parametrize(
    "option",
    [{"min_effect": -1}, {"drift": float("nan")}, {"false_alarm_rate": 0}, {"false_alarm_rate": 1}],
)
def test_impossible_settings_are_refused(option):
    with pytest.raises(UsageError, match=f"compare.{next(iter(option))}"):
        CompareSettings(**option)


def test_a_sweep_over_an_option_pairs_by_that_option():
    one, two = (result(time_us=200 / n, options={"threads": n}) for n in (1, 2))
    assert verdicts([one, two], [two, one]) == {"hopper": {"same"}}
    assert verdicts([two], [one, two]) == {"hopper": {"new", "same"}}
    (change,) = compare_rows([two], [one], DEFAULTS).changes
    assert (change.verdict, change.notes) == ("slower", ["threads 2 → 1"])


def test_the_command_line_gates_and_traces_real_runs(cli):
    for night, scale in enumerate([1, 1, 2]):
        kernel = {"mine": lambda a, b, scale=scale: scale * a @ b}
        ran = pipeline.bench(kernel, hw="cpu", dtype="fp32", shape="8x8x8")
        ran.save(cli.folder / f"nights/{night}")
    baseline = ran.rows[0]
    assert len(baseline["samples_waited"]) == len(baseline["samples_us"])
    assert min(baseline["samples_pace_us"]) > 0

    (cli.folder / "rules.yaml").write_text("- {backend: numpy, min_roofline_share: 0.5}")
    unclear = cli("stage=compare", "rules=rules.yaml", "out=nights/1", "strict=true")
    assert (unclear.status, "Inconclusive" in unclear.stdout) == (1, True)
    broken = cli("stage=compare", "base=nights/*", "out=nights/2")
    assert (broken.status, "1 broken" in broken.stdout) == (1, True)
    traced = cli("stage=history", "runs=[nights/0,nights/2]")
    changes = json.loads((traced.out / "history.json").read_text())["changes"]
    assert (traced.status, "broken" in [each["verdict"] for each in changes]) == (0, True)
