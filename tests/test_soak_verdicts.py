"""What fails a burn-in, from made-up logs, and the sensors, from made-up drivers."""

import sys
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.devices import health, hip
from pipeline.durations import duration_text, seconds
from pipeline.engine.soak.log import End, LogWriter, Ready, Sensed, Start, Turn
from pipeline.engine.soak.verdict import judged_run
from pipeline.records.device import DeviceInfo
from pipeline.records.runs import Measurement, Run
from pipeline.records.soak import Health, WrongLaunch

GPU = DeviceInfo("cuda", "H100", "0000:19:00.0", "node", "sm_90a", 132, 80 << 30, 50 << 20)
CAPPED = {"clock_mhz": 1400, "power_w": 700, "temperature_c": 70, "throttle": ["power cap"]}


def judge(folder, turn=lambda second: {}, events=None, on_host=False, length_s=300):
    """A turn a second, at 200 µs a launch with 3% of noise, unless `turn` says otherwise."""
    records = [Measurement(backend="own", samples_us=[160], rotation_bytes=1)]
    run = Run(
        id="", measured_at="", fingerprint="", device=GPU, environment={}, measurements=records
    )
    noise = np.random.default_rng(0).uniform(0.97, 1.03, length_s + 1)
    with closing(LogWriter(folder / "log")) as log:
        log.write(Start(length_s=length_s, flops=10**11, backends=["own"], run=run))
        log.write(Ready(backend="own", compared=True, host_paced=on_host, slots=9, slot_bytes=8))
        for second in range(1, length_s + 1):
            fields = {"time_us": 200} | turn(second)
            fields["time_us"] *= noise[second]
            log.write(Turn(at_s=second, backend="own", taken_s=1, launches=5000, **fields))
            log.write(Sensed(health=Health(second, **CAPPED | (events or {}).get(second, {}))))
        log.write(End())
    return judged_run(folder / "log").measurements[0]


@pytest.mark.parametrize(
    ("time_us", "fails"),
    [
        (lambda s: 150 if s < 3 else 200, False),  # before it meets its power cap
        (lambda s: 200 + 8 * min(1, s / 60), False),  # it warms up
        (lambda s: 400 if 100 < s < 110 or s > 296 else 200, False),
        (lambda s: 200 if s < 20 else 230, True),
        (lambda s: 200 if s < 250 else 1200, True),
        (lambda s: 200 + s / 7, True),
        (lambda s: 1000, True),  # since it was timed, just before
    ],
)
def test_only_a_lasting_loss_of_speed_is_a_decay(tmp_path, time_us, fails):
    record = judge(tmp_path, lambda second: {"time_us": time_us(second)})
    assert record.stopped == ("degraded" if fails else None)


@pytest.mark.parametrize(
    ("late", "fails"),
    [
        ({"time_us": 600, "threads": 2}, True),
        ({"time_us": 600, "threads": 1, "waited": 0.6}, True),
        ({"time_us": 9000, "threads": 2, "waited": 0.5}, False),
    ],
)
def test_busy_cores_are_no_decay(tmp_path, late, fails):
    record = judge(tmp_path, lambda second: late if second > 150 else {}, on_host=True)
    assert bool(record.stopped) == fails != any("other work" in line for line in record.remarks)


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ({}, None),
        ({9: {"ecc_corrected": 4, "xids": [13], "throttle": ["hardware slowdown"]}}, None),
        ({s: {"throttle": ["hardware slowdown"]} for s in (9, 10)}, "hardware slowdown"),
        ({9: {"throttle": ["software thermal"]}}, "(software thermal), first at 9.0 s"),
        ({9: {"throttle": ["power brake"]}}, "power brake"),
        ({9: {"ecc_uncorrected": 1}}, "1 new uncorrected ECC error"),
        ({9: {"xids": [79]}}, "Xid 79"),
    ],
)
def test_which_readings_fail_a_device(tmp_path, events, words):
    record = judge(tmp_path, events=events)
    assert words in record.reason if words else record.stopped is None
    assert ("Xid events" in record.soak.unread) == ("xids" not in events.get(9, {}))


@pytest.mark.parametrize(
    ("sms", "suspect"),
    [(lambda s: [7, 10 + s % 50], 7), (lambda s: [s % 50], None), (lambda s: [6, 7], None)],
)
def test_an_sm_is_named_only_where_the_errors_point_to_one(tmp_path, sms, suspect):
    def turn(second):
        return {"mismatches": 2, "examined": [WrongLaunch(second, "D", 1, [0], sms(second))]}

    soak = judge(tmp_path, turn, length_s=600).soak
    assert (soak.suspect_sm, soak.mismatches, soak.bits) == (suspect, 1200, {0: 600})
    assert sum(each.mismatches for each in soak.speeds) == 1200
    assert max(len(soak.speeds), len(soak.health), len(soak.wrong_launches)) <= 121


