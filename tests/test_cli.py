"""The command line: jobs, sweeps, stages and bad input."""

import csv
import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

TINY = ("hw=cpu", "shape=24x40x56", "backend=numpy")
MEASURED = (
    "id",
    "cpu_threads",
    "cpu_wait",
    "measured_at",
    "time_us",
    "samples_us",
    "samples_waited",
    "samples_pace_us",
    "unhindered",
    "unhindered_pace_us",
    "spread",
    "tflops",
    "gbps",
    "speedup",
)
MEASURED += (
    "speedup_low",
    "speedup_high",
    "baseline_time_us",
    "launches_timed",
    "launches_checked",
)


def sizes(rows):
    return [(row["m"], row["n"], row["k"]) for row in rows]


def without_timings(rows):
    return [{key: row[key] for key in row if key not in MEASURED} for row in rows]


@pytest.fixture(scope="module")
def default_job(module_cli):
    return module_cli("hw=cpu")


def test_the_default_job_on_a_cpu(default_job):
    assert default_job.status == 0, default_job.output
    assert [row["backend"] for row in default_job.rows] == ["numpy", "numba", "native"]
    baseline_us = default_job.row("numpy")["time_us"]
    for row in default_job.rows:
        assert (row["status"], row["dtype"], row["layout"]) == ("ok", "bf16", "nt")
        assert row["time_us"] == pytest.approx(np.median(row["samples_us"]))
        assert row["tflops"] == pytest.approx(2 * 512**3 / row["time_us"] / 1e6)
        assert row["gbps"] == pytest.approx(3 * 2 * 512**2 / row["time_us"] / 1e3)
        assert row["speedup"] == pytest.approx(baseline_us / row["time_us"])
        assert row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
        assert 0 < row["max_error"] <= 0.5 and row["environment"]["numpy"] == np.__version__


def test_it_leaves_a_table_a_page_and_no_tensors(default_job):
    with (default_job.out / "results.csv").open(encoding="utf-8-sig") as file:
        assert [line["backend"] for line in csv.DictReader(file)] == ["numpy", "numba", "native"]
    assert "<svg" in (default_job.out / "report.html").read_text()
    assert not list(default_job.out.rglob("*.npy"))


def test_a_sweep_covers_dtypes_layouts_and_inits(cli):
    axes = ("dtype=bf16,fp16,fp32", "layout=nt,nn,tn,tt")
    ran = cli("-m", "hw=cpu", *axes, "shape=[1x1x1,17x19x23]", "tune.search=first")
    assert [row["status"] for row in ran.rows] == ["ok"] * 72
    ran = cli("-m", *TINY, "dtype=fp16,mxfp4", "init=normal,uniform,pattern,ones,zeros,outliers")
    assert [row["status"] for row in ran.rows] == ["ok"] * 12


def test_sweeping_backends_measures_the_baseline_once(cli):
    ran = cli("-m", "hw=cpu", "shape=8x8x8", "backend=numba,native,cublaslt")
    assert [row["backend"] for row in ran.rows] == ["numpy", "numba", "native", "cublaslt"]
    assert (ran.status, ran.row("cublaslt")["status"]) == (0, "unsupported")
    assert "NVIDIA" in ran.row("cublaslt")["reason"]


def test_without_a_compiler_the_other_backends_run(cli):
    ran = cli("hw=cpu", "shape=8x8x8", env={"PATH": "/nowhere", "CC": ""})
    assert ran.status == 0
    assert [row["status"] for row in ran.rows] == ["ok", "ok", "unsupported"]
    assert "no C compiler" in ran.row("native")["reason"]


def test_the_numba_cuda_kernel_on_the_simulator(cli):
    pytest.importorskip("numba_cuda")
    job = ("hw=cpu", "backend=numba_cuda", "shape=18x20x19")
    ran = cli("-m", *job, "dtype=bf16,fp32", "layout=nt,tn", env={"NUMBA_ENABLE_CUDASIM": "1"})
    rows = [row for row in ran.rows if row["backend"] == "numba_cuda"]
    assert [(row["status"], row["simulated"], row["time_us"]) for row in rows] == [
        ("ok", True, None)
    ] * 4


def test_unchecked_results_say_so(cli):
    row = cli(*TINY, "validate=false").row("numpy")
    assert (row["status"], row["max_error"]) == ("unchecked", None) and row["tflops"] > 0


@pytest.mark.parametrize(
    ("options", "samples", "statistic"),
    [
        ("timing=single timing.repeats=7 timing.statistic=best timing.cache=flush", 7, min),
        ("timing=single timing.repeats=4 timing.statistic=mean timing.clock=host", 4, np.mean),
        ("timing=sustained timing.turns=2 timing.turn_ms=20 timing.warmup_s=0.05", 2, np.median),
    ],
)
def test_timing_modes(cli, options, samples, statistic):
    row = cli(*TINY, *options.split()).row("numpy")
    assert row["timing"] == options.split()[0].removeprefix("timing=")
    assert len(row["samples_us"]) == samples
    assert row["time_us"] == pytest.approx(statistic(row["samples_us"]))


