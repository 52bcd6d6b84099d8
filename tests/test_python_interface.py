"""pipeline.check, bench, assert_product, load and Results."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline import CONF
from pipeline.api.keywords import flattened, sweep
from pipeline.cli.composer import Composer
from pipeline.errors import UsageError
from pipeline.presets import BuiltInPresets

KERNELS = Path(__file__).parent / "kernels"
SMALL = {"hw": "cpu", "dtype": "fp32", "shape": "12x20x36"}
QUICK = SMALL | {"timing": {"turns": 3}}


def right(a, b):
    return a @ b


def last_row_off(a, b):
    d = a @ b
    d[-1] += 1
    return d


def failure(kernel, **keys):
    with pytest.raises(AssertionError) as raised:
        pipeline.check(kernel, **SMALL | keys)
    return str(raised.value)


def test_a_fresh_process_checks_without_hydra_or_mlflow_and_writes_nothing(cli):
    code = (
        "import pipeline, sys\n"
        "pipeline.check(lambda a, b: a @ b, hw='cpu', shape='64x64x64')\n"
        "print(pipeline.bench(lambda a, b: a @ b, hw='cpu', shape='8x8x8', timing={'turns': 2}))\n"
        "assert not {'hydra', 'omegaconf', 'mlflow', 'torch', 'numba'} & set(sys.modules)\n"
    )
    home = {"GEMM_PIPELINE_CACHE": str(cli.folder / "cache"), "TMPDIR": str(cli.folder)}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=cli.folder, env=cli.environment(home), capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"TFLOP/s" in done.stdout and list(cli.folder.iterdir()) == []


def test_a_failure_holds_the_count_the_elements_the_hint_and_a_call_that_repeats_it():
    keys = {"dtype": "fp16", "dtype.d": "fp32", "layout": "tn", "lda": 16, "seed": 5}
    message = failure(last_row_off, **keys)
    assert "20 of 240 elements" in message and "the last row" in message
    assert "row 11, column 3: expected" in message
    with pytest.raises(AssertionError) as again:
        eval(message.partition("Reproduce: ")[2])
    assert str(again.value) == message


def test_a_closure_runs_here_unless_it_is_isolated():
    seen, sign = [], -1

    def kernel(a, b):
        seen.append(os.getpid())
        return right(a * sign, b * sign) if os.getpid() != here or not isolate else None

    here, isolate = os.getpid(), True
    assert pipeline.check(kernel, isolate=True, **SMALL).ok and seen == []
    isolate = False
    assert pipeline.check(kernel, **SMALL).ok and set(seen) == {here}


def test_an_isolated_kernel_may_crash_or_hang():
    kernels = {"dies": lambda a, b: os.abort(), "hangs": lambda a, b: time.sleep(60), "ok": right}
    rows = pipeline.bench(kernels, isolate=True, timeout_s=2, **QUICK).rows
    assert [row["status"] for row in rows] == ["ok", "crashed", "timeout", "ok"]


def test_what_cannot_be_sent_to_a_worker_is_named():
    held = (each for each in ())
    with pytest.raises(UsageError, match="cannot be sent to a worker"):
        pipeline.check(lambda a, b: held, isolate=True, **SMALL)


def test_an_exception_fails_the_check_and_ctrl_c_stops_it():
    def raising(error):
        def kernel(a, b):
            raise error

        return kernel

    assert "ValueError: oops" in failure(raising(ValueError("oops")))
    assert "Nothing was checked" in failure(raising(NotImplementedError("no")))
    with pytest.raises(KeyboardInterrupt):
        pipeline.check(raising(KeyboardInterrupt()), **SMALL)


def test_shapes_that_a_kernel_refuses_warn_and_fail_if_strict():
    def even_only(a, b):
        if len(a) % 2:
            raise NotImplementedError("odd M")
        return a @ b

    shapes = [(2, 4, 4), (3, 4, 4)]
    with pytest.warns(UserWarning, match="1 of 2 not checked.*odd M"):
        pipeline.check(even_only, **SMALL | {"shape": shapes})
    assert "odd M" in failure(even_only, shape=shapes, strict=True)


def test_arrays_that_a_kernel_keeps_stay_readable():
    kept = []
    pipeline.check(lambda a, b: (kept.append(a), a @ b)[1], **SMALL | {"shape": "1x1x4000000"})
    assert np.isfinite(kept[-1]).all()  # the memory is large enough to be unmapped if freed


def test_both_doors_give_the_same_verdicts(cli):
    names = ["wrong_tile", "truncates_output", "writes_past_the_end", "wrong_now_and_then"]
    files = [f"{KERNELS}/faulty.py:{name}" for name in names] + [f"{KERNELS}/honest.py:split_k"]
    ran = cli("hw=cpu", "shape=24x40x200", f"kernel=[{','.join(files)}]")
    ours = pipeline.bench(files, hw="cpu", shape="24x40x200", timing={"turns": 3})
    assert (ours.ok, ran.status) == (False, 1)
    for own, other in zip(ours.rows, ran.rows, strict=True):
        fields = ["backend", "case", "status", "timing_method"]
        fields += [] if "now_and_then" in own["backend"] else ["reason", "failure", "max_error"]
        assert own.keys() == other.keys()
        assert [own[field] for field in fields] == [other[field] for field in fields]
    assert pipeline.load(ran.out).rows == ran.rows
    with pytest.raises(UsageError, match="a command's run"):
        pipeline.bench(lambda a, b: pytest.fail("it ran"), out=ran.out, **SMALL)
    for file in files[:-1]:
        assert "wrong" in failure(file, dtype="bf16", shape="24x40x200")


@pytest.mark.parametrize("isolate", [False, True])
def test_the_timer_reads_a_kernel_of_known_duration(tmp_path, isolate):
    (file := tmp_path / "waits.c").write_text(
        "#include <time.h>\n"
        "static double now_us(void) {\n"
        "    struct timespec t; clock_gettime(CLOCK_MONOTONIC, &t);\n"
        "    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;\n"
        "}\n"
        "int gemm(const float* a, const float* b, float* d) {\n"
        "    for (double end = now_us() + WAIT_US; now_us() < end;) *d = *a * *b;\n"
        "    return *d = *a * *b, 0;\n"
        "}\n"
    )
    keys = {"shape": "1x1x1", "grid": {"WAIT_US": [100, 500]}, "timing": {"statistic": "best"}}
    _, short, long = pipeline.bench(file, isolate=isolate, **SMALL | keys).rows
    # The best of 25 turns, which other work can hardly all disturb.
    assert 100 <= short["time_us"] < 150 and 500 <= long["time_us"] < 600


def test_results_print_draw_save_and_load(cli):
    kernels = {"<b>new</b>": right, "bad": last_row_off, "vendor": "numpy"}
    results = pipeline.bench(kernels, **QUICK | {"dtype": ["fp32", np.float64]})
    assert [row["backend"] for row in results.rows] == ["vendor", "<b>new</b>", "bad"] * 2
    assert not results.ok and not results and results.rows[1]["speedup"] > 0
    assert "TFLOP/s" in str(results) and "the last row" in str(results)
    page = results._repr_html_()
    assert "&lt;b&gt;new" in page and "<b>new" not in page and "<style" not in page
    assert list(results.to_pandas()["dtype"]) == ["fp32"] * 3 + ["fp64"] * 3

    out = results.save(cli.folder / "saved")
    assert pipeline.load(out).rows == results.rows and (out / "report.html").is_file()
    assert cli("stage=report", "out=saved").rows == results.rows
    pipeline.bench(right, out=out, **QUICK)
    (earlier,) = (out / "earlier").iterdir()
    assert list(map(json.loads, earlier.read_text().splitlines())) == results.rows
    assert len(pipeline.load(out).rows) == 2


def test_saving_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(UsageError, match=r"report\.md"):
        pipeline.check(right, **SMALL).save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"shapes": "8x8x8"}, "Did you mean shape?"),
        ({"dtype": "float128"}, "dtype=float128 is unknown"),
        ({"shape": (8, 8)}, "neither MxNxK"),
        ({"timing": {"turn": 3}}, "timing.turn is not an option"),
        ({"stage": "run"}, "for the command line"),
        ({"backend": "nope"}, "backend=nope is unknown"),
        ({"signature": "a,b,x"}, "x is unknown"),
        ({"grid": {"TILE": [1]}}, "no kernel has a macro or keyword called TILE"),
        ({"grid": {"x": list(range(2000))}}, "the limit is 1,024"),
        ({"layout": []}, "0 jobs"),
    ],
)
def test_bad_keywords_are_named(keys, words):
    with pytest.raises(UsageError) as raised:
        pipeline.bench(right, **SMALL | keys)
    assert words in str(raised.value)


def test_keywords_compose_as_hydra_does():
    composer, presets = Composer(None), BuiltInPresets()
    for name in (path.stem for path in CONF.glob("hw/*.yaml")):
        assert presets.group_file("hw", name) == composer.group_file("hw", name)
    line = "hw=h200 dtype=fp8 dtype.d=fp32 timing=single shape=[1x2x3] tune.cache=false"
    keys = {"hw": "h200", "dtype": "fp8", "dtype.d": "fp32", "timing": "single", "shape": (1, 2, 3)}
    (overrides,) = composer.expand(line.split(), False)
    assert list(sweep(flattened(keys))) == [composer.options(overrides)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from([np.float64, np.float32, np.float16, ml_dtypes.bfloat16]),
    st.sampled_from([((), ()), ((3,), ()), ((2, 1), (3,)), ((), (2,))]),
    *[st.integers(1, 40)] * 3,
)
def test_assert_product_agrees_with_a_float64_product(dtype, leading, m, n, k):
    rng = np.random.default_rng([m, n, k])
    a = rng.standard_normal((*leading[0], m, k)).astype(dtype)
    b = rng.standard_normal((*leading[1], n, k)).astype(dtype).swapaxes(-1, -2)
    d = (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)
    pipeline.assert_product(a, b, d)
    at = tuple(int(rng.integers(size)) for size in d.shape)
    d[at] += dtype(1)
    with pytest.raises(
        AssertionError, match=rf"(?s)1 of {d.size} .*d\[{', '.join(map(str, at))}\]"
    ):
        pipeline.assert_product(a, b, d)


def test_assert_product_takes_torch_scales_and_epilogues():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 24), torch.randn(2, 5, 64)
    pipeline.assert_product(x, layer.weight.T, layer(x).relu(), bias=layer.bias, activation="relu")
    pipeline.assert_product(x[0, 0], x[0, 1], x[0, 0] @ x[0, 1])

    a, b = (torch.randn(size).to(torch.float8_e4m3fn) for size in ((5, 256), (256, 130)))
    scales = {"scale_a": torch.rand(5, 2), "scale_b": torch.rand(2, 2)}
    left = a.float() * scales["scale_a"].repeat_interleave(128, 1)
    right = (
        b.float() * scales["scale_b"].repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :130]
    )
    pipeline.assert_product(a, b, (left @ right).bfloat16(), **scales)
    with pytest.raises(AssertionError):
        pipeline.assert_product(a, b, (left @ b.float()).bfloat16(), **scales)


def test_assert_product_names_a_precision_that_passes_and_refuses_nonsense():
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    rounded = (a.view("u4") >> 13 << 13).view("f4") @ b
    with pytest.raises(AssertionError, match="precision='tf32'"):
        pipeline.assert_product(a, b, rounded)
    pipeline.assert_product(a, b, rounded, precision="tf32")
    with pytest.raises(AssertionError, match="shape"):
        pipeline.assert_product(a, b, rounded[1:])
    for bad in (a[:, 1:], a * np.nan, a.astype(int)):
        with pytest.raises(ValueError):
            pipeline.assert_product(bad, b, rounded)
