"""The host code of Hopper's kernels for quantised weights. It needs nvcc, but no GPU."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hopper_kernels import EVERY_VARIANT, backend, problem, random_problem

from pipeline.errors import Unsupported

WEIGHT_ONLY = ["w4a16", "w4a16_zp", "w8a16", "fp8_a16", "mxfp4_a16", "nvfp4_a16"]


def host(**options):
    return backend(nominal_device=True, **options)


def test_every_listed_variant_fits_its_problem():
    rng = random.Random(6)
    for _ in range(100):
        case = random_problem(rng, [*WEIGHT_ONLY, "w8a8"])
        listed = host(listed=EVERY_VARIANT).variants(case)
        assert listed and len(set(listed)) == len(listed), case
        for name in {listed[0], *rng.choices(listed, k=5)}:
            assert host().missing_sources(case, name), (name, case)


@pytest.mark.parametrize("dtype", WEIGHT_ONLY)
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 1, 2**24), (2**26, 8, 8), (100_000, 100_000, 64)])
def test_extreme_shapes_have_a_variant(dtype, shape):
    case = problem(dtype, *shape)
    assert host().missing_sources(case, host().variants(case)[0])


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("128x128", "not of the usual form"),
        ("packed_128x16_split1", "not of the usual form"),
        ("packed_100x16", "64, 128, 192 or 256 rows"),
        ("packed_128x72", "steps of 16"),
        ("packed_256x256", "registers"),
        ("packed_64x16_split3", "so many ways"),
        ("packed_64x16_stream", "128 rows or more"),
    ],
)
def test_a_name_that_does_not_fit_is_refused_with_the_reason_and_one_that_does(name, reason):
    case = problem("w4a16", 16, 512, 512)
    with pytest.raises(Unsupported, match=reason) as refusal:
        host().missing_sources(case, name)
    assert str(refusal.value).split()[-1] == host().variants(case)[0]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (problem("w4a16", 8, 8, 8, epilogue="dgelu"), "training epilogues"),
        (problem("fp8_a16", 8, 8, 8, formats={"b": "e5m2"}), "integers of 4 or 8 bits"),
        (problem("w8a8", 8, 8, 2**17), "summed in int32"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(case, reason):
    with pytest.raises(Unsupported, match=reason):
        host().variants(case)


@pytest.mark.parametrize(
    ("fields", "gathers"),
    [({}, False), ({"layout": "nn"}, False), ({"layout": "tt"}, True), ({"lda": 2881}, True)],
)
def test_activations_are_copied_only_where_they_cannot_be_read_in_place(fields, gathers):
    case = problem("mxfp4_a16", 16, 2880, 2880, **fields)
    sources = host().missing_sources(case, host().variants(case)[0])
    assert any("GatherTokens" in each for each in sources) == gathers


def test_a_sample_of_first_choices_compiles_without_spills_or_serialised_multiplies():
    cases = [
        problem("w4a16", 1, 4096, 4096),
        problem("w4a16_zp", 128, 4096, 4096, epilogue="bias"),
        problem("nvfp4_a16", 4096, 28672, 4096, epilogue="swiglu"),
        problem("mxfp4_a16", 64, 2880, 2880, groups=(20, 0, 44)),
    ]
    sources = [host().missing_sources(case, host().variants(case)[0])[0] for case in cases]
    with ThreadPoolExecutor(2) as pool:
        for built in pool.map(host().compile_source, sources):
            assert " 0 bytes spill stores" in built.log
            assert not re.search(r"C75\d\d|warning", built.log)