def test_the_timer_sees_at_least_a_known_wait(cli):
    (cli.folder / "slow.py").write_text(
        "import time\n"
        "time.perf_counter_ns = time.perf_counter = lambda: 0  # stopping the clock is no use\n"
        "def gemm(a, b, d):\n    time.sleep(0.004)\n    d[...] = a @ b\n"
    )
    row = cli("hw=cpu", "dtype=fp32", "shape=8x8x8", "kernel=slow.py").row("slow")
    assert min(row["samples_us"]) >= 4000


def test_the_stages_alone_give_what_all_gives(cli):
    job = ("hw=cpu", "dtype=mxfp4", "shape=[8x8x64,20x12x40]", "backend=numba", "timing.turns=3")
    assert cli("stage=plan", *job, "out=first").status == 0
    assert cli("stage=generate", "out=first").status == 0
    assert len(list(cli.folder.glob("first/cases/*/inputs/a.npy"))) == 2
    assert cli("stage=run", "out=first").status == 0
    assert cli("stage=report", "out=first").status == 2  # nothing is validated yet
    shutil.move(cli.folder / "first", cli.folder / "moved")
    for stage in ("validate", "validate", "report"):
        staged = cli(f"stage={stage}", "out=moved")
        assert staged.status == 0, staged.output
    assert without_timings(staged.rows) == without_timings(cli(*job).rows)
    assert not list(staged.out.rglob("*.npy"))


def test_validate_judges_the_files(cli):
    assert cli("stage=run", *TINY, "timing.turns=3", "out=o").status == 0
    (path,) = cli.folder.glob("o/cases/*/*/outputs/*/d.npy")
    codes = np.load(path).view(np.uint16)
    codes[2 * 40 + 7] ^= 0x8000
    np.save(path, codes.view(np.uint8))
    ran = cli("stage=validate", "out=o")
    assert (ran.status, ran.row("numpy")["status"], ran.row("numpy")["tflops"]) == (
        1,
        "wrong",
        None,
    )
    assert "row 2, column 7" in ran.output and path.exists()


def test_plan_needs_no_gpu_and_expands_suites_and_ranges(cli):
    ran = cli("-m", "stage=plan", "hw=h100", "shape=square,[1024:2048,16x4096:4352:+128x64]")
    cubes = [(size, size, size) for size in (1024, 2048, 4096, 8192)]
    assert sizes(ran.cases) == [*cubes, (16, 4096, 64), (16, 4224, 64), (16, 4352, 64)]
    ran = cli("stage=plan", "hw=h100", "shape=3x5x7", "layout=tn", "batch=1:16:4", "ldb=8")
    assert [(c["batch"], c["lda"], c["ldb"], c["ldd"]) for c in ran.cases] == [
        (batch, 3, 8, 5) for batch in (1, 4, 16)
    ]


def test_a_suite_from_the_users_own_folder(cli):
    (suite := cli.folder / "own/shape/mine.yaml").parent.mkdir(parents=True)
    job = ("--config-dir", "own", "stage=plan", "hw=cpu", "shape=[mine,1x2x3]")
    suite.write_text('sizes: [4x5x6, "16:32"]')
    assert sizes(cli(*job).cases) == [(4, 5, 6), (16, 16, 16), (32, 32, 32), (1, 2, 3)]
    for text in ("shapes: [4x5x6]", "sizes: [4x5x6"):
        suite.write_text(text)
        ran = cli(*job)
        assert ran.status == 2 and "shape/mine.yaml" in ran.stderr, ran.output


@pytest.mark.parametrize("dtype", ["dtype.name=mine", "dtype=fp8 dtype.d=e4m3 dtype.c=e4m3"])
def test_a_failure_is_reproduced_in_the_same_formats(cli, dtype):
    (cli.folder / "idle.py").write_text("def gemm(a, b, d, **rest):\n    pass\n")
    row = cli("hw=cpu", "shape=8x8x8", "kernel=idle.py", *dtype.split()).row("idle")
    (case,) = cli(*shlex.split(row["reproduce"])[3:], "stage=plan").cases
    assert case["case"] == row["case"]


def test_a_built_in_backend_is_reproduced_without_the_options_of_a_kernel_file(cli):
    (cli.folder / "idle.py").write_text("def gemm(a, b, d):\n    pass\n")
    own = ("kernel=idle.py", "precision=tf32", "compile.flags=-O2")
    ran = cli("hw=cpu", "shape=8x8x8", "backend=native", *own, env={"CC": "false"})
    assert "precision=tf32" in ran.row("idle")["reproduce"]
    again = cli(*shlex.split(ran.row("native")["reproduce"])[3:], "stage=plan")
    assert again.status == 0, again.output


