"""The CPU kernel's dot units. Where the processor lacks one, plain C stands in for its
instructions, under the same packing and tile logic."""

import ctypes
import functools
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import yaml

import pipeline
from pipeline import CONF, KERNELS
from pipeline.backends.base import Arguments
from pipeline.backends.library import LibraryBackend
from pipeline.compiler.cache import build_library
from pipeline.errors import Unsupported
from pipeline.problem import Dtype, Request, Role, make_problem

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="they are x86's")

STAND_INS = {path.name: path for path in (Path(__file__).parent / "cpu_stand_ins").glob("*.c")}
DTYPES = {
    "bf16": Dtype("", "bf16", "bf16", "fp32"),
    "int8": Dtype("", "int8", "int8", "int32", accumulator="int32"),
}
TYPES = {"bf16": ml_dtypes.bfloat16, "int8": np.int8, "fp32": np.float32, "int32": np.int32}
UNITS = [("amx", "bf16"), ("amx", "int8"), ("avx512_bf16", "bf16"), ("avx512_vnni", "int8")]
GUARD_BYTES = 4096


@functools.cache
def library(has_stand_ins):
    target = yaml.safe_load((CONF / "backend/native.yaml").read_text())["targets"]["cpu"]
    replaced = STAND_INS if has_stand_ins else {}
    sources = [replaced.get(path.name, path) for path in sorted(KERNELS.glob(*target["sources"]))]
    return build_library(sources, os.uname().machine, target["flags"]).path


def backend_of(path, threads=1):
    return LibraryBackend(ctypes.CDLL(str(path)), {"threads": threads})


def library_with(variant, format):
    problem = make_problem(Request(1, 1, 1), DTYPES[format])
    for has_stand_ins in (False, True):
        if variant in backend_of(library(has_stand_ins)).variants(problem):
            return library(has_stand_ins)
    pytest.skip(f"this processor cannot run {variant}, even with stand-ins")


def logical(stored, tensor):
    strides = [stride * stored.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, stored.dtype, stored, strides=strides)


@pytest.mark.parametrize(("variant", "format"), UNITS)
def test_random_sizes_layouts_and_threads(variant, format):
    """Padding and the workspace start as NaN, or -1."""
    path, rng = library_with(variant, format), np.random.default_rng(0)
    sizes = [(16, 200, 2304), (1100, 70, 1100), (70, 1100, 1100), (130, 100, 2100)]
    sizes += [[int(2 ** rng.uniform(0, top)) for top in (8, 8, 11.5)] for _ in range(60)]
    for index, (m, n, k) in enumerate(sizes):
        layout = ("nt", "nn", "tn", "tt")[index % 4]
        lda = (k if layout[0] == "n" else m) + int(rng.integers(3))
        request = Request(m, n, k, layout=layout, out_layout="nnt"[index % 3], lda=lda)
        problem = make_problem(request, DTYPES[format])
        stored = {
            role: np.full(tensor.stored_bytes, 0xFF, np.uint8).view(TYPES[tensor.format])
            for role, tensor in problem.tensors.items()
        }
        a, b, d = (logical(stored[r], problem.tensors[r]) for r in (Role.A, Role.B, Role.D))
        limit = 128 if format == "int8" else 32
        a[:], b[:] = (rng.integers(-limit, limit, each.shape) for each in (a, b))
        plan = backend_of(path, 1 if index < 4 else int(rng.integers(1, 5))).plan(problem, variant)
        guarded = np.full(plan.workspace_bytes + 2 * GUARD_BYTES, 0xFF, np.uint8)
        data = {role: array.ctypes.data for role, array in stored.items()}
        plan.bind(Arguments(data, guarded.ctypes.data + GUARD_BYTES, 0))()
        np.testing.assert_array_equal(d, a.astype(float) @ b.astype(float), str(request))
        assert (guarded[:GUARD_BYTES] == 0xFF).all() and (guarded[-GUARD_BYTES:] == 0xFF).all()


@pytest.mark.parametrize(("variant", "format"), UNITS)
def test_the_validator_passes_them_with_their_declared_precision(variant, format):
    results = pipeline.check(
        str(library_with(variant, format)),
        hw="cpu",
        variant=variant,
        dtype=format,
        shape=["3x70x531", "67x81x135"],
        epilogue="bias_relu",
        beta=2,
        batch=2,
    )
    for row in results.records:
        assert (row.status, row.variant) == ("ok", variant)
        assert ("flushed" in (row.precision or "")) == (format == "bf16")


@pytest.mark.parametrize("variant", ["amx", "avx512_bf16"])
def test_they_fuse_swiglu(variant):
    keys = {"shape": ["3x70x531", "130x1100x300"], "dtype": "bf16", "epilogue": "bias_swiglu"}
    pipeline.check(str(library_with(variant, "bf16")), hw="cpu", variant=variant, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"shape": "300x40x1100", "batch": 2, "layout": "nn"},
        {"shape": "20x300x1100", "batch": 2},
        {"shape": "1x1100x64", "groups": [130, 0, 75, 200], "layout": "nn"},
    ],
)
def test_a_held_block_is_packed_again_for_other_weights(keys):
    path = str(library_with("amx", "int8"))
    (row,) = pipeline.check(path, hw="cpu", variant="amx", dtype="int8", **keys).records
    assert row.status == "ok"


def test_a_unit_is_refused_for_other_formats():
    problem = make_problem(Request(8, 8, 8), Dtype("", "fp16", "fp16", "fp16"))
    backend = backend_of(library_with("amx", "bf16"))
    assert "amx" not in backend.variants(problem)
    with pytest.raises(Unsupported, match="no variant 'amx' for this problem"):
        backend.plan(problem, "amx")
