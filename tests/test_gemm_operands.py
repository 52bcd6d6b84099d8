"""`pipeline.gemm` on grouped, microscaled and quantised operands, against float64 products."""

import copy

import ml_dtypes
import numpy as np
import pytest

import pipeline

rng = np.random.default_rng(0)
BF16, E4M3, E8M0 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
E2M1 = ml_dtypes.float4_e2m1fn
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def whole(*shape, low=-3, high=3):
    """Small integers, whose products are exact in any order."""
    return rng.integers(low, high + 1, shape).astype(np.float64)


def powers(*shape):
    return 2.0 ** whole(*shape, low=-1, high=1)


def spread(scales, block, k):
    return scales.repeat(block, -1)[..., :k]


def test_groups_of_rows_meet_their_own_matrices():
    a, b, bias = whole(12, 20), whole(4, 20, 7), whole(7)
    for groups in ([5, 0, 6, 1], np.array([0, 12, 0, 0])):
        wanted = np.einsum("mk,mkn->mn", a, b.repeat(groups, 0)) + bias
        assert np.array_equal(pipeline.gemm(a, b, groups=groups, bias=bias), wanted)
    for groups, error, words in (
        ([6, 6], ValueError, r"by \[2,K,N\]"),
        ([5, 0, 6, 2], ValueError, "13 rows"),
        ([13, -1, 0, 0], ValueError, "0 rows or more"),
        ([6.0, 6, 0, 0], TypeError, "whole numbers"),
    ):
        with pytest.raises(error, match=words):
            pipeline.gemm(a, b, groups=groups)


