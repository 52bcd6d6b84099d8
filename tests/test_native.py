"""The native CPU kernel: through the command line, and directly for what the validator cannot
hold, such as NaN."""

import ctypes
import os
import random
import shutil

import ml_dtypes
import numpy as np
import pytest
import yaml
from waiting import wait_until

import pipeline
from pipeline import KERNELS
from pipeline.api.keywords import sweep
from pipeline.backends.base import Arguments
from pipeline.backends.library import LibraryBackend
from pipeline.compiler.cache import build_library
from pipeline.errors import Unsupported
from pipeline.planning import lineup
from pipeline.problem import Dtype, Request, Role, make_problem
from pipeline.settings import Hardware

CONF = KERNELS.parent / "conf"
# 4-bit integer weights have their own kernel, and their own tests.
DTYPES = sorted(path.stem for path in CONF.glob("dtype/*.yaml"))
VARIANTS = ("avx512", "avx2", "portable")
LAYOUTS = ("nt", "nn", "tn", "tt")
EPILOGUES = ("none", "bias", "relu", "gelu", "bias_relu", "bias_gelu")
TYPES = {
    "fp64": np.float64,
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "int8": np.int8,
    "int32": np.int32,
}
GUARD_BYTES = 4096


@pytest.fixture(scope="module")
def library():
    target = yaml.safe_load((CONF / "backend/native.yaml").read_text())["targets"]["cpu"]
    sources = sorted(KERNELS.glob(*target["sources"]))
    return ctypes.CDLL(str(build_library(sources, os.uname().machine, target["flags"]).path))


@pytest.fixture(params=VARIANTS)
def variant(request, library):
    backend = LibraryBackend(library, {"search": "exhaustive"})
    if request.param not in backend.variants(plain_problem(1, 1, 1)):
        pytest.skip(f"this processor cannot run {request.param}")
    return request.param


def plain_problem(m, n, k, a="fp32", b="fp32", d="fp32", accumulator="fp32", **request):
    return make_problem(Request(m, n, k, **request), Dtype("", a, b, d, accumulator=accumulator))


def multiply(library, variant, a, b, d="fp32", accumulator="fp32", threads=1, **request):
    """Row-major arrays in their own formats. The workspace starts as NaNs, between guards."""
    formats = [next(key for key, each in TYPES.items() if x.dtype == each) for x in (a, b)]
    sizes = (len(a), b.shape[1], len(b))
    problem = plain_problem(*sizes, *formats, d, accumulator, layout="nn", **request)
    plan = LibraryBackend(library, {"threads": threads}).plan(problem, variant)
    out = np.empty(sizes[:2], TYPES[d])
    guarded = np.full(plan.workspace_bytes + 2 * GUARD_BYTES, 0xFF, np.uint8)
    data = {Role.A: a.ctypes.data, Role.B: b.ctypes.data, Role.D: out.ctypes.data}
    plan.bind(Arguments(data, guarded.ctypes.data + GUARD_BYTES, 0))()
    assert (guarded[:GUARD_BYTES] == 0xFF).all() and (guarded[-GUARD_BYTES:] == 0xFF).all()
    return out


def assert_all_right(cli, count, *arguments):
    ran = cli(
        "-m", "hw=cpu", "backend=native", "baseline=native", "timing.turn_ms=0.01", *arguments
    )
    assert ran.status == 0, ran.output
    assert [row["status"] for row in ran.rows] == ["ok"] * count, ran.output
    return ran.rows


