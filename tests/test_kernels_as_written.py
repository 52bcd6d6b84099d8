"""Kernels as people write them: any signature, a prepare step, a grid, and advice on a failure."""

import ctypes
import functools
import itertools
import re
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_info

import pipeline

SIGNATURES = Path(__file__).parent / "kernels" / "signatures.c"
SMALL = {"hw": "cpu", "dtype": "fp32", "shape": "12x20x36"}


def row(kernel, **keys):
    """The kernel's, whatever its verdict."""
    return rows(kernel, **keys)[-1]


def rows(kernel, **keys):
    return pipeline.bench(kernel, **SMALL | {"timing": {"turns": 3}} | keys).rows[1:]


def fills(a, b, c):
    c[...] = a @ b


def with_defaults(a, b, activation="", block=64):
    assert activation == "identity" and block == 64
    return a @ b


def maybe_out(a, b, out=None):
    np.matmul(a, b, out=out)


@pytest.mark.parametrize(
    "kernel",
    [fills, with_defaults, maybe_out, np.matmul, np.dot, lambda *both: np.matmul(*both)],
)
def test_python_signatures(kernel):
    assert pipeline.check(kernel, **SMALL)


def test_a_returned_result_takes_keywords_and_its_whole_call_is_timed():
    def slow(a, b, bias, activation):
        time.sleep(0.003)
        return np.maximum(a @ b + bias, 0)

    found = row(slow, epilogue="bias_relu", batch=2, ldd=24)
    assert found["status"] == "ok" and found["time_us"] >= 3000


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda a, b: None, "returned None"),
        (lambda a, b: (a @ b)[0], "returned shape (12,)"),
        (lambda a, b: (a @ b, a), "returned a tuple"),
        (lambda a, b: a, "elements of D are wrong"),
    ],
)
def test_what_cannot_be_the_product_is_wrong(kernel, words):
    found = row(kernel, shape="12x12x12")
    assert found["status"] == "wrong" and words in found["reason"]


def test_memory_that_held_a_right_result_does_not_pass_again():
    output, last = np.empty((12, 20), np.float32), [None]

    def skips_repeats(a, b):
        product = a.astype("f8") @ b
        if not np.array_equal(product, last[0]):
            output[...], last[0] = product, product
        return output

    assert row(skips_repeats)["status"] == "wrong"


def test_torch_functions_get_tensors_on_a_cpu():
    torch = pytest.importorskip("torch")

    def annotated(a: torch.Tensor, b: torch.Tensor, d: torch.Tensor):
        d[...] = a @ b

    class Module(torch.nn.Module):
        @torch.inference_mode()
        def forward(self, x, w):
            return x.mm(w)

    unmarked = [lambda a, b: (a.float() @ b.float()).to(a.dtype), lambda a, b, d: d.copy_(a @ b)]
    keys = {"dtype": torch.float32, "shape": "12x20x36", "hw": "cpu"}
    for kernel in [torch.mm, functools.partial(torch.matmul), annotated, Module(), *unmarked]:
        assert pipeline.check(kernel, **keys).rows[0]["route"] == "called with torch tensors"
    assert pipeline.check(lambda a, b: torch.tensor(np.asarray(a) @ np.asarray(b)), **keys)
    assert pipeline.check(lambda a, b, d: np.copyto(d, torch.from_numpy(a).numpy() @ b), **keys)
    assert pipeline.check(lambda a, b: a @ b, arrays="torch", **keys).rows[0]["route"]

    reason = row(lambda a, b, d: d.copy_(a.float() @ b.T))["reason"]
    assert "cannot be multiplied" in reason and "b[36,20]" in reason and "torch tensors" in reason


def test_a_file_may_define_matmul_in_torch(cli):
    pytest.importorskip("torch")
    (cli.folder / "mine.py").write_text("def matmul(a, b):\n    return a.double().mm(b.double())\n")
    assert (
        cli("hw=cpu", "dtype=fp32", "shape=8x8x8", "kernel=mine.py").row("mine")["status"] == "ok"
    )


