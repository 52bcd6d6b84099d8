"""The Hopper backend through the command line, so the pipeline's validator judges every result."""

import random

import pytest

pytestmark = pytest.mark.gpu

QUICK = ("tune.search=first", "timing=single", "timing.warmup=0", "timing.repeats=1")
PIN = "backend.hopper.variant"

TILED = "128x256_cluster2x1,128x192_cluster1x2_split3,128x128_plain,128x64"
SKINNY = "skinny_112x16_split2,skinny_56x32_split3,skinny_40x64_split4,skinny_128x64"


def sweep(cli, *arguments):
    """Hopper is its own baseline here, so that nothing else runs."""
    ran = cli("-m", "backend=hopper", "baseline=hopper", "tune.cache=false", *QUICK, *arguments)
    if any(row["environment"]["arch"].rstrip("a") != "sm_90" for row in ran.rows):
        pytest.skip("needs a Hopper GPU")
    assert ran.status in (0, 2), ran.output
    return ran.rows


def right(cli, count, *arguments):
    rows = sweep(cli, *arguments)
    assert [row["status"] for row in rows] == ["ok"] * count, [row["reason"] for row in rows]
    return rows


def random_shapes(seed, count):
    """Each side is as likely to be tiny as large, and as likely to be aligned as not."""
    rng = random.Random(seed)

    def side():
        return round(2 ** rng.uniform(0, 6)) * rng.choice([1, 16]) + rng.choice([0, 0, 1, 9])

    return ",".join(f"{side()}x{side()}x{side()}" for _ in range(count))


def test_random_shapes_in_both_storage_orders(cli):
    shapes = f"shape=[1x1x1,{random_shapes(seed=8, count=3)}]"
    right(cli, 24, "dtype=bf16,fp8_block,mxfp4", shapes, "layout=nt,tn")


def test_every_kernel_is_right_at_ragged_edges(cli):
    variants = f"{PIN}={TILED},{SKINNY}"
    rows = right(cli, 24, "dtype=fp16,fp8_block,nvfp4", "shape=150x1001x1000", variants)
    assert {row["variant"] for row in rows} == {*TILED.split(","), *SKINNY.split(",")}


def test_plain_products_at_every_tile_width(cli):
    variants = f"{PIN}=128x64_cluster1x2,128x128,128x192_plain,128x256_cluster2x1"
    right(cli, 8, "dtype=bf16,fp8_block", "shape=300x520x640", variants)


def test_a_result_leaves_during_the_next_tile_however_short_or_long(cli):
    """More tiles than SMs, with half of the last row of tiles past the edge."""
    shapes = "shape=[2100x2312x128,2100x2312x896]"
    right(cli, 8, "dtype=bf16,fp8_block", shapes, f"{PIN}=128x192,128x256_cluster2x1")


def test_transposed_operands_and_many_tiles_a_block(cli):
    variants = f"{PIN}=128x64_cluster2x1_split2,128x192_cluster2x2,skinny_64x128_split2"
    right(cli, 9, "shape=2200x1208x264", "layout=nn,tn,tt", variants)


def test_batches_padding_and_the_whole_epilogue(cli):
    padded = ("batch=2", "lda=403", "ldb=416", "ldc=277", "ldd=288", "alpha=0.5", "beta=2")
    choices = ("out_layout=n,t", "dtype.d=bf16,fp32", f"{PIN}=128x128,skinny_64x32_split2")
    right(cli, 8, "shape=70x264x384", "epilogue=bias_gelu", *padded, *choices)


def test_fp8_scalings_and_formats_declare_their_accumulator(cli):
    scales = ("dtype.scale_a=row", "dtype.scale_b=row", "dtype.b=e5m2", "epilogue=bias_relu")
    variants = f"{PIN}=128x256,skinny_128x32"
    rows = right(cli, 4, "shape=130x520x640", "dtype=fp8,fp8_fast", *scales, variants)
    for row in rows:
        assert "14-bit sums" in row["precision"]
        assert ("promoted every 128" in row["precision"]) == (row["dtype"] == "fp8")


def test_tf32_and_int8_with_their_epilogues(cli):
    epilogue = ("epilogue=bias_relu", "alpha=3", "beta=-2")
    right(cli, 8, "dtype=tf32,int8", "shape=[5x1001x300,530x520x392]", "layout=nt,tn", *epilogue)


def test_groups_may_be_empty_or_end_anywhere(cli):
    groups = "groups=[5,0,130,1,64,257,0]"
    right(cli, 4, "shape=457x520x384", groups, "dtype=bf16,fp8_block", "layout=nt,tn")


def test_microscaled_results_name_their_route(cli):
    shape = "shape=200x264x512"
    rows = right(cli, 4, shape, "dtype=mxfp4,mxfp8", f"{PIN}=128x256,skinny_128x64")
    assert {(row["dtype"], row["route"]) for row in rows} == {
        ("mxfp4", "emulated: folded into int8"),
        ("mxfp8", "emulated: decoded to bf16"),
        ("mxfp4", "emulated: decoded to bf16 in the kernel"),
        ("mxfp8", "emulated: decoded to bf16 in the kernel"),
    }
    assert not any(row["precision"] for row in rows)

    (folding,) = right(cli, 1, shape, "dtype=mxfp4", "init=outliers", f"{PIN}=128x256_fp8")
    assert folding["route"] == "emulated: folded into e5m2"
    assert "14-bit sums promoted every 128" in folding["precision"]


def test_refusals_give_their_reason(cli):
    rows = sweep(cli, "shape=64x64x64", "dtype=fp32,bf16", "epilogue=none,dgelu", f"{PIN}=128x999")
    reasons = {(row["dtype"], row["epilogue"]): row["reason"] for row in rows}
    assert {row["status"] for row in rows} == {"unsupported"}
    assert "operands must be" in reasons["fp32", "none"]
    assert "training epilogues" in reasons["bf16", "dgelu"]
    assert "no variant '128x999'" in reasons["bf16", "none"]
