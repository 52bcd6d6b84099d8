"""The Hopper backend's kernels for quantised weights, judged by the pipeline's validator."""

import pytest
from hopper_kernels import backend, problem

import pipeline

pytestmark = pytest.mark.gpu

FP16 = {"a": "fp16", "d": "fp16"}
FORMATS = [
    ("w4a16", {}),
    ("w4a16", {"group": "row"}),
    ("w4a16", {"group": 48} | FP16),
    ("w4a16_zp", {"group": 32}),
    ("w4a16_zp", {"group": 64, "reordered": True} | FP16),
    ("w8a16", {}),
    ("w8a16", {"b": "uint8"}),
    ("w8a16", {"b": "uint8", "group": "row"} | FP16),
    *((name, formats) for name in ("fp8_a16", "mxfp4_a16", "nvfp4_a16") for formats in ({}, FP16)),
]
BOTH_LOOPS = "packed_64x8 packed_128x24"

EXPERTS = {"groups": (5, 0, 130, 1, *[0] * 30, 64, 100, 0)}
WHOLE_EPILOGUE = {"epilogue": "bias_gelu", "alpha": 0.5, "beta": 2}
SCHEDULES = {
    "within a block": ("w4a16", (5, 200, 1408), {}, "packed_64x8 packed_64x40"),
    "within a cluster": (
        *("w4a16", (70, 520, 1408), {"epilogue": "bias"}),
        "packed_128x80_split3 packed_256x24_split2",
    ),
    "streamed": (
        *("w4a16", (300, 1000, 1024), {}),
        "packed_128x160_stream packed_256x64_stream",
    ),
    "many tiles": ("w4a16", (1100, 2312, 256), {}, "packed_192x80 packed_128x256"),
    "streamed, with whole tiles": ("w4a16", (1100, 2312, 640), {}, "packed_128x128_stream"),
    "unaligned": (
        *("w4a16_zp", (77, 333, 1001), {"layout": "tn", "out_layout": "t", "batch": 3}),
        "packed_64x48_split3",
    ),
    "epilogue": ("fp8_a16", (40, 264, 384), WHOLE_EPILOGUE, "packed_128x40"),
    "gated": (
        *("nvfp4_a16", (20, 330, 384), {"epilogue": "bias_swiglu"}),
        "packed_128x24 packed_64x24",
    ),
    "gated, streamed": ("w4a16", (300, 1040, 512), {"epilogue": "swiglu"}, "packed_256x128_stream"),
    "experts": (
        *("mxfp4_a16", (300, 520, 384), EXPERTS),
        "packed_128x32_stream packed_256x16",
    ),
    "int8": ("w8a8", (30, 520, 1000), {"epilogue": "bias"}, "skinny_64x32_split2 128x128"),
}


def check(dtype, sizes, fields, formats, variants):
    case = problem(dtype, *sizes, formats=formats, **fields)
    backend().compile_variants(case, variants.split())
    keys = {"dtype": dtype, "shape": "x".join(map(str, sizes)), **fields}
    keys |= {f"dtype.{key}": value for key, value in formats.items()}
    for variant in variants.split():
        pipeline.check("hopper", **keys, **{"backend.hopper.variant": variant})


@pytest.mark.parametrize(("dtype", "formats"), FORMATS, ids=str)
def test_each_format_is_decoded_rightly(dtype, formats):
    check(dtype, (13, 200, 704), {}, formats, BOTH_LOOPS)


@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule_passes_the_validator(name):
    dtype, sizes, fields, variants = SCHEDULES[name]
    check(dtype, sizes, fields, {}, variants)
