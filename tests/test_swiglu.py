"""epilogue=swiglu: the judge, the CPU's backends, and kernels that were written before it."""

import random
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from judging import DTYPES, all_sets, case_of, edges_of, first_fault

import pipeline
from pipeline.numerics.exact_sets import exact_set, room_for
from pipeline.problem import Precision

RELEASE_1 = Path(__file__).parent / "data" / "release-1"
QUICK = {"hw": "cpu", "timing.turns": 1, "timing.turn_ms": 0.01, "tune.search": "first"}


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def gelu(x):
    return x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def halves(x):
    return np.split(x, 2, axis=-1)


def kernel_of(finish):
    """`finish` gets the product and the bias, in fp32."""

    def gemm(a, b, d, activation, bias=None):
        product = a.astype("f4") @ b.astype("f4")
        d[...] = finish(product, np.zeros(b.shape[-1], "f4") if bias is None else bias.astype("f4"))

    return gemm


def gated(activation):
    return lambda x, bias: activation(halves(x + bias)[0]) * halves(x + bias)[1]


def with_bias(change):
    return lambda x, bias: gated(silu)(x, np.concatenate(change(*halves(bias)), axis=-1))


MISTAKES = {
    "are swapped": lambda x, bias: silu(halves(x + bias)[1]) * halves(x + bias)[0],
    "alternate columns": lambda x, bias: silu((x + bias)[:, ::2]) * (x + bias)[:, 1::2],
    "applies GELU": gated(gelu),
    "applies a sigmoid": gated(lambda x: (1 + np.tanh(x / 2)) / 2),
    "applies ReLU": gated(lambda x: np.maximum(x, 0)),
    "gate's half of the bias is missing": with_bias(lambda gate, up: (0 * gate, up)),
    "up's half of the bias is missing": with_bias(lambda gate, up: (gate, 0 * up)),
    "up has the gate's half": with_bias(lambda gate, up: (gate, gate)),
}


def only_signs(case, declared):
    yield exact_set("signs", case, room_for(case.problem, Precision().lowered(declared)))


@pytest.mark.parametrize("shape", ["1x16x4096", "24x48x8"])
@pytest.mark.parametrize("declared", ["", "epilogue_bits=8 fast_tanh"])
@pytest.mark.parametrize("hint", MISTAKES)
def test_each_mistake_is_caught_and_named_on_the_first_set(hint, declared, shape):
    case = case_of("bf16", shape, epilogue="bias_swiglu")
    assert hint in first_fault(kernel_of(MISTAKES[hint]), case, declared, only_signs)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("activation", [silu, lambda x: x / (1 + np.exp2(x * -1.442695))])
def test_both_usual_forms_of_silu_pass(dtype, activation):
    case = case_of(dtype, "19x74x700", epilogue="bias_swiglu")
    assert first_fault(kernel_of(gated(activation)), case) is None


def test_the_bound_is_tight_and_a_coarse_tanh_must_be_declared():
    case = case_of("fp32", "16x32x512", epilogue="swiglu")
    assert first_fault(kernel_of(gated(lambda x: silu(x) * np.float32(1 + 2**-18))), case)
    coarse = kernel_of(gated(lambda x: x * (1 + np.round(np.tanh(x / 2) * 1024) / 1024) / 2))
    assert first_fault(coarse, case) and first_fault(coarse, case, "fast_tanh") is None


def test_the_edge_sets_find_an_exponential_that_overflows_and_a_clamped_gate():
    case = case_of("bf16", "16x32x64", epilogue="swiglu")
    for activation in (lambda x: x * np.exp(x) / (1 + np.exp(x)), lambda x: silu(x.clip(max=1e4))):
        assert "range inputs" in first_fault(kernel_of(gated(activation)), case, sets=edges_of)


@pytest.mark.parametrize(("dtype", "kind", "bits"), [("bf16", "bfloat16", 8), ("fp16", "f2", 11)])
def test_rounding_after_every_step_must_be_declared(dtype, kind, bits):
    def rounded(x):
        return x.astype(kind).astype("f4")

    def unfused(x, bias):
        gate, up = halves(rounded(rounded(x) + bias))
        return rounded(silu(gate)) * up

    case, kernel = case_of(dtype, "33x64x300", epilogue="bias_swiglu"), kernel_of(unfused)
    assert first_fault(kernel, case, f"epilogue_bits={bits}", all_sets) is None
    with pytest.raises(AssertionError, match=f"passes with precision=.?epilogue_bits={bits}"):
        pipeline.check(kernel, hw="cpu", dtype=dtype, shape="33x64x300", epilogue="bias_swiglu")


