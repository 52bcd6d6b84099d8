"""What the tests of the Hopper backend share: its library, and seeded problems of every kind."""

import ctypes
import functools

import pytest
import yaml

from pipeline import CONF, KERNELS
from pipeline.backends.on_demand import OnDemandBackend
from pipeline.compiler.cache import build_library
from pipeline.errors import Unsupported, UsageError
from pipeline.problem import Dtype, Request, make_problem

ARCH = "sm_90a"
EVERY_VARIANT = 100_000


@functools.cache
def backend(**options):
    try:
        built = build_library(sorted(KERNELS.glob("hopper/*.cu")), ARCH)
    except (Unsupported, UsageError) as error:
        pytest.skip(str(error))
    return OnDemandBackend(ctypes.CDLL(str(built.path)), options, ARCH)


def problem(dtype, m, n, k, d=None, formats=(), **fields):
    keys = yaml.safe_load((CONF / "dtype" / f"{dtype}.yaml").read_bytes()) | dict(formats)
    return make_problem(Request(m, n, k, **fields), Dtype(**keys | {"d": d or keys["d"]}))


def random_problem(rng, dtypes):
    """Sides are as likely to be short as long, and one in four is not aligned."""

    def side(longest):
        return round((longest / 16) ** rng.random()) * 16 + rng.choice([0, 0, 8, -15])

    dtype = rng.choice(dtypes)
    fields = {
        "layout": rng.choice(["nt", "nt", "nn", "tn", "tt"]),
        "out_layout": rng.choice("nnnt"),
        "batch": rng.choice([1, 1, 1, 2]),
        "epilogue": rng.choice(["none", "none", "bias", "bias_relu"]),
        "alpha": rng.choice([1, 1, 2]),
        "beta": rng.choice([0, 0, 0, -3]),
        "d": None if dtype == "int8" else rng.choice([None, None, "fp16", "fp32"]),
    }
    return problem(dtype, side(3000), side(3000), side(1000), **fields)
