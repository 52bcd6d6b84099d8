"""The `hip` backend from the command line: emulated, and as a GPU library on a mock HIP runtime."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from pipeline import KERNELS
from pipeline.compiler.cache import build_library
from pipeline.devices import hip
from pipeline.devices.base import State
from pipeline.records.results import read_results

TESTS = Path(__file__).parent
HEADERS_ONLY_ROCM = TESTS.parent / ".venv" / "rocm"
EMULATED = ("hw=cpu", "backend=hip", "shape=130x200x300")


def hip_rows(ran):
    assert ran.status == 0, ran.output
    return [row for row in ran.rows if row["backend"] == "hip"]


@pytest.mark.parametrize(
    ("arch", "dtypes", "layout"),
    [
        ("gfx942", "bf16,fp8_block_fnuz", "tn"),
        ("gfx950", "bf16,fp8_block,mxfp8,mxfp4", "nt"),
        ("gfx1201", "bf16,fp8_block", "tn"),
    ],
)
def test_emulated_kernels_pass_the_validator_and_have_no_speed(cli, arch, dtypes, layout):
    ran = cli("-m", *EMULATED, f"backend.hip.emulate={arch}", f"dtype={dtypes}", f"layout={layout}")
    rows = hip_rows(ran)
    assert [(row["dtype"], row["status"]) for row in rows] == [(d, "ok") for d in dtypes.split(",")]
    for row in rows:
        assert row["simulated"] and row["time_us"] is row["tflops"] is row["speedup"] is None
        assert row["route"].startswith(arch) and "not run on AMD hardware" in row["route"]
    assert "emulated on the CPU" in ran.stdout


def test_quantised_weights_are_refused_with_a_reason(cli):
    rows = hip_rows(cli("-m", *EMULATED, "dtype=w4a16_zp,mxfp4_a16,w8a8"))
    assert [row["status"] for row in rows] == 3 * ["unsupported"]
    assert all("no kernel for weight-only" in row["reason"] for row in rows)


def test_split_k_persistent_padding_and_gelu_together(cli):
    variant = "64x64_splitk2_persistent"
    options = ("dtype=mxfp4", "lda=310", "ldb=320", "ldd=203", "beta=2", "epilogue=bias_gelu")
    (row,) = hip_rows(cli(*EMULATED, *options, f"variant={variant}"))
    assert (row["status"], row["variant"]) == ("ok", variant)


def test_an_absent_card_is_a_short_error(cli, mock_card):
    environment = mock_card("", "gfx942")
    del environment["MOCK_HIP_NAME"]
    ran = cli("hw=mi300x", env=environment)
    assert ran.status == 2 and "No AMD GPU was found" in ran.stderr


@pytest.fixture(scope="module")
def mock_rocm(tmp_path_factory):
    if not (HEADERS_ONLY_ROCM.is_dir() and shutil.which("clang++-22")):
        pytest.skip("needs clang 22 and HIP's headers: run .ci/install-amd")
    rocm = tmp_path_factory.mktemp("rocm")
    for part in HEADERS_ONLY_ROCM.iterdir():
        (rocm / part.name).symlink_to(part)
    machine = [KERNELS / "amd" / "emulator" / name for name in ("machine.cpp", "instructions.cpp")]
    flags = [f"-I{TESTS / 'amd'}", f"-I{HEADERS_ONLY_ROCM / 'include'}", "-D__HIP_PLATFORM_AMD__"]
    runtime = build_library([TESTS / "amd" / "mock_hip.cpp", *machine], "", [*flags, "-Wno-psabi"])
    (rocm / "lib").mkdir()
    for name in (hip.LIBRARY, hip.ROCTX_LIBRARY):
        (rocm / "lib" / name).symlink_to(runtime.path)
    return rocm


@pytest.fixture
def mock_card(mock_rocm, tmp_path):
    backend = yaml.safe_load((TESTS.parent / "conf" / "backend" / "hip.yaml").read_text())
    target = backend["targets"]["cpu"]
    sources = [path for pattern in target["sources"] for path in sorted(KERNELS.glob(pattern))]
    return lambda name, arch: {
        "ROCM_PATH": str(mock_rocm),
        "MOCK_HIP_NAME": name,
        "MOCK_HIP_ARCH": arch,
        "MOCK_HIP_EMULATOR": str(build_library(sources, "", target["flags"]).path),
        "MOCK_HIP_LOG": str(tmp_path / "calls.txt"),
        "CUDA_VISIBLE_DEVICES": "",
    }


RADEON = ("AMD Radeon RX 9070 XT", "gfx1201")
FEW_LAUNCHES = ("timing=single", "timing.warmup=1", "timing.repeats=2")


def test_a_card_is_found_and_its_library_is_built_launched_and_checked(cli, mock_card):
    environment = mock_card(*RADEON)
    options = ("dtype=fp8_block", "shape=40x70x300", "layout=tn", "variant=64x64_splitk2")
    (row,) = hip_rows(cli(*options, *FEW_LAUNCHES, env=environment))
    assert (row["status"], row["hw"], row["device"]) == ("ok", "rx9070xt", RADEON[0])
    assert (row["environment"]["arch"], row["environment"]["hip"]) == ("gfx1201", "7.1")
    assert row["peak_tflops"] == 389 and row["time_us"] > 0
    assert "v_wmma_f32_16x16x16_fp8_fp8" in row["route"] and "emulated" in row["route"]

    calls = Path(environment["MOCK_HIP_LOG"]).read_text().splitlines()
    assert calls[0] == "pause 0" and calls.count("push hip") == calls.count("pop") > 0
    timed_launch = ["resume 0", "push hip", "launch", "launch", "pop", "pause 0"]  # two kernels
    assert calls[calls.index("resume 0") :] == timed_launch * 2


SAME_REFERENCES = """
import numpy as np
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.checking.gpu_reference import GpuReference
from pipeline.numerics.reference import cpu_reference
from pipeline.numerics.timed_set import timed_set
from pipeline.problem import Case, Request, make_problem
from pipeline.workloads.presets import dtype_of

