"""SwiGLU in `hopper` and after cuBLASLt. The tests of the host code need nvcc, but no GPU."""

import random

import pytest
from hopper_kernels import EVERY_VARIANT, backend, problem

import pipeline
from pipeline.errors import Unsupported

DTYPES = [
    "bf16",
    "bf16",
    "fp16",
    "tf32",
    "w8a8",
    "fp8",
    "fp8_block",
    "fp8_block",
    "mxfp4",
    "mxfp8",
    "nvfp4",
]
BIAS = {"epilogue": "bias_swiglu"}
ONE_WAVE, WAVES, UNALIGNED = (300, 528, 1000), (2104, 2320, 520), (21, 522, 523)
GROUPS = {"groups": (5, 0, 130, 1, 64, 100, 0)}
FAMILIES = {
    "persistent": ("bf16", WAVES, {}, "128x256_cluster2x1 128x176_cluster2x1 128x96_pingpong"),
    "streamed": ("bf16", WAVES, {}, "128x128_cluster1x2_stream"),
    "one wave": ("bf16", ONE_WAVE, BIAS, "128x192_cluster1x1x2 256x112"),
    "swapped": ("bf16", WAVES, BIAS, "192x200_swapped_cluster1x3 256x88_swapped_cluster2x1_stream"),
    "swapped, one wave": ("fp8_block", ONE_WAVE, {}, "128x112_swapped_cluster1x1x2 64x40_swapped"),
    "skinny": ("bf16", ONE_WAVE, BIAS, "skinny_112x16_split2 skinny_48x80"),
    "halves that end inside a run": (
        *("fp16", UNALIGNED, BIAS | {"alpha": 0.5, "beta": 2, "batch": 2}),
        "64x128 skinny_80x24_split3",
    ),
    "K outermost": ("bf16", WAVES, {"layout": "nn"}, "128x256_cluster2x1"),
    "column-major D": ("bf16", (304, 528, 256), {"out_layout": "t"}, "128x144"),
    "groups": ("bf16", (300, 512, 384), GROUPS, "128x256"),
    "block scales": ("fp8_block", (2104, 2304, 512), {}, "128x256_cluster2x1 128x96"),
    "a block of scales in both halves": (
        *("fp8_block", (20, 522, 512), BIAS),
        "64x64 skinny_64x24_split2",
    ),
    "microscaled": ("mxfp4", (300, 520, 512), {}, "128x128 skinny_96x32"),
}


def swiglu_problem(dtype, sizes, fields):
    return problem(dtype, *sizes, **{"epilogue": "swiglu"} | fields)


def check(name, dtype, sizes, fields, variant=None):
    keys = {"epilogue": "swiglu", "dtype": dtype, "shape": "x".join(map(str, sizes))}
    keys |= {"dtype.d" if key == "d" else key: value for key, value in fields.items()}
    (row,) = pipeline.check(name, **keys, **{f"backend.{name}.variant": variant}).records
    return row


def random_case(rng):
    """Its dtype, sizes and other fields. One half of N in three ends inside a run of 8."""
    dtype, m = rng.choice(DTYPES), rng.choice([1, 7, 16, 40, 130, 500])
    half = rng.choice([64, 64, 8, 8, 1, 3]) * rng.randint(1, 20)
    fields = {
        "layout": rng.choice(["nt", "nt", "nn", "tn", "tt"]),
        "out_layout": rng.choice("nnnt"),
        **rng.choice([{}, BIAS]),
        **rng.choice([{}, {}, {"alpha": 0.3, "beta": -2}]),
        **rng.choice([{}, {}, {"d": "fp16"}, {"d": "fp32"}]),
    }
    groups = {} if dtype[:2] in ("mx", "nv") else {"groups": (m // 2, 0, m - m // 2)}
    fields |= rng.choice([{}, {}, {"batch": 2}, groups])
    return dtype, (m, 2 * half, rng.choice([50, 256, 1000])), fields


def random_variants(seed, count):
    rng, host = random.Random(seed), backend(nominal_device=True, listed=EVERY_VARIANT)
    for _ in range(count):
        case = random_case(rng)
        listed = host.variants(swiglu_problem(*case))
        yield case, rng.choice([listed[0], *rng.choices(listed, k=2)])


def test_every_problem_has_variants_that_fit():
    for case, variant in random_variants(0, 80):
        assert backend(nominal_device=True).missing_sources(swiglu_problem(*case), variant)


@pytest.mark.parametrize(
    ("layout", "variant", "reason"),
    [
        ("nn", "128x128_swapped", "cannot be swapped"),
        ("nt", "128x88", "multiple of 16 columns"),
        ("nt", "128x48_cluster1x1x2", "multiple of 16 columns"),
        ("nn", "128x192", "of 128"),
        ("nt", "skinny_56x16", "multiple of 16 rows"),
        ("nn", "skinny_64x16", "K outermost"),
    ],
)
def test_a_tile_that_would_part_a_gate_from_its_up_is_refused(layout, variant, reason):
    case = swiglu_problem("bf16", (16, 512, 512), {"layout": layout})
    with pytest.raises(Unsupported, match=reason):
        backend(nominal_device=True).missing_sources(case, variant)


@pytest.mark.parametrize("m", [1, 16, 2048])
def test_a_models_weights_are_read_where_they_lie(m):
    case, host = swiglu_problem("bf16", (m, 28672, 4096), {}), backend(nominal_device=True)
    assert len(host.missing_sources(case, host.variants(case)[0])) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_passes_the_validator(name):
    *case, variants = FAMILIES[name]
    for variant in variants.split():
        assert not check("hopper", *case, variant).prepared


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_random_variants_on_random_problems(seed):
    for case, variant in random_variants(seed, 10):
        check("hopper", *case, variant)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "sizes", "fields", "bits"),
    [
        ("bf16", ONE_WAVE, BIAS, 8),
        ("fp16", UNALIGNED, BIAS | {"beta": 2, "batch": 2}, 11),
        ("fp32", ONE_WAVE, {"out_layout": "t"}, None),
        ("fp8", (304, 544, 256), {"d": "e4m3"}, 8),
        ("fp8_block", (300, 512, 384), GROUPS, 8),
    ],
)
def test_cublaslt_says_that_it_takes_a_pass_and_rounds_before_it(dtype, sizes, fields, bits):
    row = check("cublaslt", dtype, sizes, fields)
    assert row.route.endswith("swiglu in a separate pass")
    assert (f"rounded to {bits} bits" in (row.precision or "")) == bool(bits)