def test_c_functions_in_their_own_order():
    assert pipeline.check(f"{SIGNATURES}:sizes_first", signature="m,n,k,a,b,d", batch=2, **SMALL)
    tutorial = ["m", "n", "k", "alpha", "a", "lda", "b", "ldb", "beta", "c", "ldc"]
    padded = {"layout": "nn", "lda": 40, "ldb": 24, "ldd": 28, "alpha": -2, "beta": [0, 0.5]}
    assert pipeline.check(f"{SIGNATURES}:tutorial", signature=tutorial, **SMALL | padded)
    assert "returned 7" in row(f"{SIGNATURES}:refuses", signature="m,n,k,a,b,d")["reason"]


def test_a_files_only_function_is_found_and_may_return_nothing(tmp_path):
    (file := tmp_path / "mine.cpp").write_text(
        "static float times(float x, float y, int unused) { return x * y; }\n"
        'extern "C" void my_sgemm(float* A, float* B, float* C, int M, int N, int K) noexcept\n'
        "{ for (int i = 0; i < M * N; ++i) { C[i] = 0;\n"
        "  for (int s = 0; s < K; ++s) { C[i] += times(A[i / N * K + s], B[i % N * K + s], 0); }}}"
    )
    assert pipeline.check(file, **SMALL).rows[0]["variant"] == "my_sgemm"
    assert "(sizes_first, tutorial" in row(SIGNATURES)["reason"]


def test_cblas_of_a_real_library():
    blas = next(each for each in threadpool_info() if each["user_api"] == "blas")["filepath"]
    names = [f"{prefix}cblas_sgemm{suffix}" for prefix in ("", "scipy_") for suffix in ("", "64_")]
    name = next(each for each in names if hasattr(ctypes.CDLL(blas), each))
    keys = {
        "layout": ["nt", "tn"],
        "out_layout": ["n", "t"],
        "alpha": 0.5,
        "beta": [0, 2],
        "lda": 40,
    }
    assert len(pipeline.check(f"{blas}:{name}", signature="cblas", **SMALL | keys).rows) == 8


def test_a_wrong_order_is_named_and_never_crashes_the_caller():
    kernels = [f"{SIGNATURES}:{name}" for name in ("sizes_first", "cryptic")]
    for isolate, statuses in ((True, {"crashed", "wrong"}), (False, {"build_failed"})):
        plain, cryptic = rows(kernels, isolate=isolate)
        assert {plain["status"], cryptic["status"]} <= statuses
        assert "signature=[m,n,k,a,b,d]" in plain["reason"] and "signature" in cryptic["reason"]


def test_a_kernel_for_another_layout_or_dtype_is_told_so():
    assert "try layout=nn." in row(f"{SIGNATURES}:for_nn")["reason"]
    assert "try dtype=fp32 layout=nn." in row(f"{SIGNATURES}:for_nn", dtype="bf16")["reason"]
    assert "try" not in row(lambda a, b: a @ b + 1)["reason"]


def in_three_products(dropped_bits):
    def split(x):
        high = (x.view("u4") >> dropped_bits << dropped_bits).view("f4")
        return high, ((x - high).view("u4") >> dropped_bits << dropped_bits).view("f4")

    def kernel(a, b):
        (a_high, a_low), (b_high, b_low) = split(a), split(b)
        return a_low @ b_high + a_high @ b_low + a_high @ b_high

    return kernel


