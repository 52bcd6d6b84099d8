"""A comparison as a gate: busy CPUs, several bases, floors, strictness and JUnit."""

import io
import json
import threading
import time
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from report_rows import race, result, wrong
from rich.console import Console

from pipeline.devices.cpu_usage import CpuMeter
from pipeline.engine.timing.retakes import unhindered_times_us
from pipeline.engine.timing.waiting import CpuTurn, waited_shares
from pipeline.errors import UsageError
from pipeline.records.results import write_results
from pipeline.reporting.compare.verdicts import CompareSettings, compare_rows
from pipeline.stages.compare import compare

DEFAULTS = CompareSettings()
CUBE = (4096, 4096, 4096)


def gate(folder, bases, new, rules=None, strict=False):
    """Whether it fails, what it prints, and comparison.json."""
    for night, rows in enumerate([*bases, new]):
        write_results(out := folder / f"night{night}", rows)
    if rules:
        (folder / "rules.yaml").write_text(rules)
    text, patterns = io.StringIO(), [f"{folder}/night*"] if bases else []
    path = rules and folder / "rules.yaml"
    fails = compare(patterns, out, DEFAULTS, Console(file=text), rules=path, strict=strict)
    return fails, text.getvalue(), json.loads((out / "comparison.json").read_text())


def on_shared_cpu(seed, work=1.0, pace=1.0, load=0.0):
    """A kernel on one thread, whose core is taken away for `load` of the time."""
    random = np.random.default_rng(seed)
    waited = load * random.uniform(0.7, 1.3, 25)
    paces = pace * np.exp(random.normal(0, 0.03, 25))
    samples = 100 * work * paces * np.exp(random.normal(0, 0.03, 25)) / (1 - waited)
    lists = {"samples_us": samples, "samples_waited": waited, "samples_pace_us": 3 * paces}
    return [result("mine", hw="cpu", cpu_wait=load, **{k: v.tolist() for k, v in lists.items()})]


@pytest.mark.parametrize("before", [{}, {"pace": 1.6, "load": 0.6}])
@pytest.mark.parametrize("after", [{}, {"pace": 1.6}, {"load": 0.6}, {"pace": 1.6, "load": 0.6}])
def test_a_slow_kernel_is_told_from_a_busy_or_slow_machine(before, after):
    base = on_shared_cpu(1, **before)
    found = [compare_rows(base, on_shared_cpu(2, work, **after), DEFAULTS) for work in (1, 1.5)]
    assert [each.regressions for each in found] == [0, 1]
    assert found[1].changes[0].own_change == pytest.approx(0.5, abs=0.1)
    tolerant = compare_rows(base, on_shared_cpu(2, **after), CompareSettings(min_effect=0.2))
    assert tolerant.outcome == "pass"


@pytest.mark.parametrize(("numpy", "mine", "regressions"), [(1, 1.5, 1), (1.5, 1.5, 0), (3, 3, 2)])
def test_what_the_baseline_lost_too_is_the_machines_up_to_a_point(numpy, mine, regressions):
    def sweep(**works):
        rows = ((name, *on_shared_cpu(1, work)) for name, work in works.items())
        return [replace(row, backend=name, baseline="numpy") for name, row in rows]

    found = compare_rows(sweep(numpy=1, mine=1), sweep(numpy=numpy, mine=mine), DEFAULTS)
    assert found.regressions == regressions


@pytest.mark.parametrize(("numpy", "verdict"), [(1, "slower"), (3, "unclear")])
def test_a_stalled_pool_is_slower_only_if_the_baseline_did_not_stall_with_it(numpy, verdict):
    stalled = {"hw": "cpu", "baseline": "numpy", "cpu_wait": 0.9}
    stalled |= {"samples_waited": [None] * 25, "samples_pace_us": [3.0] * 25}
    base, new = (
        [result("mine", time_us=mine, **stalled), result("numpy", time_us=theirs, **stalled)]
        for mine, theirs in ((1, 1), (3, numpy))
    )
    assert compare_rows(base, new, DEFAULTS).changes[0].verdict == verdict


@pytest.mark.parametrize(
    ("cpu", "waited", "threads", "share"),
    [(0.4, 0.9, 1, 0.6), (0.4, 0, 1, 0), (1.95, 3, 2, 0), (1.2, 0, 2, 0), (1.0, 1, 2, None)],
    ids=["preempted", "sleeping", "all running", "unbalanced", "stalled"],
)
def test_only_a_wait_for_a_core_is_taken_off_a_sample(cpu, waited, threads, share):
    assert waited_shares([CpuTurn(cpu, waited, threads, 1, 3.0)] * 3) == [share] * 3


def test_a_pool_whose_helper_never_got_a_core_is_not_taken_for_one_thread():
    assert waited_shares([CpuTurn(1.0, 2.0, 1, 2, 3.0)] * 3) == [None] * 3


