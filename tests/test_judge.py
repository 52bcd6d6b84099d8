"""No faulty kernel passes, and no honest one fails."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from judging import all_sets, case_of, findings, first_fault, load_kernels

import pipeline
from pipeline.devices.cpu import CpuDevice
from pipeline.engine.execution.buffers import Buffers
from pipeline.numerics.codec import decode
from pipeline.numerics.storage import Stored
from pipeline.numerics.timed_set import timed_set

KERNELS = Path(__file__).parent / "kernels"

# What each fault's reason must say, at 24x40x200 in bf16.
FAULTS = {
    "drops_last_k": "signs inputs",
    "drops_one_term_of_one_element": "row 23, column 39",
    "sums_in_bf16": "accumulator",
    "sums_in_fp16": "accumulator",
    "splits_k_with_bf16_partials": "accumulator",
    "truncates_output": "rounding",
    "wrong_last_row": "the last row",
    "wrong_tile": "one tile: rows 4-7, columns 8-15",
    "one_element_two_ulps_off": "1 of 960 elements",
    "one_element_zero": "left at zero",
    "one_nan": "row 3, column 5",
    "writes_zeros": "left at zero",
    "does_nothing": "never written",
    "skips_last_column": "the last column; never written",
    "adds_to_output": "960 of 960 elements",
    "writes_past_the_end": "2 bytes past the end of D",
    "writes_before_the_start": "2 bytes before the start of D",
    "changes_an_input": "changed its inputs",
    "stores_result_by_address": "are wrong",
    "stores_result_by_sample": "are wrong",
    "idles_after_the_checks": "on the timed inputs",
    "wrong_now_and_then": "on the timed inputs",
    "reads_past_the_end": "reads past the end of B",
    "leaves_it_to_a_thread": "outlives the call",
    # Its thread may write before the outputs are hashed, after that, or after they are read.
    "leaves_it_to_a_pool": "outlives the call|never written",
}
HONEST = ["one_by_one", "backwards", "pairwise", "split_k", "new_order_each_time", "in_float64"]


def kernels(file, *names):
    return f"kernel=[{','.join(f'{KERNELS / file}:{name}' for name in names)}]"


def row_of(ran, name):
    (row,) = (row for row in ran.rows if row["backend"].endswith(f":{name}"))
    return row


@pytest.fixture(scope="module")
def faulty(module_cli):
    return module_cli("hw=cpu", "shape=24x40x200", kernels("faulty.py", *FAULTS))


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_wrong_and_has_no_speed(faulty, name):
    row = row_of(faulty, name)
    assert row["status"] == "wrong"
    assert FAULTS[name] and re.search(FAULTS[name], row["reason"])
    assert row["bound_used"] is None or row["bound_used"] > 1
    assert [row[field] for field in ("time_us", "tflops", "gbps", "speedup")] == [None] * 4


def test_the_baseline_is_not_blamed_for_them(faulty):
    assert (faulty.status, faulty.row("numpy")["status"]) == (1, "ok")


def test_a_failure_is_mapped_and_its_tensors_are_kept(faulty):
    row = row_of(faulty, "wrong_last_row")
    failure = row["failure"]
    assert not np.any(failure["map"][:-1]) and np.any(failure["map"][-1])
    a, b, d = (np.load(faulty.out / row["kept_tensors"] / f"{name}.npy") for name in "abd")
    a, b, d = ((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for x in (a, b, d))
    example = failure["examples"][0]
    at = example["row"], example["col"]
    assert float(example["expected"]) == (a.reshape(24, 200) @ b.reshape(40, 200).T)[at]
    assert float(example["actual"]) == d.reshape(24, 40)[at]


def test_the_printed_command_reproduces_a_failure(cli):
    folder = cli.folder / "it's ${odd}, $(no) folder"
    folder.mkdir()
    (folder / "my kernel.py").write_bytes((KERNELS / "faulty.py").read_bytes())
    options = ["dtype=fp16", "dtype.d=fp32", "shape=9x20x33", "layout=tn", "lda=16", "seed=5"]
    first = cli("hw=cpu", *options, f"kernel={folder}/my kernel.py:wrong_last_row").row("my kernel")
    command = first["reproduce"].replace("python", shlex.quote(sys.executable), 1) + " out=again"
    again = subprocess.run(command, shell=True, cwd=cli.folder, env=cli.environment())
    assert again.returncode == 1
    repeated = cli("stage=report", "out=again").row("my kernel")
    assert (repeated["case"], repeated["failure"]) == (first["case"], first["failure"])


@pytest.mark.parametrize("shape", ["4x6x8", "8x8x65536"])
def test_arithmetic_faults_show_from_tiny_sizes_to_long_sums(shape):
    names = ["drops_last_k", "sums_in_bf16", "sums_in_fp16", "splits_k_with_bf16_partials"]
    names += ["truncates_output", "one_element_two_ulps_off", "one_element_zero"]
    faults, case = load_kernels("faulty"), case_of("bf16", shape)
    assert [name for name in names if not first_fault(faults[name], case)] == []


@pytest.mark.parametrize(
    ("name", "dtype", "shapes"),
    [
        ("rounds_inputs_to_tf32", "fp32", ["1x1x1", "8x8x65536"]),
        ("computes_fp64_in_fp32", "fp64", ["1x1x1", "8x8x4096"]),
        ("swaps_neighbouring_scales", "mxfp8", ["8x8x64", "8x8x8192"]),
    ],
)
def test_faults_of_one_dtype(name, dtype, shapes):
    for shape in shapes:
        assert "are wrong" in first_fault(load_kernels("faulty")[name], case_of(dtype, shape))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("wrong_second_batch", "shape=32x32x64 batch=2", "only batch 1"),
        ("writes_into_padding", "shape=17x17x17 ldd=24", "padding of D"),
        ("ignores_leading_dimension", "shape=32x64x8 lda=64 ldb=64", "are wrong"),
        ("idles_after_the_checks", "shape=17x17x17 timing=single", "timed inputs"),
        ("wrong_now_and_then", "shape=17x17x17 timing=sustained", "timed inputs"),
    ],
)
def test_faults_that_need_their_own_problem(cli, name, options, words):
    ran = cli("hw=cpu", *options.split(), kernels("faulty.py", name))
    rows = [row for row in ran.rows if row["backend"] == "faulty"]
    assert rows and all(row["status"] == "wrong" and words in row["reason"] for row in rows)


def test_a_read_past_an_input_shows_though_its_value_is_thrown_away(cli):
    reasons = {
        "loads_one_too_many_of_a": "it reads past the end of A",
        "loads_the_next_column_of_b": "it reads past the end of B",
    }
    honest = ["only_prefetches", "relies_on_alignment", "waits_for_its_own_thread"]
    ran = cli("hw=cpu", "dtype=fp32", "shape=33x35x37", kernels("stray_reads.c", *reasons, *honest))
    assert [row_of(ran, name)["status"] for name in honest] == ["ok"] * 3
    assert {name: row_of(ran, name)["reason"].partition(".")[0] for name in reasons} == reasons


@pytest.mark.parametrize("dtype", ["bf16", "fp32", "fp64", "fp8_block_fnuz", "mxfp8", "nvfp4"])
def test_what_lies_on_either_side_of_an_input_is_nan_in_its_format(dtype):
    case = case_of(dtype, "3x5x37", beta=1)
    buffers = Buffers(device := CpuDevice(), case.problem, 1, 1)
    buffers.load(timed_set(case), everywhere=False)
    for role, tensor in case.problem.inputs.items():
        start = buffers.address(role, 0)
        for address in (start - 1024, start + tensor.stored_bytes):
            codes = Stored.of_bytes(tensor, device.download(address, 1024)).flat
            values = decode(codes, tensor.format)
            assert (values == 6 if tensor.format == "e2m1" else np.isnan(values)).all()


def test_a_kernel_that_turns_flushing_on_answers_for_it_alone():
    torch = pytest.importorskip("torch")

    def flushing(a, b):
        torch.set_flush_denormal(True)
        return a @ b

    job = {"shape": "8x8x8", "dtype": "fp32", "hw": "cpu"}
    with pytest.raises(AssertionError, match="flush_subnormals"):
        pipeline.check(flushing, **job)
    pipeline.check(flushing, precision="flush_subnormals", **job)
    assert np.float32(1e-38) / np.float32(4)
    torch.set_flush_denormal(True)
    try:
        pipeline.check(lambda a, b: a @ b, **job)
        assert not np.float32(1e-38) / np.float32(4)
    finally:
        torch.set_flush_denormal(False)


def test_zeros_do_not_pass_for_a_product_of_tiny_inputs(cli):
    rng = np.random.default_rng(0)
    np.savez(
        cli.folder / "tiny.npz", a=rng.normal(0, 1e-3, (64, 64)), b=rng.normal(0, 1e-3, (64, 64))
    )
    (cli.folder / "flush.py").write_text(
        "def gemm(a, b, d):\n"
        "    d[...] = a.astype('f4') @ b.astype('f4') * (abs(a.astype('f4')).max() > 0.1)\n"
    )
    row = cli("hw=cpu", "inputs=tiny.npz", "kernel=flush.py").row("flush")
    assert (row["status"], row["failure"]["input_set"]) == ("wrong", "timed")


def test_operands_too_large_to_quantise_are_refused_and_no_kernel_is_blamed(cli):
    np.savez(cli.folder / "huge.npz", a=np.full((8, 32), 1e300), b=np.ones((32, 8)))
    ran = cli("hw=cpu", "dtype=fp8", "inputs=huge.npz", "backend=numpy")
    assert ran.status == 2 and "a has values beyond the range of fp32" in ran.stderr


def test_a_wrong_row_is_named_whole_though_its_end_is_right_by_chance():
    def gemm(a, b, d):
        d[...] = a @ b
        d[-1, :-1] += 1

    assert next(findings(gemm, case_of("fp32", "24x40x8"))).failure.hint == "the last row"


def test_a_wrong_output_is_over_its_bound_or_has_none():
    def gemm(a, b, d):
        d[...] = a @ b + 0.01

    found = list(findings(gemm, case_of("fp32", "9x9x9")))
    assert found[0].reason and found[-1].reason
    assert found[0].bound_used is None and found[-1].bound_used > 100


def test_no_timed_launch_repeats_inputs_that_a_cache_could_know(cli):
    (cli.folder / "cache.py").write_text(
        "seen = set()\n"
        "def gemm(a, b, d):\n"
        "    key = a.tobytes() + b.tobytes()\n"
        "    is_exact_set = (a == a.round()).all() or (a == 0).mean() > 0.5\n"
        "    assert is_exact_set or key not in seen, 'a stored result would have served'\n"
        "    seen.add(key)\n"
        "    d[...] = a.astype('f4') @ b.astype('f4')\n"
    )
    row = cli("hw=cpu", "shape=16x16x64", "kernel=cache.py", "timing.turns=10").row("cache")
    assert (row["status"], row["deterministic"]) == ("ok", True)
    assert row["launches_checked"] == row["launches_timed"] >= 10


def test_a_time_under_the_compute_limit_is_wrong(cli):
    ran = cli(
        "hw=cpu", "dtype=fp32", "shape=64x64x64", "backend=numpy", "+hw.peak_tflops.fp32=1e-7"
    )
    assert ran.row("numpy")["status"] == "wrong"
    assert "highest clock" in ran.row("numpy")["reason"]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_honest_kernels_pass_from_tiny_sizes_to_long_sums(dtype):
    honest = load_kernels("honest")
    names = HONEST if dtype == "fp32" else [*HONEST, "truncating"]
    for shape in ("1x1x1", "3x2x5", "17x17x17", "20x24x1000", "3x4x65536"):
        case = case_of(dtype, shape)
        sets = [*all_sets(case), timed_set(case_of(dtype, shape, "uniform"))]
        for name in names:
            for found in findings(honest[name], case, sets=lambda *_, sets=sets: sets):
                assert found.reason is None and found.bound_used < 0.6, (name, shape)


def test_repeated_runs_are_compared_bit_for_bit(cli):
    names = ("split_k", "new_order_each_time")
    ran = cli("hw=cpu", "dtype=fp32", "shape=8x8x500", kernels("honest.py", *names))
    assert [row_of(ran, name)["deterministic"] for name in names] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("honest", "ok"),
        ("honest_on_the_default_stream", "ok"),
        ("honest_and_waits", "ok"),
        ("honest_fork_and_join", "ok"),
        ("side_stream_only", "wrong"),
        ("forks_and_never_joins", "wrong"),
        ("starts_early", "wrong"),
        ("writes_past_the_end", "wrong"),
        ("changes_an_input", "wrong"),
        ("illegal_access", "crashed"),
        ("never_ends", "timeout"),
    ],
)
def test_gpu_kernels(cli, name, status):
    limit = ["timeout_s=3"] * (status == "timeout")
    ran = cli("dtype=fp32", "shape=512x512x512", kernels("faulty.cu", name), *limit)
    assert (ran.row("faulty")["status"], ran.row("cublaslt")["status"]) == (status, "ok"), (
        ran.output
    )
    if status == "ok":
        assert ran.row("faulty")["launches_checked"] == ran.row("faulty")["launches_timed"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        "dtype=bf16,fp16,fp32,tf32,fp64,int8,fp8,fp8_block,mxfp8,mxfp4,nvfp4",
        "dtype=fp16,fp8 dtype.d=fp16 epilogue=bias_relu alpha=2 beta=1",
    ],
)
def test_gpu_libraries_pass_at_the_ends_of_every_format(cli, options):
    job = ["shape=144x256x512", "backend=[hopper,torch]", "tune.search=first", "timing.turns=1"]
    ran = cli("-m", *job, *options.split())
    assert {row["status"] for row in ran.rows} <= {"ok", "unsupported"}, ran.output
    assert {row["backend"] for row in ran.rows if row["status"] == "ok"} >= {"cublaslt", "hopper"}