def strassen(a, b):
    (a11, a12), (a21, a22) = (np.hsplit(half, 2) for half in np.vsplit(a, 2))
    (b11, b12), (b21, b22) = (np.hsplit(half, 2) for half in np.vsplit(b, 2))
    p1, p2, p3 = (a11 + a22) @ (b11 + b22), (a21 + a22) @ b11, a11 @ (b12 - b22)
    p4, p5 = a22 @ (b21 - b11), (a11 + a12) @ b22
    p6, p7 = (a21 - a11) @ (b11 + b12), (a12 - a22) @ (b21 + b22)
    return np.block([[p1 + p4 - p5 + p7, p3 + p5], [p2 + p4, p1 - p2 + p3 + p6]])


@pytest.mark.parametrize(
    ("kernel", "word"),
    [
        (in_three_products(13), "3xtf32"),
        (in_three_products(16), "3xbf16"),
        (lambda a, b: (a.view("u4") >> 13 << 13).view("f4") @ b, "tf32"),
        (strassen, "strassen"),
    ],
)
def test_a_small_error_gets_a_precision_under_which_it_passes(kernel, word):
    found = row(kernel)
    assert found["status"] == "wrong"
    (named,) = re.findall(r"precision=\[?([\w,]+)", found["reason"])
    assert named.split(",")[0] == word
    assert row(kernel, precision=named)["status"] == "ok"


def test_prepared_weights_are_untimed_and_the_row_says_so():
    def pack(weights, scale_b):
        time.sleep(0.01)
        return {"rows": (weights.astype("f4") * scale_b).T.copy()}

    def kernel(a, b, scale_a, scale_b):
        return (a.astype("f4") * scale_a @ b["rows"].T).astype(ml_dtypes.bfloat16)

    results = pipeline.bench(kernel, prepare=pack, **SMALL | {"dtype": "fp8", "timing.turns": 5})
    found = results.rows[-1]
    assert (found["status"], found["prepared"], found["deterministic"]) == ("ok", True, True)
    assert min(found["samples_us"]) < 5000 and "prepares the weights" in str(results)


class StoresWithItsWeights:
    def __init__(self, honest_calls):
        self.left = honest_calls

    def prepare(self, b):
        return {"b": b.copy()}

    def __call__(self, a, packed):
        self.left -= 1
        if self.left > 0 or "d" not in packed:
            packed["d"] = a @ packed["b"]
        return packed["d"].copy()


@pytest.mark.parametrize("honest_calls", [0, 40])
def test_a_prepare_step_opens_no_way_to_store_results(honest_calls):
    assert row(StoresWithItsWeights(honest_calls), **{"timing.turns": 25})["status"] == "wrong"
    assert row(StoresWithItsWeights(10**9))["status"] == "ok"
    assert "never shown A" in row(fills, prepare=lambda a, b: a @ b)["reason"]


def test_a_files_prepare_is_a_step_unless_its_kernel_calls_it(tmp_path):
    prepare = "def prepare(w):\n    return w.T.copy()\n"
    (step := tmp_path / "step.py").write_text(prepare + "def gemm(a, w):\n    return a @ w.T\n")
    (own := tmp_path / "own.py").write_text(
        prepare + "def gemm(a, b, d):\n    d[...] = a @ prepare(b).T\n"
    )
    found = [(each["status"], each["prepared"]) for each in rows([step, own])]
    assert found == [("ok", True), ("ok", False)]


def test_the_abi_prepares_weights():
    found = row(Path(__file__).parents[1] / "examples" / "packed.c", layout="nn")
    assert (found["status"], found["prepared"]) == ("ok", True)


@pytest.mark.parametrize("shape", ["12x20x36", "12x20x20"])
def test_a_function_that_takes_its_weights_as_linear_does(shape):
    def linear(x, weight):
        return x @ weight.T

    assert "try signature=linear" in row(linear, shape=shape)["reason"]
    assert row(linear, shape=shape, signature="linear")["status"] == "ok"


def test_a_fault_that_comes_and_goes_is_not_put_down_to_precision():
    calls = itertools.count()
    reason = row(lambda a, b: a @ b + np.float32(0.01 * (next(calls) == 20)))["reason"]
    assert "comes and goes" in reason and "precision" not in reason