@pytest.mark.parametrize(
    ("codes", "scales", "block"), [(E4M3, E8M0, 32), (E2M1, E8M0, 32), (E2M1, E4M3, 16)]
)
def test_microscaled_operands_and_their_check_agree(codes, scales, block):
    a, w = whole(5, 72), whole(9, 72)
    of_a, of_w = (powers(lines, -(-72 // block)) for lines in (5, 9))
    given = {"scale_a": of_a.astype(scales), "scale_b": of_w.astype(scales).T}
    if block == 16:
        given |= {"tensor_scale_a": np.float32(2), "tensor_scale_b": np.float32(0.5)}
    operands = a.astype(codes), w.astype(codes).T
    d = pipeline.gemm(*operands, np.empty((5, 9), np.float32), **given)
    assert np.array_equal(d, (a * spread(of_a, block, 72)) @ (w * spread(of_w, block, 72)).T)
    pipeline.assert_product(*operands, pipeline.gemm(*operands, **given), **given)


@pytest.mark.parametrize("codes", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(("k", "group"), [(96, 48), (101, 64), (33, 33)])
def test_integer_weights_in_groups(codes, k, group):
    a, w, scales = whole(3, k), whole(10, k), powers(10, -(-k // group))
    given, stored = {"scale_b": scales.astype(BF16).T}, w
    if "uint" in np.dtype(codes).name:
        zeros = whole(*scales.shape, low=3, high=12)
        given["zero_b"], stored = zeros.astype(np.uint8).T, w + spread(zeros, group, k)
    operands = a.astype(BF16), stored.astype(np.int8).astype(codes).T
    d = pipeline.gemm(*operands, np.empty((3, 10), np.float32), **given)
    assert np.array_equal(d, a @ (w * spread(scales, group, k)).T)
    pipeline.assert_product(*operands, d, **given)


def test_int8_with_a_scale_for_each_row_and_column():
    a, b, rows, cols = whole(5, 16), whole(16, 6), powers(5, 1), powers(6)
    scales = {"scale_a": np.float32(rows), "scale_b": np.float32(cols)}
    d = pipeline.gemm(a.astype(np.int8), b.astype(np.int8), **scales)
    assert d.dtype == BF16 and np.array_equal(d, (a @ b * rows * cols).astype(BF16))


def test_scales_that_do_not_fit_are_named():
    a, codes, scales = (
        whole(3, 64).astype(BF16),
        np.ones((4, 64), np.uint8).T,
        np.ones((4, 2), BF16),
    )
    for b, keywords, words in (
        (codes, {"scale_b": scales.T}, "also need zero_b"),
        (codes[:32].copy(), {"scale_b": scales.T}, "K must be its contiguous axis"),
        (codes[:32], {"scale_b": scales.T.copy()}, r"strides \(1, 2\)"),
        (codes[:32], {"scale_b": np.ones((4, 4), E4M3)}, "goes with tensor_scale_b"),
        (a.T, {"zero_b": codes}, "zero_b has no use"),
    ):
        with pytest.raises(ValueError, match=words):
            pipeline.gemm(a, b, **keywords)


@pytest.mark.parametrize("device", DEVICES)
def test_torchs_packed_fp4_and_groups(device):
    torch = pytest.importorskip("torch")
    values = [whole(lines, 128) for lines in (40, 72)]
    scales = [powers(len(each), 4) for each in values]

    def tensor(array, dtype):
        return torch.from_numpy(array.view(np.uint8)).to(device).view(dtype)

    codes = [each.astype(E2M1).view(np.uint8) for each in values]
    a, w = (tensor(x[:, 0::2] | x[:, 1::2] << 4, torch.float4_e2m1fn_x2) for x in codes)
    of_a, of_w = (tensor(each.astype(E8M0), torch.float8_e8m0fnu) for each in scales)
    left, right = (
        torch.from_numpy(x * spread(s, 32, 128)) for x, s in zip(values, scales, strict=True)
    )
    d = pipeline.gemm(a, w.T, scale_a=of_a, scale_b=of_w.T)
    assert torch.equal(d.cpu(), (left @ right.T).bfloat16())

    experts, groups = right.view(3, 24, 128).mT, torch.tensor([7, 0, 33], device=device)
    d = pipeline.gemm(*(x.to(device, torch.bfloat16) for x in (left, experts)), groups=groups)
    assert torch.equal(
        d.cpu(), torch.cat((left[:7] @ experts[0], left[7:] @ experts[2])).bfloat16()
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "dtype", ["w4a16", "w4a16_zp", "w8a16", "fp8_a16", "mxfp4_a16", "nvfp4_a16"]
)
def test_weights_from_quantize_serve_gemm_and_linear(device, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    weight, bias = (torch.randn(size).to(device, torch.bfloat16) for size in ((144, 192), 144))
    packed = pipeline.quantize(weight, dtype)
    values = pipeline.quantize(weight.cpu(), dtype).dequantize().to(device)
    assert torch.equal(packed.dequantize(), values)
    for m, activation in ((1, None), (150, "swiglu")):
        x = torch.randn(m, 192).to(weight)
        for d in (
            pipeline.gemm(x, packed.T, bias=bias, activation=activation),
            pipeline.gemm(x, packed := copy.deepcopy(packed), bias=bias, activation=activation),
            pipeline.linear(x, packed, bias, activation),
        ):
            pipeline.assert_product(
                x.float(), values.T, d, bias=bias, activation=activation, precision="bf16"
            )
    with pytest.raises(ValueError, match="quantised for an a of bfloat16"):
        pipeline.gemm(x.half(), packed.T)


@pytest.mark.parametrize("dtype", ["w4a16", "w4a16_zp", "w8a16"])
def test_torch_rounds_integer_weights_to_the_pipelines_very_bits(dtype):
    torch = pytest.importorskip("torch")
    from pipeline.numerics.input_set import sides
    from pipeline.numerics.timed_set import rounded_operand

    torch.manual_seed(0)
    for wide, k, group in (
        (torch.bfloat16, 256, 128),
        (torch.float16, 78, 32),
        (torch.float32, 50, "row"),
    ):
        weight = (torch.randn(40, k) * 2.0 ** torch.arange(-28, 12)[:, None]).to(wide)
        weight[3], weight[30] = 0, weight[30].abs()
        packed, values = pipeline.quantize(weight, dtype, group), weight.float().numpy()
        wanted = rounded_operand(sides(packed.as_operand[0])[1], lambda _, rows, v=values: v[rows])
        for role, stored in packed.by_role.items():
            assert np.array_equal(stored.numpy(), wanted[role].packed), role