def test_every_dtype_in_every_layout_on_every_path(tmp_path, variant):
    """The shapes are unpacked, thin and general, and all end within a vector and a step of K."""
    sizes = ((3, 70, 531), (133, 2, 40), (9, 141, 530), (67, 81, 135))
    seeded = random.Random(0)
    lines = ["dtype,m,n,k,layout,epilogue,alpha,beta"]
    for dtype in DTYPES:
        for size, layout in zip(sizes, seeded.sample(LAYOUTS, 4), strict=True):
            epilogue = seeded.choice(("none", "bias_relu") if dtype == "int8" else EPILOGUES)
            scalars = seeded.choice(((1, 0), (-2, 4)))
            lines.append(",".join(map(str, (dtype, *size, layout, epilogue, *scalars))))
    (tmp_path / "cases.csv").write_text("\n".join(lines) + "\n")
    rows = pipeline.check(
        "native", hw="cpu", workload=tmp_path / "cases.csv", variant=variant
    ).records
    assert [(row.status, row.variant) for row in rows] == [("ok", variant)] * 4 * len(DTYPES)
    assert not any(row.precision for row in rows)


def test_batches_padding_and_column_major_output_on_more_threads_than_cores(cli):
    padded = ("lda=140", "ldb=150", "ldc=101", "ldd=103", "stride_d=20000", "batch=3")
    options = ("out_layout=t", "epilogue=bias_gelu", "beta=2", "backend.native.threads=5")
    swept = ("shape=[1x1x1,17x17x17,97x100x130]", "dtype=fp64,nvfp4", "layout=nt,tn")
    assert_all_right(cli, 12, *padded, *options, *swept)


def test_groups_with_every_kind_of_scale_and_narrow_output(cli):
    groups = ("groups=[0,131,1,0,40,0]", "shape=1x140x300", "dtype=fp8_block", "layout=nt,tn")
    scales = ("dtype.scale_a=row,128x128,mx", "dtype.scale_b=1x128", "dtype.d=e4m3,fp16")
    assert_all_right(cli, 12, *groups, *scales, "epilogue=bias", "beta=1")


def test_tiles_of_several_blocks_and_steps(cli):
    assert_all_right(cli, 2, "shape=[2100x70x520,70x1100x520]", "backend.native.threads=1")


def test_training_epilogues_and_unknown_variants_are_rows_with_reasons(cli):
    swept = ("epilogue=none,dgelu", "variant=sse9")
    ran = cli("-m", "hw=cpu", "backend=native", "shape=8x8x8", *swept)
    plain, training = (row for row in ran.rows if row["backend"] == "native")
    assert plain["status"] == training["status"] == "unsupported"
    assert "no variant 'sse9'" in plain["reason"] and "portable" in plain["reason"]
    assert "forward epilogues" in training["reason"]


@pytest.mark.parametrize("threads", [-1, 1025])
def test_an_impossible_number_of_threads_is_refused(library, threads):
    with pytest.raises(Unsupported, match="from 1 to 1024"):
        LibraryBackend(library, {"threads": threads}).plan(plain_problem(1, 1, 1), "portable")