@pytest.mark.parametrize("dtype", [each for each in DTYPES if each != "int8"])
def test_native_and_numpy_run_every_dtype(dtype):
    chance = random.Random(dtype)
    m = chance.choice([1, 3, 37, 70])
    keys = {
        "shape": f"{m}x{chance.choice([2, 38, 256, 1100])}x{chance.choice([40, 530])}",
        "epilogue": chance.choice(["swiglu", "bias_swiglu"]),
        "layout": chance.choice(["nt", "nn", "tt"]),
        "out_layout": chance.choice("nnt"),
        **chance.choice([{}, {"alpha": 0.3, "beta": -2}]),
        **chance.choice([{}, {"batch": 2}, {"groups": [m // 2, 0, m - m // 2]}]),
    }
    pipeline.check(["native", "numpy"], hw="cpu", dtype=dtype, **keys)


def test_a_row_counts_all_of_b_and_half_of_d_and_says_what_is_not_fused():
    pytest.importorskip("torch")
    keys = {"shape": "4x12x32", "dtype": "bf16", "epilogue": "bias_swiglu"}
    rows = {
        row.backend: row for row in pipeline.bench(["native", "torch"], **keys, **QUICK).records
    }
    for row in rows.values():
        assert (row.status, row.n, row.ldd, row.flops) == ("ok", 12, 6, 2 * 4 * 12 * 32)
        assert row.bytes == 2 * (4 * 32 + 32 * 12 + 12 + 4 * 6)
    assert rows["numpy"].route == rows["torch"].route == "swiglu in a separate pass"
    assert rows["native"].route is None and "before the epilogue" in rows["torch"].precision


@pytest.mark.parametrize(("keys", "reason"), [({}, "even N"), ({"dtype": "int8"}, "integer")])
def test_a_problem_without_a_meaning_says_why(keys, reason):
    shape = "4x8x16" if keys else "4x7x16"
    (row,) = pipeline.bench("numpy", shape=shape, epilogue="swiglu", **keys, **QUICK).records
    assert row.status == "unsupported" and reason in row.reason


PLAIN_FUNCTION = """
#include <math.h>
#include "abi.h"
int gemm(const float* a, const float* b, float* d, int64_t m, int64_t n, int64_t k, void* stream) {
    for (int64_t i = 0; i < m * n / 2; ++i) {
        const float *row = a + i / (n / 2) * k, *col = b + i % (n / 2) * k;
        double gate = 0, up = 0;
        for (int64_t j = 0; j < k; ++j)
            gate += (double)row[j] * col[j], up += (double)row[j] * col[n / 2 * k + j];
        d[i] = gate / (1 + exp(-gate)) * up;
    }
    return 0;
}
"""
KNOWS = "int gemm_knows_activation(int activation) { return activation == GEMM_SWIGLU; }\n"


def test_only_a_compiled_kernel_that_asks_for_it_is_shown_it(tmp_path):
    (tmp_path / "silent.c").write_text(PLAIN_FUNCTION)
    (tmp_path / "asking.c").write_text(PLAIN_FUNCTION + KNOWS)
    kernels = [str(path) for path in (RELEASE_1 / "library.c", *sorted(tmp_path.glob("*.c")))]
    keys = {"shape": "5x12x20", "dtype": "fp32", "epilogue": "swiglu"}
    rows = {row.backend: row for row in pipeline.bench(kernels, **keys, **QUICK).records}
    assert rows["asking"].status == "ok", rows["asking"].reason
    for name in ("library", "silent"):
        assert rows[name].status == "unsupported" and "half as wide" in rows[name].reason


def test_a_function_that_writes_all_n_columns_is_blamed_and_harms_nothing():
    def overlooks(a, b, d, activation):
        np.lib.stride_tricks.as_strided(d, (len(a) * b.shape[1],), (d.itemsize,))[...] = 0

    with pytest.raises(AssertionError, match=f"up to {256 * 256 * 4} bytes past the end of D"):
        pipeline.check(overlooks, hw="cpu", dtype="fp32", shape="256x512x8", epilogue="swiglu")


def test_a_function_must_return_its_result_or_take_the_activation():
    def returns(a, b):
        return gated(silu)(a @ b, 0)

    def fills(a, b, d, alpha=1):
        raise AssertionError("it must not be called")

    keys = {"shape": "5x12x20", "dtype": "fp32", "epilogue": "swiglu"}
    rows = {row.backend: row for row in pipeline.bench([returns, fills], **keys, **QUICK).records}
    assert rows["returns"].status == "ok" and "keyword activation" in rows["fills"].reason


def test_gemm_and_assert_product_take_it():
    rng = np.random.default_rng(0)
    a, b, bias = (
        rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((7, 90), (90, 24), 24)
    )
    d = pipeline.gemm(a, b, bias=bias, activation="swiglu")
    expected = gated(silu)(a.astype("f8") @ b.astype("f8"), bias.astype("f8"))
    np.testing.assert_allclose(d.astype("f8"), expected, rtol=2**-8, atol=1e-9)
    pipeline.assert_product(a, b, d, bias=bias, activation="swiglu")
    with pytest.raises(AssertionError, match="are swapped"):
        pipeline.assert_product(
            a, np.roll(b, 12, 1), d, bias=np.roll(bias, 12), activation="swiglu"
        )
    with pytest.raises(ValueError, match=r"swiglu's result is \(7, 12\)"):
        pipeline.gemm(a, b, np.empty((7, 24), a.dtype), activation="swiglu")
    with pytest.raises(ValueError, match="even N"):
        pipeline.gemm(a, b[:, :23], activation="swiglu")


def test_natives_silu_is_within_a_few_roundings_and_keeps_a_nan():
    gates = np.r_[np.linspace(-79, 99, 5001), 1e30, 1e-30, -1e30, np.nan].astype("f4")
    b = np.r_[gates, np.ones_like(gates)][None]
    with np.errstate(over="ignore"):
        expected = gates / (1 + np.exp(-gates.astype("f8")))
    (d,) = pipeline.gemm(np.ones((1, 1), "f4"), b, activation="swiglu")
    np.testing.assert_allclose(d, expected, rtol=2**-22)
