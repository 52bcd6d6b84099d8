"""The cuBLASLt backend through the command line. What is refused is what an H100 refuses."""

import pytest

from pipeline import KERNELS
from pipeline.problem import EPILOGUES

pytestmark = pytest.mark.gpu

DTYPES = sorted(path.stem for path in (KERNELS.parent / "conf/dtype").glob("*.yaml"))
SHAPE = "shape=192x256x384"
FIRST = "tune.search=first"


def sweep(cli, *arguments):
    ran = cli("-m", "backend=cublaslt", "tune.cache=false", *arguments)
    if any(row["environment"]["arch"].rstrip("a") != "sm_90" for row in ran.rows):
        pytest.skip("needs a Hopper GPU")
    assert ran.status == 0, ran.output
    assert all(row["status"] in ("ok", "unsupported") for row in ran.rows), ran.output
    return ran.rows


def refusals(rows, *keys):
    return {tuple(row[key] for key in keys): row["reason"] for row in rows if row["status"] != "ok"}


def test_every_dtype_runs_or_names_the_rule_that_it_breaks(cli):
    scaled = ("alpha=2", "beta=-2", "batch=2", "lda=400", "ldb=416", "ldc=272", "ldd=288")
    rows = sweep(cli, FIRST, SHAPE, *scaled, f"dtype={','.join(DTYPES)}", "layout=nt,tn")
    never = {
        "fp8_e5m2": "e5m2 by e5m2",
        "fp8_block_fnuz": "no e4m3fnuz",
        "mxfp4": "MXFP4",
        "mxfp8": "compute capability 10.0",
        "nvfp4": "compute capability 10.0",
    }
    never |= {dtype: "weight-only" for dtype in DTYPES if dtype.endswith(("a16", "_zp", "a8"))}
    expected = {(dtype, layout): words for dtype, words in never.items() for layout in ("nt", "tn")}
    expected |= {(dtype, "tn"): "layout=nt" for dtype in ("fp8", "fp8_fast", "fp8_block")}
    refused = refusals(rows, "dtype", "layout")
    assert len(rows) == 2 * len(DTYPES)
    assert refused.keys() == expected.keys()
    assert all(words in refused[key] for key, words in expected.items()), refused


def test_every_epilogue_runs(cli):
    rows = sweep(cli, FIRST, SHAPE, "layout=tn", "dtype=fp16", f"epilogue={','.join(EPILOGUES)}")
    assert [row["status"] for row in rows] == ["ok"] * len(EPILOGUES)


def test_column_major_output_keeps_the_sums_of_a_and_b_apart_and_refuses_a_bias(cli):
    epilogues = "epilogue=bias,bgrad_a,bgrad_b"
    rows = sweep(cli, FIRST, SHAPE, "layout=tt", "out_layout=t", epilogues)
    refused = refusals(rows, "epilogue")
    assert refused.keys() == {("bias",), ("bgrad_b",)}
    assert "out_layout=n" in refused["bias",]
    assert "layout=nn or tn" in refused["bgrad_b",]


def test_rounding_before_the_epilogue_is_declared_only_where_it_may_happen(cli):
    epilogues = "epilogue=relu,bias,bias_gelu,bias_relu_aux,dgelu_bgrad"
    rows = sweep(cli, FIRST, "shape=[17x17x333,192x256x384]", epilogues)
    assert [row["status"] for row in rows] == ["ok"] * 10
    early = {(row["m"], row["epilogue"]) for row in rows if "8 bits" in (row["precision"] or "")}
    if not rows[0]["environment"]["library"].startswith("cuBLASLt 13.1."):
        assert early == {(row["m"], row["epilogue"]) for row in rows if row["epilogue"] != "relu"}
        return
    unaligned = {(17, name) for name in ("bias", "bias_gelu", "bias_relu_aux", "dgelu_bgrad")}
    assert early == unaligned | {(192, "dgelu_bgrad")}


def test_groups_of_any_size_run_as_a_loop(cli):
    groups = "groups=[5,0,130,1,2,33,7],[3,8,0,13]"
    rows = sweep(cli, SHAPE, groups, "dtype=bf16,int8,fp8_block")
    assert [row["status"] for row in rows] == ["ok"] * 6
    assert all("calls in a loop" in row["route"] for row in rows)


def test_sums_in_the_output_type_are_left_out_unless_asked_for_and_then_declared(cli):
    option = "backend.cublaslt.narrow_reduction=false,true"
    default, admitted = sweep(cli, FIRST, "shape=1025x1025x4097", option)
    assert default["status"] == admitted["status"] == "ok"
    assert not default["precision"]
    assert "partial sums of 8 bits" in admitted["precision"]


def test_an_exhaustive_search_goes_beyond_the_heuristic_and_its_names_can_be_pinned(cli):
    (searched,) = sweep(cli, SHAPE, "tune.search=exhaustive", "tune.budget_s=1")
    timed = [each for each in searched["candidates"] if each["time_us"]]
    assert len({each["variant"] for each in timed}) == len(timed) > 8

    slowest = timed[-1]
    pin = f"backend.cublaslt.variant={slowest['variant']},algo66_tile3x3"
    pinned, misspelt = sweep(cli, SHAPE, pin)
    assert (pinned["status"], pinned["variant"]) == ("ok", slowest["variant"])
    assert pinned["workspace_bytes"] == slowest["workspace_bytes"]
    assert "is not the name of a cuBLASLt variant" in misspelt["reason"]


@pytest.mark.parametrize(
    "options",
    [
        "shape=32x256x512 layout=tt beta=0.7 "
        "backend.cublaslt.variant=algo66_tile32x64_stages64xauto_cluster4x1",
        "shape=1x257x2049 layout=nn dtype=fp16 alpha=0.5 beta=0.5 tune.search=first",
    ],
)
def test_relus_mask_passes_at_tiny_sums(cli, options):
    (row,) = sweep(cli, "epilogue=relu_aux", "timing.turns=1", *options.split())
    assert (row["status"], row["reason"]) == ("ok", None)