def test_a_line_cut_in_two_costs_no_other(tmp_path):
    judge(tmp_path, length_s=5)
    log = tmp_path / "log"
    log.write_bytes(log.read_bytes()[:-5])
    assert not judged_run(log).measurements[0].soak.finished
    with closing(LogWriter(log)) as writer:
        writer.write(End())
    assert judged_run(log).measurements[0].soak.finished


def test_lengths_of_time():
    lengths = ["90", 90, "1.5m", "1m30s", "1 min 30 s", "90000ms", timedelta(seconds=90)]
    assert set(map(seconds, lengths)) == {90}
    assert [duration_text(each) for each in (0.5, 600, 5400)] == ["0.5s", "10m", "1h30m"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def test_nvidia_sensors_count_only_new_errors_and_outlast_a_refusal(monkeypatch):
    nvml = pytest.importorskip("pynvml")
    totals, xids = {0: 5, 1: 2}, [48, 13]

    def refuse(code):
        raise nvml.NVMLError(code)

    def wait(events, timeout_ms):
        return SimpleNamespace(eventData=xids.pop()) if xids else refuse(nvml.NVML_ERROR_TIMEOUT)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByPciBusId": lambda address: address,
        "nvmlEventSetCreate": object,
        "nvmlDeviceRegisterEvents": lambda handle, kinds, events: None,
        "nvmlEventSetWait": wait,
        "nvmlDeviceGetClockInfo": lambda handle, clock: 1410,
        "nvmlDeviceGetPowerUsage": lambda handle: 699_500,
        "nvmlDeviceGetTemperature": lambda *_: refuse(nvml.NVML_ERROR_NOT_SUPPORTED),
        "nvmlDeviceGetCurrentClocksEventReasons": lambda handle: (
            nvml.nvmlClocksEventReasonSwPowerCap | nvml.nvmlClocksEventReasonHwThermalSlowdown
        ),
        "nvmlDeviceGetTotalEccErrors": lambda handle, kind, counter: totals[kind],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(nvml, name, answer)
    sensors = health.open_sensors(GPU)
    totals[nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED] += 1
    throttle = ["power cap", "hardware thermal"]
    assert sensors.read() == Health(0, 1410, 699.5, None, throttle, 0, 1, [13, 48])
    assert sensors.read() == Health(0, 1410, 699.5, None, throttle, 0, 0, [])
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert health.open_sensors(GPU).read() == Health()


def test_amd_sensors(tmp_path, monkeypatch):
    monkeypatch.setattr(hip, "PCI_DEVICES", tmp_path)
    assert health.AmdSensors("card").read() == Health()
    meters = {"freq1_input": 21 * 10**8, "power1_average": 61 * 10**7, "temp2_input": 81000}
    write(tmp_path / "card/hwmon/hwmon3", meters | {"temp3_input": 60000})
    write(tmp_path / "card/ras", {"umc_err_count": "ue: 1\nce: 4", "gfx_err_count": "ue: 0\nce: 0"})
    sensors = health.AmdSensors("card")
    write(tmp_path / "card/ras", {"umc_err_count": "ue: 1\nce: 6", "gfx_err_count": "ue: 1\nce: 0"})
    assert sensors.read() == Health(0, 2100, 610, 81, None, 2, 1, None)


def test_cpu_sensors(tmp_path, monkeypatch):
    def files(count):
        return {
            "devices/system/edac/mc/mc0/ce_count": 3 * count,
            "devices/system/edac/mc/mc0/ue_count": 7,
            "devices/system/cpu/cpu0/thermal_throttle/core_throttle_count": count,
            "devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 2_600_000,
            "class/powercap/intel-rapl:0/name": "package-0",
            "class/powercap/intel-rapl:0/energy_uj": 10**6 * count,
        }

    monkeypatch.setattr(health, "SYSFS", tmp_path)
    write(tmp_path, files(1))
    sensors = health.CpuSensors()
    write(tmp_path, files(2))
    read = sensors.read()
    assert (read.clock_mhz, read.throttle) == (2600, ["hardware thermal"]) and read.power_w > 0
    assert (read.ecc_corrected, read.ecc_uncorrected) == (3, 0)
