"""The burn-in on a CPU, with kernels that know how often they have erred."""

import ctypes
import json
import time
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.api import measure
from pipeline.engine.soak import burning
from pipeline.engine.soak.rounds import Rounds
from pipeline.errors import UsageError
from pipeline.records.folder import read_manifest
from pipeline.records.soak import Health
from pipeline.reporting.model.summary import summarise
from pipeline.stages.report import gather

KERNELS = Path(__file__).parent / "kernels"
SMALL = {"hw": "cpu", "shape": "8x8x8", "dtype": "fp32", "timing.turns": 3}


class Kernel:
    """Right until the burn-in's first turn. From then on `fault` follows each product."""

    def __init__(self, monkeypatch, fault):
        self.launches, self.has_begun = 0, False
        take_turn = Rounds.take_turn

        def noting(*arguments):
            self.has_begun = True
            return take_turn(*arguments)

        def gemm(a, b, d):
            before = d.copy()
            np.matmul(a, b, out=d)
            if self.has_begun:
                self.launches += 1
                fault(self.launches, a, d, before)

        monkeypatch.setattr(Rounds, "take_turn", noting)
        self.gemm = gemm


def burn(kernel, soak="0.15s", **keys):
    """Alone, so that it has all the time."""
    results = pipeline.bench({"own": kernel}, baseline="own", soak=soak, **SMALL | keys)
    return results, results.rows[0]


def test_every_flipped_bit_is_counted_and_placed_and_the_burn_in_goes_on(monkeypatch, tmp_path):
    def flip(launch, a, d, before):
        d.view(np.uint32)[3, 5] ^= launch % 97 == 1

    kernel = Kernel(monkeypatch, flip)
    results, row = burn(kernel.gemm, out=tmp_path)
    soak = row["soak"]
    assert (results.ok, row["status"], row["tflops"]) == (False, "wrong", None)
    assert soak["launches"] == kernel.launches and soak["elapsed_s"] >= 0.15
    assert row["mismatches"] == len(range(1, kernel.launches + 1, 97))
    assert soak["mismatch_rate"] == row["mismatches"] / kernel.launches
    assert list(soak["bits"]) == ["0"] and "D[3, 5] was 0x" in row["reason"]
    assert 0 < soak["wrong_launches"][0]["at_s"] <= soak["last_mismatch_s"] <= soak["elapsed_s"]

    log = (tmp_path / row["artifacts"]["soak"]).read_text().splitlines()
    assert sum(json.loads(line).get("mismatches", 0) for line in log) == row["mismatches"]
    assert pipeline.load(tmp_path).rows == results.rows
    page = (tmp_path / "report.html").read_text()
    assert "Speed: 8x8x8" in page and "own wrong" in page and "): failed." in repr(results)


def test_a_rare_flip_is_traced_to_its_sm():
    _, row = burn(str(KERNELS / "flaky.c"), soak="0.5s", shape="4x4x4")
    soak = row["soak"]
    assert row["mismatches"] == soak["launches"] // 1001 >= 3
    assert (soak["suspect_sm"], list(soak["sms"])) == (2, ["2"]) and "SM 2 " in row["reason"]


def skips_its_write(launch, a, d, before):
    if launch == 40:
        d[...] = before


def writes_past_the_end(launch, a, d, before):
    if launch == 1:
        ctypes.memset(d.ctypes.data + d.nbytes, 0, 1)


def spoils_an_input(launch, a, d, before):
    if launch == 1:
        ctypes.memset(a.ctypes.data, 0, 4)
        d += 1


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (skips_its_write, "elements differ"),
        (writes_past_the_end, "memory around the output"),
        (spoils_an_input, "inputs had changed in memory"),
    ],
)
def test_one_fault_counts_once(monkeypatch, fault, words):
    _, row = burn(Kernel(monkeypatch, fault).gemm, soak_memory=1e-9)
    assert row["mismatches"] == 1 and words in row["reason"]


def test_honest_kernels_of_every_form_pass_on_changing_inputs():
    seen = set()

    def writes(a, b, d):
        seen.add(a.tobytes())
        np.matmul(a, b, out=d)

    kernels = {"writes": writes, "returns": lambda a, b: a @ b}
    results = pipeline.bench(kernels, soak="0.1s", init="ones", **SMALL)
    assert [(row["mismatches"], row["soak"]["finished"]) for row in results.rows] == [(0, True)] * 3
    assert len(seen) > 100
    _, prepared = burn(lambda a, b: a @ b, prepare=lambda b: b.copy(), soak="0.02s")
    assert prepared["mismatches"] == 0 and prepared["prepared"]