@pytest.mark.parametrize("format", ["fp16", "bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_every_code_decodes_to_its_value(library, variant, format):
    width = np.dtype(TYPES[format]).itemsize
    codes = np.arange(256**width).astype(f"u{width}").view(TYPES[format])[None]
    decoded = multiply(library, variant, np.ones((1, 1), np.float32), codes)
    np.testing.assert_array_equal(decoded, codes.astype(np.float32))


@pytest.mark.parametrize("format", ["fp16", "bf16", "e4m3", "e5m2"])
def test_outputs_round_once_to_nearest_even(library, variant, format):
    """A hair's breadth from each midpoint, where rounding through fp32 would go the wrong way."""
    kind = TYPES[format]
    width, largest = np.dtype(kind).itemsize, float(ml_dtypes.finfo(kind).max)
    count = int(np.array(largest, kind).view(f"u{width}")) + 1
    grid = np.arange(count).astype(f"u{width}").view(kind).astype(np.float64)
    low, high = grid[:-1], grid[1:]
    middle, even = (low + high) / 2, np.where(np.arange(count - 1) % 2, high, low)
    beyond = largest if width == 1 else np.inf
    values = np.r_[middle * (1 - 2**-40), middle, middle * (1 + 2**-40), 1e300, np.inf, np.nan]
    wanted = np.r_[low, even, high, beyond, beyond, np.nan]
    signs = np.array([[1.0], [-1.0]])
    rounded = multiply(library, variant, signs, values[None], format, "fp64")
    np.testing.assert_array_equal(rounded.astype(np.float64), signs * wanted)


def test_gelu_is_accurate_over_the_whole_range(library, variant):
    x = np.r_[np.linspace(-40, 40, 4001), -1e200, 1e200, 1e-200]
    with np.errstate(over="ignore"):
        wanted = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    got = multiply(library, variant, np.ones((1, 1)), x[None], "fp64", "fp64", epilogue="gelu")[0]
    assert (np.abs(got - wanted) <= 2**-50 * np.abs(x)).all()
    assert got[-3] == 0


@pytest.mark.parametrize("m", [1, 7])
def test_int8_sums_stay_exact_beyond_fp32(library, variant, m):
    a, b = np.full((m, 5001), -127, np.int8), np.full((5001, 19), 127, np.int8)
    assert (multiply(library, variant, a, b, "int32", "int32") == -5001 * 127 * 127).all()


def test_random_sizes_and_threads_stay_within_the_workspace(library, variant):
    rng = np.random.default_rng(0)
    for _ in range(40):
        m, n, k = (int(2 ** rng.uniform(0, 10.3)) for _ in range(3))
        a, b = (rng.integers(-8, 8, size).astype(np.float16) for size in ((m, k), (k, n)))
        if rng.random() < 0.5:  # thin fp32 is read in place
            a, b = a[: rng.integers(1, 5)].astype(np.float32), b.astype(np.float32)
        wide = str(rng.choice(["fp32", "fp64"]))
        got = multiply(library, variant, a, b, wide, wide, threads=int(rng.integers(1, 9)))
        np.testing.assert_array_equal(got, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_thin_fp32_beyond_one_step_and_one_block(layout):
    shapes = ["1x9x16500", "3x4200x21", "4200x2x21"]
    results = pipeline.check("native", hw="cpu", dtype="fp32", shape=shapes, layout=layout, beta=1)
    assert [row.status for row in results.records] == ["ok"] * len(shapes)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="reads Linux's /proc")
def test_idle_threads_sleep_and_end_with_their_plan(library, tmp_path):
    def is_asleep(thread):
        with open(f"/proc/self/task/{thread}/stat") as stat:
            return stat.read().rpartition(") ")[2].startswith("S")

    # A copy has a pool of its own, which no other test's plan keeps alive.
    copy = ctypes.CDLL(shutil.copy(library._name, tmp_path / "native.so").as_posix())
    before = set(os.listdir("/proc/self/task"))
    plan = LibraryBackend(copy, {"threads": 4}).plan(plain_problem(512, 512, 512), "portable")
    started = set(os.listdir("/proc/self/task")) - before
    assert len(started) == 3
    wait_until(lambda: all(map(is_asleep, started)), limit_s=10)
    del plan
    wait_until(lambda: not started & set(os.listdir("/proc/self/task")), limit_s=10)


@pytest.mark.parametrize(
    ("is_installed", "skip", "joins"), [(True, "", True), (False, "", False), (True, "1", False)]
)
def test_torch_is_a_default_backend_where_it_is_installed(monkeypatch, is_installed, skip, joins):
    monkeypatch.setenv("GEMM_PIPELINE_SKIP_TORCH", skip)
    monkeypatch.setattr(lineup, "find_spec", lambda name: name if is_installed else None)
    (options,) = sweep({"hw": "cpu"})
    specs = lineup.lineup(options, Hardware(**options.hw), lineup.NamedKernels())
    assert [spec.name for spec in specs] == ["numpy", "numba", "native"] + (
        ["torch"] if joins else []
    )
