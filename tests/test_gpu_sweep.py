"""Dtypes, layouts, epilogues and batches together on an H100, and inputs that have broken other
tools. Nothing here is judged by time, so the runs take no turns on the GPU."""

import ml_dtypes
import numpy as np
import pytest
import yaml

from pipeline import CONF
from pipeline.workloads.stand_ins import WEIGHT_ONLY

pytestmark = pytest.mark.gpu

REFUSED_BY_ALL = {*WEIGHT_ONLY, "w8a8"}
DTYPES = sorted({path.stem for path in CONF.glob("dtype/*.yaml")} - REFUSED_BY_ALL)
HOPPER_DTYPES = [
    "bf16",
    "fp16",
    "fp8",
    "fp8_e5m2",
    "fp8_fast",
    "fp8_block",
    "mxfp4",
    "mxfp8",
    "nvfp4",
]
EPILOGUES = ["none", "bias", "relu", "gelu", "bias_relu", "bias_gelu"]
# With each epilogue in turn. nt comes up most, because cuBLASLt's 8-bit kernels take no other.
STORAGE = [("nt", 1), ("nn", 2), ("tn", 1), ("nt", 2), ("tt", 2), ("nt", 1), ("nn", 1)]
QUICK = ("hw=h100", "backend=hopper", "tune.search=first", "timing.turns=1")


def run(cli, *arguments):
    ran = cli(*QUICK, *arguments, env={"TMPDIR": str(cli.folder)})
    assert ran.status == 0, ran.output
    assert all(row["status"] == "ok" or row["reason"] for row in ran.rows)
    return ran.rows


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_ok_and_reasoned_refusals(cli, dtype):
    (cli.folder / "experiment").mkdir()
    for index, epilogue in enumerate(EPILOGUES):
        layout, batch = STORAGE[(index + DTYPES.index(dtype)) % len(STORAGE)]
        settings = yaml.safe_dump({"layout": layout, "batch": batch, "epilogue": epilogue})
        (cli.folder / "experiment" / f"{epilogue}.yaml").write_text(
            f"# @package _global_\n{settings}"
        )
    sweep = ("-m", "--config-dir", cli.folder, f"+experiment={','.join(EPILOGUES)}")
    rows = run(cli, *sweep, f"dtype={dtype}", "shape=[edges,2048x2048x2048]")
    assert len(rows) == 6 * 6 * 2
    assert any(row["status"] == "ok" for row in rows) or dtype == "fp8_block_fnuz"
    refused = {
        row["reason"] for row in rows if row["backend"] == "hopper" and row["status"] != "ok"
    }
    assert not refused or dtype not in HOPPER_DTYPES


def test_the_first_launch_of_a_worker_may_be_tensor_scaled_fp8(cli):
    assert [row["status"] for row in run(cli, "dtype=fp8", "shape=1024x1024x1024")] == ["ok", "ok"]


def test_an_offset_past_two_to_the_31(cli):
    assert run(cli, "dtype=int8", "shape=32769x65536x16")[0]["status"] == "ok"


def test_alpha_and_beta_in_every_tile_and_layout(cli):
    storage = ("layout=nt,nn,tn,tt", "out_layout=n,t", "dtype.d=bf16,fp32")
    rows = run(cli, "-m", "shape=520x776x264", "alpha=0.5", "beta=2", *storage)
    assert [row["status"] for row in rows] == ["ok"] * 32


def test_a_leading_dimension_that_equals_another_size(cli):
    rows = run(cli, "shape=32x64x8", "layout=tn", "lda=64", "ldb=64", "ldd=64")
    assert [(row["status"], row["lda"]) for row in rows] == [("ok", 64)] * 2


def test_an_honest_fp32_kernel_on_positive_inputs(cli):
    assert run(cli, "dtype=fp32", "shape=2048x2048x2048", "init=uniform")[0]["status"] == "ok"


def test_e5m2_gives_exactly_768(cli):
    a = np.full((512, 8192), 1 / 32, ml_dtypes.float8_e5m2).view(np.uint8)
    np.savez(cli.folder / "mine.npz", a=a, b=np.full((8192, 512), 3.0), scale_a=1.0, scale_b=1.0)
    hopper = run(cli, "dtype=fp8_e5m2", "inputs=mine.npz")[1]
    assert (hopper["status"], hopper["max_error"]) == ("ok", 0)
