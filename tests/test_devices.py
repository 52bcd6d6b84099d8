"""Each card gets its own peaks, and the torch backend speaks torch's language."""

import numpy as np
import pytest
from judging import case_of
from pipeline.kernels.python.torch_mm import full_precision, mx_scales

from pipeline.engine.checking.limits import with_own_peaks
from pipeline.errors import Unsupported
from pipeline.presets import BuiltInPresets
from pipeline.records.device import DeviceInfo
from pipeline.settings import Hardware


def card(name):
    return DeviceInfo("cuda", name, "", "", "sm_80", 1, 1, 1)


def hardware(name, **changes):
    return Hardware(**BuiltInPresets().group_file("hw", name) | changes)


@pytest.mark.parametrize(
    ("asked", "name", "gbps", "tflops"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", 2039, 312),
        ("a100", "NVIDIA A100 80GB PCIe", 1935, 312),
        ("a100", "NVIDIA A100-SXM4-40GB", 1555, 312),
        ("a100", "NVIDIA A100-PCIE-40GB", 1555, 312),
        ("a100", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", None, None),
        ("a100", "NVIDIA A100 80GB PCIe MIG 3g.40gb", None, None),
        ("a100", "GRID A100-4C", None, None),
        ("h100", "NVIDIA H100 80GB HBM3", 3350, 989),
        ("h100", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", None, None),
        ("h100", "NVIDIA H100 PCIe", None, None),
        ("h200", "NVIDIA H200", 4800, 989),
        ("h200", "NVIDIA H200 MIG 1g.18gb", None, None),
        ("b200", "NVIDIA B200 MIG 1g.23gb", None, None),
    ],
)
def test_a_card_gets_its_own_peaks_or_none(asked, name, gbps, tflops):
    hw = with_own_peaks(hardware(asked), card(name))
    assert (hw.peak_gbps, hw.peak_tflops.get("bf16")) == (gbps, tflops)


def test_peaks_that_the_user_gave_stay():
    peaks = hardware("h100").peak_tflops | {"bf16": 120}
    hw = with_own_peaks(hardware("h100", peak_gbps=400, peak_tflops=peaks), card("H100 MIG 1g"))
    assert (hw.peak_gbps, hw.peak_tflops) == (400, {"bf16": 120})


@pytest.mark.parametrize("shape", [(128, 4), (256, 8), (1, 1), (130, 7)])
def test_mx_scales_are_laid_out_as_torchao_does_it_and_pass_torchs_own_checks(shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    import torch

    codes = torch.from_numpy(np.random.default_rng(0).integers(255, size=shape, dtype=np.uint8))
    ours = mx_scales(codes.view(torch.float8_e8m0fnu), tiled=True)
    assert torch.equal(ours.view(torch.uint8).flatten(), utils.to_blocked(codes))
    if shape[0] % 16 == 0:
        a = torch.empty(shape[0], 32 * shape[1], dtype=torch.float8_e4m3fn, device="meta")
        torch._scaled_mm(a, a.T, *[ours.to("meta")] * 2, out_dtype=torch.bfloat16)
        assert torch.equal(mx_scales(codes.T.contiguous().T, tiled=False), codes)
    else:
        with pytest.raises(Unsupported, match="multiples of 128"):
            mx_scales(codes, tiled=False)


@pytest.mark.parametrize("owner", ["", "cuda.matmul", "mkldnn.matmul"])
def test_torchs_precision_switches_are_overruled_and_put_back(owner):
    torch = pytest.importorskip("torch")
    cuda, cpu = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    switch = {"": torch.backends, "cuda.matmul": cuda, "mkldnn.matmul": cpu}[owner]
    switch.fp32_precision = "tf32"
    try:
        before = cuda.fp32_precision, cpu.fp32_precision
        with full_precision(torch, case_of("fp32", "1x1x1").problem):
            assert {cuda.fp32_precision, cpu.fp32_precision} <= {"ieee", "none"}
        with full_precision(torch, case_of("tf32", "1x1x1").problem):
            assert cuda.fp32_precision == "tf32"
        assert (cuda.fp32_precision, cpu.fp32_precision) == before
    finally:
        switch.fp32_precision = "none"
    assert cuda.fp32_precision == cpu.fp32_precision == "none"