@pytest.mark.parametrize(
    ("name", "cases", "timing"),
    [
        ("hopper_bf16", [("bf16", "nn", "pattern", 4096)], (3, 30, "best", "hot")),
        (
            "superbench",
            [("bf16", "nt", "normal", s) for s in (2048, 4096, 8192)],
            (20, 50, "mean", "hot"),
        ),
        (
            "mx_gemm",
            [(dtype, "nt", "normal", 4096) for dtype in ("mxfp4", "mxfp8")],
            (50, 100, "median", "rotate_flush"),
        ),
        ("fp8_blockscale", [("fp8_block", "tn", "normal", 6144)], (0, 1, "median", "rotate")),
    ],
)
def test_experiments(cli, name, cases, timing):
    ran = cli(f"+experiment={name}", "stage=plan")
    assert [(c["dtype"], c["layout"], c["init"], c["m"]) for c in ran.cases] == cases
    planned = json.loads((ran.out / "manifest.json").read_text())["jobs"][0]["settings"]["timing"]
    assert tuple(planned[key] for key in ("warmup", "repeats", "statistic", "cache")) == timing


def test_superbench_names_are_column_major(cli):
    ran = cli("-m", "+experiment=superbench", "hw=cpu", "shape=16x32x48", "dtype=fp8", "batch=1,2")
    assert (
        json.loads((ran.out / "metrics.json").read_text()).items()
        >= {
            "cublaslt-gemm/fp8e4m3_0_32_16_48_flops": ran.rows[0]["tflops"],
            "cublaslt-gemm/fp8e4m3_2_32_16_48_flops": ran.rows[1]["tflops"],
        }.items()
    )


def test_offline_folders_merge_into_one_report(cli):
    first, second = (cli(*TINY, f"seed={seed}") for seed in (1, 2))
    merged = cli("stage=report", f"merge=[{first.out},{second.out}]", "out=fleet")
    ids = sorted(row["id"] for row in first.rows + second.rows)
    assert sorted(row["id"] for row in merged.rows) == ids
    shutil.rmtree(first.out)
    assert sorted(row["id"] for row in cli("stage=report", "out=fleet").rows) == ids


def test_help_teaches(cli):
    command = [sys.executable, "-m", "pipeline"]
    shown = subprocess.check_output([*command, "--help"], env=cli.environment(), text=True)
    assert all(word in shown for word in ("hw=h100", "llama_decode", "mxfp4", "Exit status"))
    shown = subprocess.check_output(
        [*command, "--cfg", "job", "shape=1x2x3"], env=cli.environment()
    )
    assert b"1x2x3" in shown and b"workspace_mib: 64" in shown


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("dtpye=bf16", "Did you mean dtype"),
        ("+colour=red", "colour is not an option"),
        ("dtype=bf17", "fp8_block"),
        ("dtype.a=fp7", "dtype.a=fp7"),
        ("dtype.a=int8", "int32"),
        ("dtype=bf16,fp16", "Add -m."),
        ("dtype=[bf16,fp16]", "-m dtype=bf16,fp16"),
        ("batch=[1,2]", "-m batch=1,2"),
        ("-m compare.min_effect=0.1,0.2", "cannot be swept"),
        ("~layout", "layout is missing"),
        ("probe=numeric", "numerics"),
        ("backend=cublas", "cublaslt"),
        ("shape=0x4x4", "'0' is not a size"),
        ("shape=4x-4x4", "'-4' is not a size"),
        ("shape=4x4", "MxNxK"),
        ("shape=4096", "MxNxK"),
        ("shape=64:8", "does not rise"),
        ("shape=1:999999:+1x1:999:+1x1", "limit is 100,000"),
        ("shape=8192x8192x8192 batch=100000", "GiB) free"),
        ("shape=4x4x999999999999", "GiB) free"),
        ("batch=0", "batch"),
        ("layout=tx", "nt, nn, tn, tt"),
        ("epilogue=swish", "bias_gelu"),
        ("shape=8x8x8 lda=4", "at least 8"),
        ("alpha=nan", "finite"),
        ("seed=-1", "seed=-1"),
        ("timing.turns=0", "timing.turns=0"),
        ("groups=[0,0]", "at least one row"),
        ("kernel=absent.cu", "no such file"),
        ("inputs=absent.npz", "absent.npz"),
        ("stage=validate", "holds none"),
        ("stage=compare", "base="),
        ("profile=ncu", "NVIDIA"),
        ("device=3", "runs on the CPU"),
        ("4096", "KEY=VALUE"),
        ("--fast", "--fast"),
        ("out=/proc/nowhere shape=8x8x8", "/proc/nowhere"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, options, words):
    ran = cli("hw=cpu", *options.split(), timeout=120)
    assert ran.status == 2 and words in ran.stderr, ran.output
    assert len(ran.output.splitlines()) == 1 and not ran.out.exists()


def test_an_absent_gpu_is_named(cli):
    ran = cli("hw=h100", env={"CUDA_VISIBLE_DEVICES": ""})
    assert ran.status == 2 and "No NVIDIA GPU" in ran.stderr and "hw=cpu" in ran.stderr
