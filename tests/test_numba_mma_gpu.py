"""The numba.cuda tensor-core kernel on a GPU, through the validator."""

import pytest

import pipeline
from pipeline.api import multiply, plans

pytestmark = pytest.mark.gpu

EVERYTHING = {"alpha": -2, "beta": 3, "epilogue": "bias_relu"}
SHAPES = ["1x1x1", "67x131x203", "264x392x1096"]
CASES = [
    ("128x256", {"dtype": "bf16"}),
    ("256x128", {"dtype": "fp16", "layout": "tn"}),
    ("128x128", {"dtype": "bf16", "layout": "nn", "batch": 2, "epilogue": "bias_gelu"}),
    ("128x128_split2", {"dtype": "int8", "layout": "nn", **EVERYTHING}),
    ("128x64", {"dtype": "tf32", "layout": "tt", "out_layout": "t", **EVERYTHING}),
    ("64x128_split3", {"dtype": "fp16", "layout": "tt", "out_layout": "t", **EVERYTHING}),
    ("64x96", {"dtype": "bf16", "layout": "tn", "epilogue": "bias"}),
    ("64x64", {"dtype": "fp8", "dtype.scale_a": "row", "dtype.scale_b": "row"}),
    ("32x64_split2", {"dtype": "fp8_e5m2", "dtype.b": "e4m3", "epilogue": "bias"}),
    ("16x64_split4", {"dtype": "bf16"}),
    ("16x32", {"dtype": "bf16"}),
    (None, {"dtype": "fp32"}),
]


@pytest.mark.parametrize(("variant", "keys"), CASES)
def test_every_tile_and_format(variant, keys):
    results = pipeline.check("numba_cuda", variant=variant, shape=SHAPES, **keys)
    assert [row.status for row in results.records] == ["ok"] * len(SHAPES)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "tf32", "int8", "fp8"])
@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
def test_every_format_in_every_layout(dtype, layout):
    keys = {"dtype": dtype, "layout": layout, "shape": "208x336x1104"}
    assert pipeline.check("numba_cuda", variant="64x64", **keys).records[0].status == "ok"


def test_a_graph_replays_a_split_and_a_packed_operand():
    keys = {"shape": "16x520x2049", "variant": "16x64_split4", "timing.turns": 3}
    (row,) = pipeline.bench("numba_cuda", baseline="numba_cuda", **keys).records
    assert row.status == "ok" and row.deterministic and "graph" in row.timing_method


def test_gemm_runs_it_on_cards_without_a_kernel_of_their_own(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(plans, "GPU_BACKENDS", {})
    monkeypatch.setattr(multiply, "_calls", {})
    torch.manual_seed(0)
    a, b = (torch.randint(-4, 5, (lines, 2048), device="cuda").bfloat16() for lines in (9, 200))
    for variant in ("16x64_split4", "16x64_split4", None):
        product = pipeline.gemm(a, b.T, variant=variant)
        assert torch.equal(product, (a.double() @ b.double().T).bfloat16())