def pools(pace=1.0, **works):
    rows = ((name, *on_shared_cpu(1, work / pace, pace)) for name, work in works.items())
    return [replace(row, backend=name, baseline="numpy", cpu_threads=2) for name, row in rows]


@pytest.mark.parametrize(
    ("works", "pace", "slower"),
    [
        ({"mine": 1.5, "numpy": 1}, 1, {"mine"}),
        ({"mine": 1.8, "numpy": 1.8}, 1, set()),
        ({"mine": 3, "numpy": 3}, 1, {"mine", "numpy"}),
        ({"mine": 1.7, "twin": 1.7, "numpy": 1}, 1, {"mine", "twin"}),
        ({"mine": 1, "numpy": 0.5}, 1, set()),
        ({"mine": 1, "numpy": 1}, 0.6, set()),
        ({"mine": 1.6}, 1, set()),
        ({"mine": 2.5}, 1, {"mine"}),
    ],
    ids=[
        *("more work", "cores far apart", "beyond any machine", "one change slows two"),
        *("a faster baseline", "only the paced core is faster", "no rival", "no rival, far slower"),
    ],
)
def test_a_pool_is_judged_against_the_other_pools_of_its_turns(works, pace, slower):
    found = compare_rows(pools(**dict.fromkeys(works, 1)), pools(pace, **works), DEFAULTS)
    assert {each.pair.row.backend for each in found.changes if each.verdict == "slower"} == slower


@pytest.mark.parametrize(
    ("usual", "verdict"),
    [(1.5, "unclear"), (3, "slower")],
    ids=["another core is often slow", "most launches are far slower"],
)
def test_a_pool_whose_quickest_turns_are_unchanged(usual, verdict):
    (base,) = pools(mine=1)
    samples_us = [us * (1 if i < 5 else usual) for i, us in enumerate(base.samples_us)]
    new = replace(base, samples_us=samples_us, time_us=float(np.median(samples_us)))
    assert compare_rows([base], [new], DEFAULTS).changes[0].verdict == verdict


@pytest.mark.parametrize(("work", "verdict"), [(1, "same"), (1.5, "slower")])
def test_a_stalled_pool_is_judged_by_its_unhindered_launches(work, verdict):
    base = pools(mine=1, numpy=1)
    stalled = {"cpu_wait": 0.9, "time_us": 30_000.0, "samples_us": [30_000.0] * 25}
    stalled |= {"samples_waited": [None] * 25, "unhindered_pace_us": [3.0] * 25}
    new = [
        replace(row, unhindered=[us / 30_000 for us in row.samples_us], **stalled)
        for row in pools(mine=work, numpy=1)
    ]
    change = next(
        each
        for each in compare_rows(base, new, DEFAULTS).changes
        if each.pair.row.backend == "mine"
    )
    assert change.verdict == verdict
    assert change.own_change == pytest.approx(work - 1, abs=0.12)


def test_a_retaken_launch_counts_only_if_it_and_the_one_before_had_all_their_threads():
    # Wall time, CPU time and threads: a stall, three free launches, a lone thread, and two more.
    launches = [(9000, 5000, 2), (140, 280, 2), (101, 200, 2), (102, 200, 2), (200, 200, 1)]
    launches += [(130, 260, 2), (103, 200, 2)]
    meters = [SimpleNamespace(wall_us=w, cpu_us=c, threads=t) for w, c, t in launches]
    assert unhindered_times_us(meters, waited_us=8000, threads=2) == [101, 102, 103]


def test_the_meter_counts_cpu_time_and_threads_that_have_ended():
    def spin():
        until = time.thread_time() + 0.02
        while time.thread_time() < until:
            pass

    meter, thread = CpuMeter(), threading.Thread(target=spin)
    meter.start()
    thread.start()
    spin()
    thread.join()
    meter.stop()
    assert meter.cpu_us >= 40_000 and meter.threads >= 2


@pytest.mark.parametrize("strict", [False, True])
def test_what_cannot_be_told_is_inconclusive_and_fails_only_when_strict(tmp_path, strict):
    fails, text, record = gate(tmp_path, [on_shared_cpu(1)], on_shared_cpu(2, 1.15), strict=strict)
    assert (fails, record["outcome"], record["regression"]) == (strict, "inconclusive", False)
    assert "Inconclusive: 1 unclear" in text and "No regression:" not in text
    root = ElementTree.parse(tmp_path / "night1/comparison.xml").getroot()
    assert (root.get("failures"), root.get("skipped")) == (("1", "0") if strict else ("0", "1"))


