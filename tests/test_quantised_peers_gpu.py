"""Other libraries' kernels for quantised weights, under the judge."""

import pytest

import pipeline

pytestmark = pytest.mark.gpu
FP16 = {"dtype.a": "fp16", "dtype.d": "fp16"}


@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        *((each, {}) for each in ("w4a16", "w4a16_zp", "w8a16", "fp8_a16")),
        *((each, {}) for each in ("mxfp4_a16", "nvfp4_a16")),
        ("w4a16", FP16),
        ("w4a16_zp", {"dtype.group": "row"}),
        ("w4a16", {"epilogue": "bias", "groups": [10, 0, 30]}),
    ],
)
def test_humming_passes_with_what_it_declares(dtype, keys):
    pytest.importorskip("humming")
    (row,) = pipeline.check("humming", dtype=dtype, shape="16x512x1024", **keys).rows
    assert row["status"] == "ok" and "bit inputs" in row["precision"]


@pytest.mark.parametrize(("shape", "group"), [("1x512x1024", 128), ("33x80x96", 32)])
def test_torchs_int4_kernel_passes_with_what_it_declares(shape, group):
    pytest.importorskip("torch")
    (row,) = pipeline.check("torch_int4", dtype="w4a16", shape=shape, **{"dtype.group": group}).rows
    assert (row["status"], row["precision"]) == ("ok", "8-bit inputs")
