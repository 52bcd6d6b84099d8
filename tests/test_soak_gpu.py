"""The burn-in on an NVIDIA GPU. Others may be using it, so little memory is taken, and an honest
kernel's speed is not judged."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.soak.comparing import comparer_for
from pipeline.engine.soak.rounds import Rounds

pytestmark = pytest.mark.gpu
FLAKY = Path(__file__).parent / "kernels" / "flaky.cu"
BRIEF = {"soak_memory": 0.02, "timing.turns": 3, "tune.search": "first"}


def shown(results):
    for row in results.rows:
        soak = {k: v for k, v in (row["soak"] or {}).items() if k not in ("speeds", "health")}
        soak["wrong_launches"] = soak.get("wrong_launches", [])[:2]
        print(row["backend"], row["status"], row["reason"], row["tflops"], soak)
    print([row["soak"]["health"][-3:] for row in results.rows[:1] if row["soak"]])
    return results.rows


def test_the_comparison_sees_any_one_bit():
    gpu, rng = open_device(DeviceRequest("cuda")), np.random.default_rng(0)
    size, slots = (20 << 20) + 256, 7
    expected, outputs = gpu.allocate(size), gpu.allocate(slots * size)
    content = rng.integers(256, size=size, dtype=np.uint8)
    for address in (expected, *range(outputs, outputs + slots * size, size)):
        gpu.upload(address, content)
    comparer = comparer_for(gpu, size, 8)
    for slot, at in ((0, 0), (6, size - 1), (4, 12_345_677)):
        gpu.upload(outputs + slot * size + at, content[at : at + 1] ^ 1)
        comparer.compare(outputs, slots, expected)
        comparer.send()
        assert comparer.differing() == [slot]
        gpu.upload(outputs + slot * size + at, content[at : at + 1])
    comparer.compare(outputs, slots, expected)
    comparer.send()
    assert comparer.differing() == []
    gpu.free(expected), gpu.free(outputs)


def test_a_rare_flip_and_a_slowdown_are_caught():
    keys = BRIEF | {"dtype": "fp32", "shape": "64x64x64", "soak_memory": 0.0005, "baseline": "own"}
    (flips,) = shown(pipeline.bench({"own": f"{FLAKY}:flips"}, soak="2s", **keys))
    (slows,) = shown(pipeline.bench({"own": f"{FLAKY}:slows"}, soak="3s", **keys))
    assert flips["status"] == "wrong" and list(flips["soak"]["bits"]) == ["0"]
    assert abs(flips["mismatches"] - flips["soak"]["launches"] / 2000) < 1
    assert "D[3, 5]" in flips["reason"]
    assert (slows["status"], slows["mismatches"]) == ("degraded", 0)


def test_the_libraries_repeat_their_bits_and_the_sensors_answer():
    backends = ["cublaslt", "torch"] if find_spec("torch") else ["cublaslt"]
    rows = shown(pipeline.bench(backends, shape="2048x2048x2048", soak="2s", **BRIEF))
    assert [row["mismatches"] for row in rows] == [0] * len(rows)
    assert not {"clock", "power", "temperature", "throttle reasons"} & {*rows[0]["soak"]["unread"]}


@pytest.mark.parametrize(
    ("m", "n", "k", "groups"),
    [(1000, 1536, 512, None), (16, 2048, 1024, None), (700, 1536, 512, [300, 0, 1, 399])],
)
def test_hopper_logs_an_sm_for_every_element(monkeypatch, m, n, k, groups):
    take_turn, logs = Rounds.take_turn, []

    def keeping_the_log(rounds, *arguments):
        turn = take_turn(rounds, *arguments)
        logs.append(rounds._logs and rounds._logs.read((rounds._next - 1) * rounds._length))
        return turn

    monkeypatch.setattr(Rounds, "take_turn", keeping_the_log)
    keys = BRIEF | {"baseline": "hopper", "soak_memory": 0.005, "groups": groups}
    (row,) = shown(pipeline.bench("hopper", shape=(m, n, k), soak="0.5s", **keys))
    assert row["mismatches"] == 0 and logs[-1] is not None, "no gemm_launch_logged, or no tiles"
    covered = np.zeros((m, n), bool)
    for _, _, top, left, rows, cols in logs[-1]:
        covered[top : top + rows, left : left + cols] = True
    print(len(logs[-1]), "tiles on", len(set(logs[-1][:, 0])), "SMs:", logs[-1][:3].tolist())
    assert covered.all() and len(set(logs[-1][:, 0])) > 1