@pytest.mark.parametrize(
    ("times_us", "held_to"),
    [
        ([100, 102, 104, 106], "night0"),
        ([110, 110, 110, 100, 110], "night3"),
        ([100, 100, 90, 100, 100], None),
        ([100, 150, 100, 100], None),
        ([100, 104, 97, 103, 98, 105, 99, 102], None),
    ],
    ids=["creep", "a gain lost again", "a fluke", "a bad night", "noise"],
)
def test_several_bases_catch_a_creep_and_not_their_own_noise(tmp_path, times_us, held_to):
    *bases, new = ([result(time_us=time_us)] for time_us in times_us)
    fails, _, record = gate(tmp_path, bases, new)
    assert fails is bool(held_to)
    assert not fails or record["results"][0]["base_run"] == str(tmp_path / held_to)


def test_old_bases_may_hold_retired_shapes_and_other_conditions(tmp_path):
    bases = [[result(timing="sustained")], [result(), result(shape=(8, 8, 8))], [result()]]
    fails, text, record = gate(tmp_path, bases, [result()], strict=True)
    assert (fails, record["verdicts"]) == (False, {"same": 1})
    assert "Left out" in text and "timing modes" in text


def test_a_failure_stays_a_regression_while_any_base_worked(tmp_path):
    _, _, record = gate(tmp_path, [[result()], [wrong("hopper")]], [wrong("hopper")])
    assert record["verdicts"] == {"broken": 1}


def test_grid_points_are_held_to_themselves():
    small, large = (result(time_us=800 / size, grid={"TM": size}) for size in (4, 8))
    assert compare_rows([small, large], [large, small], DEFAULTS).verdicts == {"same": 2}
    assert compare_rows([small], [large], DEFAULTS).verdicts == {"missing": 1, "new": 1}


@pytest.mark.parametrize(
    ("rules", "verdicts"),
    [
        ("- {backend: hopper, min_tflops: 850}", {"met": 1}),
        ("- {min_tflops: 850, shape: '4096x*'}", {"met": 1, "below": 1}),
        ("{schema: 1, rules: [{dtype: [fp8, bf16], min_roofline_share: 0.9}]}", {"below": 2}),
        ("- {min_speedup: 1.3}", {"below": 1}),
        ("- {min_speedup: 1.26}", {"unclear": 1}),
        ("- {backend: hoper, min_tflops: 1}", {"missing": 1}),
        ("- {backend: hip, min_tflops: 1}", {"missing": 1}),
        ("- {hw: mi300x, min_tflops: 1}", {"missing": 1}),
        ("- {hw: mi300x, min_tflops: 1}\n- {hw: h100, min_speedup: 1}", {"skipped": 1, "met": 1}),
    ],
)
def test_floors(tmp_path, rules, verdicts):
    rows = [*race(CUBE, 200, 160), result("hip", time_us=None, status="unsupported")]
    fails, _, record = gate(tmp_path, [], rows, rules)
    assert record["verdicts"] == verdicts
    failures = verdicts.get("below", 0) + verdicts.get("missing", 0)
    assert fails is bool(failures)
    root = ElementTree.parse(tmp_path / "night0/comparison.xml").getroot()
    assert root.get("failures") == str(failures)


def test_a_floor_holds_the_best_point_of_a_grid_and_forgives_only_waits(tmp_path):
    points = [result(time_us=200 * rank, grid={"TM": rank}, rank=rank) for rank in (1, 2)]
    assert gate(tmp_path, [], points, "- {min_tflops: 600}")[2]["verdicts"] == {"met": 1}
    (idle,) = on_shared_cpu(1)
    rule = f"- {{min_tflops: {0.8 * idle.tflops}}}"
    for work, verdict in (1, "unclear"), (2, "below"):
        assert gate(tmp_path, [], on_shared_cpu(2, work, load=0.6), rule)[2]["verdicts"] == {
            verdict: 1
        }


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ("- {backend: a, tflops: 1}", "rule 1: tflops is not a key.*min_tflops"),
        ("- {min_tflops: 1}\n- {backend: a}", "rule 2 sets no floor"),
        ("- {min_roofline_share: 70}", "min_roofline_share is 70"),
        ("- {min_tflops: .nan}", "min_tflops is nan"),
        ("- fast", "rule 1"),
        ("min_tflops: 1", "must list rules"),
        ("- {", "Cannot read"),
        ("{schema: 2, rules: []}", "Upgrade"),
    ],
)
def test_a_bad_rules_file_is_refused_with_its_fault(tmp_path, rules, said):
    with pytest.raises(UsageError, match=said):
        gate(tmp_path, [], [result()], rules)


def test_junit_names_stay_the_same_whatever_the_verdict(tmp_path):
    names = []
    for new in result(), replace(wrong("hopper"), host="other"):
        gate(tmp_path, [[result()]], [new])
        (case,) = ElementTree.parse(tmp_path / "night1/comparison.xml").iter("testcase")
        names.append((case.get("classname"), case.get("name"), [each.tag for each in case]))
    assert names == [
        ("compare.hopper", "4096x4096x4096 bf16 nt", tags) for tags in ([], ["failure"])
    ]