on_gpu = GpuReference(open_device(DeviceRequest("hip")))
for dtype, reordered in [("w4a16", False), ("w4a16_zp", False), ("w8a16", True), ("w8a8", False)]:
    request = Request(3, 5, 200, 2, dtype=dtype, dtype_overrides=(("reordered", reordered),))
    inputs = timed_set(Case(make_problem(request, dtype_of(request))))
    for got, wanted in zip(on_gpu(inputs, False), cpu_reference(inputs, False), strict=True):
        np.testing.assert_allclose(got.sums, wanted.sums, atol=1e-9)
"""


def test_the_cards_reference_decodes_quantised_weights(mock_card):
    environment = os.environ | mock_card(*RADEON)
    command = [sys.executable, "-c", SAME_REFERENCES]
    subprocess.run(command, env=environment, cwd=TESTS.parent, check=True)


ROCPROFV3 = """#!/bin/sh
options="$*"
while [ "$1" != -- ]; do folder=$1; shift; done
shift
mkdir "$folder" && echo "$options" >"$folder/options" && MOCK_HIP_LOG=$folder/calls exec "$@"
"""


def test_rocprof_sees_one_launch(cli, mock_card):
    profiler = cli.folder / "rocprofv3"
    profiler.write_text(ROCPROFV3)
    profiler.chmod(0o755)
    environment = mock_card(*RADEON) | {"PATH": f"{cli.folder}:{os.environ['PATH']}"}
    ran = cli(
        "hw=amd", "shape=8x8x8", "variant=64x64", "profile=rocprof", *FEW_LAUNCHES, env=environment
    )
    with zipfile.ZipFile(ran.out / hip_rows(ran)[0]["artifacts"]["rocprof"]) as files:
        assert b"--kernel-trace --marker-trace" in files.read("options")
        calls = files.read("calls").decode().splitlines()
    assert calls[calls.index("resume 0") :] == ["resume 0", "push hip", "launch", "pop", "pause 0"]


def test_each_of_several_cards_gets_a_worker(cli, mock_card):
    environment = mock_card(*RADEON) | {"MOCK_HIP_CARDS": "2"}
    job = ("shape=8:64", "baseline=hip", "backend=hip", "tune.search=first", *FEW_LAUNCHES)
    first, second = "ffff:c1:00.0", "ffff:c2:00.0"
    everywhere = cli(*job, "device=all", env=environment).rows
    assert [(row["device_id"], row["status"]) for row in everywhere] == [
        *[(first, "ok")] * 4,
        *[(second, "ok")] * 4,
    ]
    shared = cli(*job, "device=[0,1]", "split=true", env=environment).rows
    assert {row["m"]: row["device_id"] for row in shared} == {
        8: first,
        16: second,
        32: first,
        64: second,
    }
    assert "0 to 1" in cli(*job, "device=2", env=environment).stderr


def test_a_users_hip_file_is_compiled_and_judged(cli, mock_card):
    (cli.folder / "idle.hip").write_text(
        "#include <hip/hip_runtime.h>\n"
        "__global__ void unused(float* d) { d[threadIdx.x] = sqrtf(blockIdx.x); }\n"
        'extern "C" int gemm(...) { return 0; }\n'
    )
    card = mock_card("AMD Instinct MI300X", "gfx942:sramecc+:xnack-")
    ran = cli("hw=mi300x", "kernel=idle.hip", "shape=16x16x16", *FEW_LAUNCHES, env=card)
    assert ran.status == 1, ran.output
    assert (ran.row("idle")["status"], ran.row("idle")["environment"]["arch"]) == (
        "wrong",
        "gfx942",
    )


FLIPS_ON_THE_MOCK = """
#include <stdint.h>
using bf16 = uint16_t;
static float wide(bf16 code) { return __builtin_bit_cast(float, uint32_t(code) << 16); }
extern "C" int gemm(bf16* a, bf16* b, bf16* d, int64_t m, int64_t n, int64_t k, void* stream) {
    static int launches;
    for (int at = 0; at < m * n; ++at) {
        float sum = 0;
        for (int i = 0; i < k; ++i) sum += wide(a[at / n * k + i]) * wide(b[at % n * k + i]);
        const uint32_t bits = __builtin_bit_cast(uint32_t, sum);
        d[at] = sum != sum ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    if (++launches == 100) *d ^= 1;
    return 0;
}
"""


def test_a_burn_in_gives_each_card_a_verdict(cli, mock_card):
    (cli.folder / "flips.hip").write_text(FLIPS_ON_THE_MOCK)
    environment = mock_card(*RADEON) | {"MOCK_HIP_CARDS": "2"}
    job = ("shape=8x8x8", "baseline=hip", "kernel=flips.hip", "tune.search=first", *FEW_LAUNCHES)
    ran = cli(*job, "soak=1s", "soak_memory=2e-3", "device=all", env=environment)
    assert [row["mismatches"] for row in ran.rows] == [0, 1] * 2, ran.output
    assert all(row["soak"]["launches"] for row in ran.rows) and ran.status == 1
    assert ran.stdout.count(f"({RADEON[0]}): failed") == 2 and "could not read" in ran.stdout


def test_the_card_owners_command(cli, mock_card):
    few = ["dtype=bf16", "layout=nt", "variant=64x64", "shape=17x17x17", "tracking=off"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.amd_check", "check", *few],
        cwd=cli.folder,
        env=cli.environment(mock_card(*RADEON)),
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(
        "hip: 1 right, 0 failed, 0 not run\nf16 probe: 0 differences, 0 unpredicted\nPASSED\n"
    ), done.stdout + done.stderr
    assert read_results(cli.folder / "check" / "probe")[0].elements == 512 * 16 * 8


def test_telemetry_comes_from_hwmon(tmp_path, monkeypatch):
    monkeypatch.setattr(hip, "PCI_DEVICES", tmp_path)
    assert hip.Amd("0000:c1:00.0").state() is None
    sensors = tmp_path / "0000:c1:00.0" / "hwmon" / "hwmon3"
    sensors.mkdir(parents=True)
    for name, value in {"freq1_input": 2.1e9, "power1_average": 61e7, "power1_cap": 75e7}.items():
        (sensors / name).write_text(f"{value:.0f}\n")
    card = hip.Amd("0000:c1:00.0")
    assert (card.state(), card.versions) == (State(2100, 610.0), {"power_limit_w": "750"})
