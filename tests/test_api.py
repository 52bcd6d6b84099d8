"""`pipeline.gemm`, against float64 products."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import pipeline
from pipeline.api import launcher

rng = np.random.default_rng(0)


def whole(*shape, dtype=np.float32):
    """Small integers, whose products are exact in any order."""
    return rng.integers(-3, 4, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
def test_any_order_and_padding_without_a_copy(dtype):
    for a in (
        whole(9, 20, dtype=dtype),
        whole(20, 9, dtype=dtype).T,
        whole(9, 30, dtype=dtype)[:, 3:23],
    ):
        for b in (whole(20, 7, dtype=dtype), whole(7, 25, dtype=dtype)[:, :20].T):
            d = pipeline.gemm(a, b)
            assert d.dtype == (np.int32 if dtype is np.int8 else dtype)
            assert np.array_equal(d, exact(a, b))


def test_out_is_filled_and_its_surroundings_are_not():
    a, b, frame = whole(2, 5, 8), whole(2, 8, 6), np.full((2, 7, 9), 99, np.float32)
    out = frame[:, :5, 1:7]
    assert pipeline.gemm(a, b, out) is out
    assert np.array_equal(out, exact(a, b)) and (frame == 99).sum() == frame.size - out.size


def test_the_epilogue_and_scales():
    a, b, c, bias = whole(5, 8), whole(8, 6), whole(5, 6), whole(6)
    got = pipeline.gemm(a, b, alpha=0.5, beta=2, c=c, bias=bias, activation="relu")
    assert np.array_equal(got, np.maximum(0.5 * exact(a, b) + 2 * c + bias, 0))
    narrow = [each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)]
    rows, whole_b = np.float32([[1], [2], [4], [1], [2]]), np.float32([0.5])
    got = pipeline.gemm(*narrow, scale_a=rows, scale_b=whole_b)
    assert np.array_equal(got, exact(a, b) * rows / 2)


square = whole(4, 4)


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        ((whole(2, 3), whole(4, 5)), {}, r"\(2, 3\) and \(4, 5\)"),
        ((whole(4, 8)[:, ::2], whole(4, 4)), {}, "neither row-major nor column-major"),
        ((whole(4, 4)[::-1], whole(4, 4)), {}, "neither row-major nor column-major"),
        ((square, whole(4, 4), square), {}, "overlaps"),
        ((square, square, whole(3, 4)), {}, r"out is \(3, 4\)"),
        ((square, square), {"beta": 1}, "go together"),
        ((square, square), {"bias": whole(3)}, "bias must be float32"),
        ((square.astype(np.int64), square), {}, "not int64"),
        ((whole(0, 4), square), {}, "no empty arrays"),
        ((whole(2, 4, 4), np.broadcast_to(square, (2, 4, 4))), {}, "b's matrices are broadcast"),
        ((square.astype(np.int8), square), {}, "takes int8 for a and b"),
        ((square, square, square.astype(np.int8)), {}, "out is int8, but must be"),
        ((square, square), {"scale_a": whole(1)}, "scale_a goes with an 8-bit"),
    ],
)
def test_bad_arguments_are_named(arguments, keywords, words):
    with pytest.raises(ValueError, match=words) as raised:
        pipeline.gemm(*arguments, **keywords)
    assert "=" not in str(raised.value)  # as the command line's keys are written


def test_alpha_and_beta_are_read_on_every_call():
    torch = pytest.importorskip("torch")
    for alpha, beta in ((np.array(2.0), np.ones(1)), (torch.tensor(2.0), torch.ones(1))):
        for _ in range(2):
            got = pipeline.gemm(square, square, alpha=alpha, beta=beta, c=square)
            assert np.array_equal(got, alpha.item() * exact(square, square) + beta.item() * square)
            alpha *= 2
            beta += 1
    with pytest.raises(TypeError, match="alpha must be one number"):
        pipeline.gemm(square, square, alpha=np.ones(2))


def test_only_c_may_share_memory_with_out_and_only_element_for_element():
    a, b, frame = whole(6, 8), whole(8, 6), whole(7, 12)
    out, beside = frame[:6, :6], frame[:6, 6:]
    for c in (beside, out):
        wanted = exact(a, b) + c
        assert np.array_equal(pipeline.gemm(a, b, out, c=c, beta=1), wanted)
    before = frame.copy()
    for name, keywords in (
        ("c", {"c": frame[1:, :6], "beta": 1}),
        ("c", {"c": frame.ravel()[:36].reshape(6, 6), "beta": 1}),
        ("bias", {"bias": frame[2, 3:9]}),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            pipeline.gemm(a, b, out, **keywords)
    narrow = [each.astype(ml_dtypes.float8_e4m3fn) for each in (a, b)]
    with pytest.raises(ValueError, match="out overlaps scale_b"):
        pipeline.gemm(*narrow, out, scale_a=np.float32(2), scale_b=frame[3, :1])
    assert np.array_equal(frame, before)


def test_arrays_whose_memory_is_not_their_values_are_refused_even_after_a_plain_call():
    torch = pytest.importorskip("torch")

    class Wrapper(torch.Tensor):
        """As a DTensor is made."""

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            raise NotImplementedError

    plain = torch.from_numpy(square)
    freed = plain.clone()
    freed.untyped_storage().resize_(0)
    pipeline.gemm(square, square), pipeline.gemm(plain, plain)
    for good, bad, words in (
        (square, np.ma.masked_less(square, 0), "masked array"),
        (plain, torch._neg_view(plain), "negated view"),
        (plain, torch.Tensor._make_wrapper_subclass(Wrapper, (4, 4)), "is a Wrapper"),
        (plain, plain.to_sparse(), "sparse"),
        (plain, plain.to("meta"), "on meta"),
        (plain, freed, "no memory"),
        (plain, square, "one library"),
    ):
        for pair in ((good, bad), (bad, good)):
            with pytest.raises((TypeError, ValueError), match=words):
                pipeline.gemm(*pair)
    weights = torch.nn.Parameter(plain)
    assert np.array_equal(pipeline.gemm(plain, weights), exact(square, square))


def test_autograd_notices_that_out_was_overwritten():
    torch = pytest.importorskip("torch")
    out = torch.ones(4, 4)
    loss = (torch.ones(4, 4, requires_grad=True) * out).sum()
    pipeline.gemm(torch.eye(4), torch.eye(4), out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_workspace_may_hold_anything():
    for dtype in (np.float32, ml_dtypes.bfloat16, np.int8):
        for m, n, k in ((1, 9, 9), (9, 7, 33), (70, 131, 1031)):
            a, b = whole(m, k, dtype=dtype), whole(k, n, dtype=dtype)
            first = pipeline.gemm(a, b)
            launcher._thread.workspace[-1].fill(0xFF)
            assert np.array_equal(pipeline.gemm(a, b), first)


def test_shapes_and_callers_share_one_pool_of_threads():
    a, b = whole(160, 128), whole(128, 128)
    wanted, before = exact(a, b), len(os.listdir("/proc/self/task"))

    def is_right(m):
        return np.array_equal(pipeline.gemm(a[:m], b), wanted[:m])

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(is_right, [*range(100, 160), *[160] * 200]))
        assert len(os.listdir("/proc/self/task")) <= before + 4 + len(os.sched_getaffinity(0))


def test_it_goes_on_working_in_a_forked_child(cli):
    code = (
        "import os, numpy, pipeline; a = numpy.ones((256, 256), 'f4'); pipeline.gemm(a, a)\n"
        "if not os.fork():\n"
        "    os._exit(7 * all((pipeline.gemm(a[:m], a) == 256).all() for m in (256, 200)))\n"
        "print(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, env=cli.environment(), timeout=120) == b"7\n"


def test_it_imports_neither_hydra_nor_mlflow(cli):
    code = (
        "import sys, numpy, pipeline; pipeline.gemm(numpy.eye(2), numpy.eye(2));"
        "print({'hydra', 'omegaconf', 'mlflow'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=cli.environment()) == b"set()\n"
    )


def test_it_uses_the_tuners_winner(cli):
    cache = {"GEMM_PIPELINE_CACHE": str(cli.folder / "cache")}
    job = ("hw=cpu", "dtype=fp32", "shape=32x32x32", "layout=nn", "backend=native")
    ran = cli(*job, "tune.search=exhaustive", env=cache)
    if len(ran.row("native")["candidates"]) < 2:
        pytest.skip("this processor has one variant, so nothing is tuned")
    (entry,) = (cli.folder / "cache" / "tuning-v1").glob("*.json")
    entry.write_text(entry.read_text().replace(ran.row("native")["variant"], "from_the_cache"))
    code = "import numpy, pipeline; a = numpy.ones((32, 32), 'f4'); pipeline.gemm(a, a)"
    done = subprocess.run(
        [sys.executable, "-c", code], env=cli.environment(cache), capture_output=True
    )
    assert b"from_the_cache" in done.stderr


def test_torch_on_the_cpu():
    torch = pytest.importorskip("torch")
    a, b = torch.from_numpy(whole(9, 20)).bfloat16(), torch.from_numpy(whole(7, 20)).bfloat16().T
    assert torch.equal(pipeline.gemm(a, b).double(), a.double() @ b.double())


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 4096, 1024), (257, 1001, 129), (512, 512, 512)])
def test_torch_on_a_stream_and_in_a_graph(shape):
    torch = pytest.importorskip("torch")
    m, n, k = shape
    a, w = (torch.from_numpy(whole(rows, k)).cuda().bfloat16() for rows in (m, n))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # on another stream, gemm would run before the negation
        a.neg_()
        eager = pipeline.gemm(a, w.T)
    torch.cuda.synchronize()
    assert torch.equal(eager, (a.double() @ w.double().T).bfloat16())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = pipeline.gemm(a, w.T)
    a.neg_()
    graph.replay()
    assert torch.equal(captured, -eager)


@pytest.mark.gpu
def test_cupy():
    cupy = pytest.importorskip("cupy")
    a, b = whole(100, 72, dtype=np.float16), whole(72, 200, dtype=np.float16)
    assert np.array_equal(pipeline.gemm(cupy.asarray(a), cupy.asarray(b)).get(), exact(a, b))


@pytest.mark.gpu
def test_a_planned_call_from_new_threads_and_in_place():
    torch = pytest.importorskip("torch")
    for m, n, k in ((16, 512, 4096), (257, 1001, 136), (512, 512, 512)):
        a, w, c = (torch.from_numpy(whole(*s)).cuda().bfloat16() for s in ((m, k), (n, k), (m, n)))
        wanted, b = a.double() @ w.double().T, w.T
        outs = [pipeline.gemm(a, b, torch.empty_like(c)).zero_() for _ in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(pipeline.gemm, [a] * 4, [b] * 4, outs))
        assert all(torch.equal(out, wanted.bfloat16()) for out in outs)
        wanted = (wanted + c).bfloat16()
        assert torch.equal(pipeline.gemm(a, b, c, c=c, beta=1), wanted)