def test_a_kernel_that_never_repeats_its_bits_is_spot_checked():
    rng = np.random.default_rng(0)

    def shuffles(a, b, d):
        order = rng.permutation(a.shape[1])
        d[...] = a[:, order] @ b[order]

    _, row = burn(shuffles, shape="8x8x64", soak="0.05s")
    assert (row["mismatches"], row["deterministic"], row["soak"]["compared"]) == (
        None,
        False,
        False,
    )
    assert row["soak"]["launches"] > 0 and "spot-check" in row["reason"]


def test_a_crash_costs_its_own_row_and_the_others_go_on(monkeypatch):
    kernel = Kernel(monkeypatch, lambda launch, *_: 1 / (launch - 20))
    numpy, own = pipeline.bench({"own": kernel.gemm}, soak="0.15s", **SMALL).rows
    assert own["status"] == "crashed" and "of the burn-in" in own["reason"]
    assert numpy["mismatches"] == 0 and numpy["soak"]["elapsed_s"] >= 0.15


def test_a_kernel_that_slows_part_way_fails(monkeypatch):
    kernel = Kernel(monkeypatch, lambda launch, *_: launch > 200 and time.sleep(0.001))
    monkeypatch.setattr(burning, "FEWEST_TURNS", 1000)  # a turn is then one round
    results, row = burn(kernel.gemm, soak="0.6s")
    assert (results.ok, row["status"], row["mismatches"]) == (False, "degraded", 0)
    assert row["soak"]["slowdown"] > 3 and "speed decayed" in row["reason"]


def test_an_ordinary_sustained_run_remarks_on_a_kernel_that_slows():
    launches = []

    def tires(a, b, d):
        launches.append(None)
        time.sleep(0.004 if len(launches) > slow_from else 0)
        np.matmul(a, b, out=d)

    timing = {"timing": "sustained", "timing.warmup_s": 0, "timing.turn_ms": 0.001}
    keys = SMALL | timing | {"timing.turns": 8, "baseline": "own", "validate": False}
    slow_from = float("inf")
    pipeline.bench({"own": tires}, **keys)
    slow_from = len(launches) * 1.7
    (row,) = pipeline.bench({"own": tires}, **keys).rows
    assert "Under sustained load it slowed" in row["reason"]


def test_an_uncorrected_error_fails_every_backend_and_is_drawn(monkeypatch, tmp_path):
    class Failing:
        def read(self):
            return Health(0, 1700, 690, 71, ["power cap"], 0, 1, [])

        def close(self):
            pass

    monkeypatch.setattr(burning, "open_sensors", lambda device: Failing())
    results = pipeline.bench(lambda a, b: a @ b, soak="1ms", out=tmp_path, **SMALL)
    assert [(row["status"], row["mismatches"]) for row in results.rows] == [("degraded", 0)] * 2
    assert all(row["soak"]["launches"] for row in results.rows)
    assert "uncorrected ECC errors</text>" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "junit.xml").read_text().count("<failure") == 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *(({"soak": each}, "length of time") for each in ("ten", "0s", -1, True, "5x", "99d")),
        ({"soak": "1s", "validate": False}, "needs validated"),
        ({"soak_memory": 0.5}, "goes with a burn-in"),
        ({"soak": "1s", "soak_memory": 80}, "soak_memory=80"),
    ],
)
def test_bad_settings_are_refused(keys, words):
    with pytest.raises(UsageError, match=words):
        pipeline.bench(**SMALL | keys)


def test_a_killed_burn_in_is_reported_as_far_as_it_got(cli):
    process = cli.start("hw=cpu", "shape=8x8x8", "dtype=fp32", "backend=numpy", "soak=3s", "out=o")
    out, deadline = cli.folder / "o", time.monotonic() + 120
    while sum(path.read_text().count('"turn"') for path in out.glob("cases/*/*/soak.jsonl")) < 2:
        assert time.monotonic() < deadline and process.poll() is None, process.stdout.read()
        time.sleep(0.01)
    process.kill()
    process.communicate()
    (row,), sweep = gather(out, read_manifest(out))
    assert 0 < row.soak.elapsed_s < 3 and row.mismatches == 0 and sweep.unfinished == 1
    assert [each.verdict for each in summarise([row], sweep).burned] == ["unfinished"]


def test_an_interrupted_burn_in_goes_on_and_keeps_its_mismatches(monkeypatch, tmp_path):
    def fault(launch, a, d, before):
        d += launch == 1
        if launch == 20:
            raise KeyboardInterrupt

    def twice(task, run, runner, log):
        with pytest.raises(KeyboardInterrupt):
            burning.burn_in(task, run, runner, log)
        return burning.burn_in(task, run, runner, log)

    monkeypatch.setattr(burning, "FEWEST_TURNS", 10**6)  # a turn is then one round
    monkeypatch.setattr(measure, "burn_in", twice)
    _, row = burn(Kernel(monkeypatch, fault).gemm, soak="0.3s", out=tmp_path)
    assert (row["mismatches"], row["soak"]["finished"]) == (1, True)
