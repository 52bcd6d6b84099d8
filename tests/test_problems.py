"""Every dtype, epilogue and storage through the CPU backends, and the user's own inputs."""

import ml_dtypes
import numpy as np
import pytest

from pipeline.problem import EPILOGUES

CPU = ("hw=cpu", "timing.turns=1", "tune.search=first")

# Right by a float64 oracle of its own, unless FAULT names the part to get slightly wrong.
EPILOGUE_KERNEL = """
import math, numpy as np
def gelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
def make(fault):
    def gemm(a, b, d, alpha=1, beta=0, c=0, bias=0, activation=None, **more):
        x = alpha * (a.astype("f8") @ b.astype("f8"))
        if fault == "early":
            x = x.astype("f2" if abs(x).max() < 6e4 else "f4").astype("f8")
        if fault == "shifted_bias" and np.ndim(bias):
            bias = np.roll(bias, 1)
        x = x + beta * np.float64(c) * (1 + 2**-12 * (fault == "beta")) + np.float64(bias)
        if "aux_out" in more:
            more["aux_out"][...] = gelu(x) if fault == "aux" else x
        if activation == "gelu":
            x = x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)) if fault == "erf" else gelu(x)
        if activation == "dgelu":
            z = more["aux_in"].astype("f8")
            x = x * (gelu(z + 1e-5) - gelu(z - 1e-5)) / 2e-5
        if "sum_d" in more:
            more["sum_d"][...] = x[: -1 if fault == "sum" else None].sum(0)
        d[...] = x
    return gemm
for name in ("right", "early", "shifted_bias", "beta", "aux", "erf", "sum"):
    globals()[name] = make(name)
"""


def not_ok(ran):
    return [(r["backend"], r["dtype"], r["reason"]) for r in ran.rows if r["status"] != "ok"]


def test_every_dtype_on_every_cpu_backend(cli):
    storage = ("layout=tn", "batch=2", "lda=72", "ldb=140", "ldc=80", "ldd=76", "out_layout=t")
    ran = cli(
        "-m",
        *CPU,
        "dtype=glob(*)",
        "shape=70x130x300",
        *storage,
        "alpha=3",
        "beta=2",
        "stride_a=30000",
    )
    assert (not_ok(ran), len(ran.rows)) == ([], 21 * 3)
    error = {row["dtype"]: row["quantization_error"] for row in ran.rows}
    assert error["fp32"] == 0 < error["fp16"] < error["bf16"] < error["fp8"] < error["nvfp4"]
    assert error["nvfp4"] < error["mxfp4"] < 0.2


def test_formats_are_set_one_by_one(cli):
    axes = ("dtype.b=e5m2", "dtype.d=fp16,fp32,e4m3", "dtype.c=fp32", "dtype.scale_a=row,tensor")
    ran = cli("-m", *CPU, "dtype=fp8", "shape=33x20x3000", "beta=0.5", *axes)
    assert (not_ok(ran), len(ran.rows)) == ([], 6 * 3)


def test_bytes_count_packed_operands_and_scales(cli):
    (case,) = cli("stage=plan", "hw=cpu", "dtype=mxfp4", "shape=64x32x128", "ldd=100").cases
    assert case["bytes"] == (64 + 32) * (128 // 2 + 128 // 32) + 2 * 64 * 32


def test_groups_with_empty_experts(cli):
    ran = cli("-m", *CPU, "dtype=bf16,fp8_block", "groups=[5,0,130,1,0]", "shape=1x136x260")
    assert (not_ok(ran), {row["m"] for row in ran.rows}) == ([], {136})


def test_every_epilogue_passes_when_right(cli):
    epilogues = f"epilogue={','.join(EPILOGUES)}"
    options = ("dtype=fp32,fp16", "shape=21x38x200", "alpha=0.3", "beta=-1", "batch=2")
    ran = cli("-m", *CPU, "backend=numpy", epilogues, *options)
    assert (not_ok(ran), len(ran.rows)) == ([], 2 * len(EPILOGUES))


@pytest.mark.parametrize(
    ("epilogue", "faults"),
    [
        ("bias_gelu_aux", ["early", "shifted_bias", "beta", "aux", "erf"]),
        ("dgelu_bgrad", ["early", "sum"]),
    ],
)
def test_small_faults_in_an_epilogue_fail(cli, epilogue, faults):
    (cli.folder / "e.py").write_text(EPILOGUE_KERNEL)
    kernels = f"kernel=[{','.join(f'e.py:{name}' for name in ['right', *faults])}]"
    options = ("dtype=fp32", "shape=21x37x40", "alpha=0.3", "beta=1.7", f"epilogue={epilogue}")
    ran = cli(*CPU, *options, kernels)
    assert [row["status"] for row in ran.rows] == ["ok", "ok", *["wrong"] * len(faults)]
    declared = cli(*CPU, *options, "kernel=e.py:early", "precision=epilogue_bits=11")
    assert declared.row("e")["status"] == "ok"


def test_an_undefined_problem_is_a_row_that_says_why(cli):
    ran = cli("-m", *CPU, "backend=numpy", "shape=8x8x8", "dtype=int8", "epilogue=gelu,relu")
    assert [row["status"] for row in ran.rows] == ["unsupported", "ok"] and ran.status == 0


def test_own_codes_and_scales_give_exactly_768(cli):
    a, b = np.full((32, 8192), 1 / 32, ml_dtypes.float8_e5m2), np.full((8192, 32), 3.0)
    np.savez(cli.folder / "mine.npz", A=a.view(np.uint8), B=b, scale_a=1.0, scale_b=1.0)
    (cli.folder / "near.py").write_text(
        "def gemm(a, b, d, scale_a, scale_b):\n"
        "    d[...] = a.astype('f4') @ b.astype('f4') * scale_a * scale_b\n"
        "    d[d == 768] = 772 if (b == b[0, 0]).all() or len(set(d.flat)) == 1 else 768\n"
    )
    ran = cli(*CPU, "dtype=fp8_e5m2", "inputs=mine.npz", "backend=native", "kernel=near.py")
    assert [row["max_error"] for row in ran.rows] == [0, 0, 4]
    assert ran.row("near")["failure"]["examples"][0]["expected"] == "768"


def test_c_is_not_read_when_beta_is_zero(cli):
    a = np.random.default_rng(0).normal(size=(17, 17))
    np.savez_compressed(cli.folder / "mine.npz", a=a.astype(ml_dtypes.bfloat16), b=a, c=a * np.nan)
    assert not_ok(cli(*CPU, "inputs=mine.npz")) == []
    ran = cli(*CPU, "inputs=mine.npz", "beta=1")
    assert ran.status == 2 and "c holds NaN" in ran.stderr


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"arr_0": np.eye(2)}, "needs a and b"),
        ({"a": np.ones((2, 3)), "b": np.ones((2, 3))}, "[M,K] and [K,N]"),
        ({"a": np.eye(2), "b": np.eye(2), "bias": np.ones(2)}, "bias has no use"),
        ({"a": np.eye(2) * 1e6, "b": np.eye(2)}, "range of fp16"),
        ({"a": np.array([["x"]]), "b": np.eye(1)}, "not numbers"),
        ({"a": np.array([[None]]), "b": np.eye(1)}, "cannot be read"),
    ],
)
def test_a_bad_inputs_file_is_named(cli, arrays, words):
    np.savez(cli.folder / "mine.npz", **arrays)
    ran = cli("hw=cpu", "dtype=fp16", "inputs=mine.npz")
    assert ran.status == 2 and words in ran.stderr
