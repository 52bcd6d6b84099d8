"""The Python interface, and kernels as people write them, on a real GPU."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pipeline

pytestmark = pytest.mark.gpu
AS_WRITTEN = Path(__file__).parent / "kernels" / "as_written.cu"
EXAMPLES = Path(__file__).parents[1] / "examples"
SGEMM = "m,n,k,alpha,a,b,beta,c"
QUICK = {"shape": "200x264x136", "tune.search": "first", "timing.turns": 3}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def verdicts(results):
    return [row["status"] for row in results.rows]


def test_functions_and_files_run_here_and_leave_torchs_stream_as_it_was(torch):
    kept = []

    def keeps(a, b):
        kept[:] = [a]
        return a @ b

    kernels = [torch.matmul, keeps, EXAMPLES / "tiled.cu", EXAMPLES / "triton_gemm.py"]
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        results = pipeline.bench(kernels, **QUICK)
        assert torch.cuda.current_stream() == stream
    assert verdicts(results) == ["ok"] * 5, results
    assert all(row["timing_method"].startswith("gate") for row in results.rows)
    assert kept[0].is_cuda and kept[0].isfinite().all()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(pipeline.check, torch.matmul, **QUICK).result()
    assert pipeline.check(lambda a, b: a @ b, isolate=True, **QUICK)


def test_wrong_functions_are_explained(torch):
    side = torch.cuda.Stream()

    def aside(a, b):
        with torch.cuda.stream(side):
            return a @ b

    assert verdicts(pipeline.bench(aside, **QUICK | {"shape": "2048x2048x2048"}))[1] == "wrong"
    with pytest.raises(AssertionError, match="signature=linear"):
        pipeline.check(torch.nn.functional.linear, **QUICK)
    a, b = torch.randn(2, 64, 64, device="cuda", dtype=torch.bfloat16)
    pipeline.assert_product(a, b, a @ b)


def test_prepared_weights(torch):
    def stores(a, weights):
        return weights.setdefault("d", a @ weights["b"]).clone()

    stores.prepare = lambda b: {"b": b.clone()}
    kernels = {"honest": lambda a, packed: a @ packed.T, "stores": stores}
    results = pipeline.bench(kernels, prepare=lambda b: b.T.contiguous(), **QUICK)
    assert verdicts(results) == ["ok", "ok", "wrong"], results
    assert results.rows[1]["prepared"] and results.rows[1]["deterministic"]


def test_a_tutorials_signature_on_a_grid():
    keys = QUICK | {"dtype": "fp32", "signature": SGEMM, "layout": "nn", "beta": [0, 2]}
    results = pipeline.bench(f"{AS_WRITTEN}:sgemm", grid={"THREADS": [64, 256]}, **keys)
    assert verdicts(results) == ["ok"] * 6, results
    assert [row["rank"] for row in results.rows[:3]] == [None, 1, 2]


@pytest.mark.parametrize("timing", ["burst", "single"])
def test_the_timer_reads_a_kernel_of_known_duration(timing):
    keys = {"shape": "1x1x1", "dtype": "fp32", "timing": timing, "timing.statistic": "best"}
    _, short, long = pipeline.bench(f"{AS_WRITTEN}:waits", grid={"WAIT_US": [50, 300]}, **keys).rows
    assert 49 <= short["time_us"] < 65 and 299 <= long["time_us"] < 315


def test_the_printed_command_gives_the_same_failure_with_its_config_dir(cli):
    (hw := cli.folder / "conf" / "hw").mkdir(parents=True)
    (hw / "mine.yaml").write_text("defaults: [nvidia, _self_]\nname: mine\n")
    options = ["hw=mine", "dtype=fp32", "shape=72x40x56", f"signature={SGEMM}", "tune.search=first"]
    first = cli("--config-dir", "conf", *options, f"kernel={AS_WRITTEN}:sgemm").rows[1]
    assert first["status"] == "wrong" and "try layout=nn" in first["reason"]
    again = cli(*shlex.split(first["reproduce"])[3:])
    assert (again.status, again.rows[1]["failure"]) == (1, first["failure"])


def test_deepgemm():
    pytest.importorskip("deep_gemm")
    keys = QUICK | {"dtype": ["bf16", "fp8_block"], "shape": ["130x264x384", "130x264x100"]}
    rows = pipeline.bench("deepgemm", **keys).rows[1::2]
    assert [row["status"] for row in rows] == ["ok", "unsupported"] * 2, rows
    assert "DeepGEMM" in rows[0]["environment"]["library"]
