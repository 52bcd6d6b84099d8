"""The Hopper backend's host code: names, choices and refusals. It needs nvcc, but no GPU."""

import itertools
import random
import re

import pytest
from hopper_kernels import EVERY_VARIANT, backend, problem, random_problem
from waiting import wait_until

from pipeline.errors import Unsupported

DTYPES = ["bf16", "fp16", "tf32", "int8", "fp8", "fp8_fast", "fp8_block", "mxfp4", "mxfp8", "nvfp4"]


def host(**options):
    return backend(nominal_device=True, **options)


def first_names(dtype):
    """As the first release's manual spells them."""
    clusters = ["", "_cluster2x1", "_cluster1x2", "_cluster2x2"]
    splits = ["", *(f"_split{count}" for count in (2, 3, 4, 6, 8))]
    tiles = [f"128x{cols}" for cols in (64, 128, 192, 256)]
    folds = ["", "_fp8"] if dtype == "mxfp4" else [""]
    yield from map("".join, itertools.product(tiles, clusters, splits, ["", "_plain"], folds))
    widths = (16, 32, 64, 128) if dtype == "bf16" else (16, 32, 64)
    for rows, cols in itertools.product((32, 40, 48, 56, 64, 80, 96, 112, 128), widths):
        alternates = rows <= 64 and (cols < 64 or dtype != "bf16")
        yield from (f"skinny_{rows}x{cols}{split}" for split in splits[: 4 if alternates else 6])


@pytest.mark.parametrize("dtype", ["bf16", "fp8_block", "mxfp4"])
@pytest.mark.parametrize("n", [1000, 1001])
def test_every_name_of_the_first_release_still_fits(dtype, n):
    case = problem(dtype, 700, n, 4096)
    assert all(host().missing_sources(case, name) for name in first_names(dtype))


@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (3000, 5120, 2880), (200, 4096, 14336)])
def test_no_choice_for_mxfp4_depends_on_the_data_folding_into_int8(shape):
    case = problem("mxfp4", *shape)
    tiled = [name for name in host().variants(case) if not name.startswith("skinny")]
    assert tiled and all(name.endswith("_fp8") for name in tiled)
    assert not any("_fp8" in name for name in host(fp8_route=False).variants(case))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("128x100", "multiple of 8"),
        ("128x999", "multiple of 8"),
        ("100x128", "64, 128, 192 or 256 rows"),
        ("256x256", "registers"),
        ("128x128_cluster4x4", "at most 8 blocks"),
        ("128x128_cluster0x2", "not of the usual form"),
        ("128x128_cluster1x1x3", "8 times"),
        ("128x128_pingpong_stream", "exclude each other"),
        ("128x128_split9", "so many ways"),
        ("128x128_cluster2x1_seated2", "seats are for one wave"),
        ("128x128_fp8", "only MXFP4"),
        ("skinny_33x16", "steps of 8"),
        ("skinny_64x16_swapped", "no suffix"),
        *((name, "not of the usual form") for name in ("", "x", "128x128_", "128x128_split0")),
    ],
)
def test_a_name_that_does_not_fit_is_refused_with_the_reason_and_one_that_does(name, reason):
    case = problem("bf16", 512, 512, 512)
    with pytest.raises(Unsupported, match=reason) as refusal:
        host().missing_sources(case, name)
    assert str(refusal.value).split()[-1] == host().variants(case)[0]


def test_every_listed_variant_fits_its_problem():
    rng = random.Random(5)
    for _ in range(150):
        case = random_problem(rng, DTYPES)
        listed = host(listed=EVERY_VARIANT).variants(case)
        assert listed and len(set(listed)) == len(listed), case
        for name in {listed[0], *rng.choices(listed, k=5)}:
            assert host().missing_sources(case, name), (name, case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 2**24), (2**26, 8, 8), (100_000, 100_000, 64)])
def test_extreme_shapes_have_a_variant(dtype, shape):
    case = problem(dtype, *shape)
    assert host().missing_sources(case, host().variants(case)[0])


def test_the_first_choice_fills_one_wave_where_no_round_tile_does():
    for m, n, k in (512, 2880, 4096), (1000, 3584, 3584), (384, 7168, 8192), (4608, 768, 3072):
        name = host().variants(problem("bf16", m, n, k))[0]
        rows, cols = map(int, re.match(r"(\d+)x(\d+)", name).groups())
        down, across = (n, m) if "_swapped" in name else (m, n)
        depth = re.search(r"_cluster\dx\dx(\d)", name)
        blocks = -(-down // rows) * -(-across // cols) * (int(depth[1]) if depth else 1)
        assert 110 <= blocks <= 132, name


@pytest.mark.parametrize("shape", [(4097, 4097, 4097), (1025, 1025, 4097), (3001, 2001, 2048)])
def test_unaligned_rows_of_the_result_are_staged_or_swapped(shape):
    """Written straight from registers, they take up to a fifth longer."""
    name = host().variants(problem("bf16", *shape))[0]
    assert "_swapped" in name or int(re.match(r"\d+x(\d+)", name)[1]) % 64 == 0


def test_only_thin_batches_with_a_short_k_are_offered_long_clusters():
    def has_long_clusters(m, n, k, batch):
        names = host(listed=EVERY_VARIANT).variants(problem("bf16", m, n, k, batch=batch))
        return any(re.search(r"_cluster1x[5-8]$", name) for name in names)

    assert has_long_clusters(984, 984, 64, batch=128)
    assert not has_long_clusters(984, 984, 64, batch=1)
    assert not has_long_clusters(64, 984, 984, batch=128)


def test_experts_with_no_rows_do_not_change_the_ranking():
    def ranked(*groups):
        return host().variants(problem("bf16", sum(groups), 4096, 2048, groups=groups))

    assert ranked(*[90] * 8) == ranked(*[90, 0, 0, 0] * 8) != ranked(*[900] * 8)


def test_shapes_share_a_kernel_and_only_what_is_needed_is_compiled():
    one, other = (
        host().missing_sources(problem("bf16", m, 4096, 4096), "128x256") for m in (2048, 3000)
    )
    assert one == other and len(one) == 1
    assert len(host().missing_sources(problem("bf16", 2048, 4096, 4097), "128x256")) == 2


def test_rows_too_long_for_tma_coordinates_get_the_kernel_of_unaligned_ones():
    longest, unaligned, usual = (
        host().missing_sources(problem("int8", 4, n, 16), "128x176") for n in (2**29, 99999, 2**28)
    )
    assert longest == unaligned != usual


def test_a_kernel_that_is_compiled_ahead_is_not_compiled_again(tmp_path, monkeypatch):
    case, library = problem("fp16", 8, 4096, 4096, d="fp32", epilogue="gelu"), host()
    monkeypatch.setenv("GEMM_PIPELINE_CACHE", str(tmp_path))
    library.compile_ahead(case, ["skinny_64x8"])
    wait_until(lambda: any(tmp_path.glob("builds-*/*.bin")), 120)
    (made,) = tmp_path.glob("builds-*/*.bin")
    inode, (source,) = made.stat().st_ino, library.missing_sources(case, "skinny_64x8")
    assert library.compile_source(source).path.stat().st_ino == inode


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (problem("fp32", 8, 8, 8), "operands must be"),
        (problem("int8", 8, 8, 8, alpha=2**25), "up to 2\\^24"),
        (problem("bf16", 8, 8, 8, epilogue="dgelu"), "training epilogues"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(case, reason):
    with pytest.raises(Unsupported, match=reason):
        host().variants(case)
