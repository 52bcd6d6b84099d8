"""The numba.cuda tensor-core kernel without a GPU: its own source, on a model of the hardware."""

import ml_dtypes
import numpy as np
import pytest
from cuda_model import Model
from pipeline.kernels.python.numba_mma.design import TILES
from pipeline.kernels.python.numba_mma.launches import Card, list_variants, schedule_named

from pipeline.errors import Unsupported
from pipeline.problem import Dtype, Request, Role, make_problem

H100, A100, ADA = Card(90, 132, 232448), Card(80, 108, 166912), Card(89, 128, 101376)
TYPES = {
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
    "fp32": np.float32,
    "tf32": np.float32,
    "int8": np.int8,
    "int32": np.int32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
BF16, FP16 = Dtype("", "bf16", "bf16", "bf16"), Dtype("", "fp16", "fp16", "fp16")
TF32 = Dtype("", "tf32", "tf32", "fp32")
INT8 = Dtype("", "int8", "int8", "int32", accumulator="int32")
FP8 = Dtype("", "e4m3", "e5m2", "fp32", scale_a="row", scale_b="tensor")
EVERYTHING = {"alpha": -2, "beta": 3, "epilogue": "bias_relu"}


def logical(stored, tensor):
    strides = [stride * stored.itemsize for stride in tensor.strides]
    return np.ndarray(tensor.shape, stored.dtype, stored, strides=strides)


def expected(problem, values):
    result = problem.alpha * (values[Role.A] @ values[Role.B])
    for role in (Role.SCALE_A, Role.SCALE_B, Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B):
        result = result * values.get(role, 1)
    x = result + problem.beta * values.get(Role.C, 0) + values.get(Role.BIAS, 0)
    if "gelu" in problem.epilogue:
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return np.maximum(x, 0) if "relu" in problem.epilogue else x


@pytest.mark.parametrize(
    ("variant", "dtype", "sizes", "keys"),
    [
        ("128x128", BF16, (120, 104, 200), {}),
        ("128x256", FP16, (72, 200, 40), {"layout": "tn"}),
        ("256x128", BF16, (136, 9, 24), {"layout": "tt"}),
        ("128x64_split2", FP16, (67, 61, 72), {"layout": "nn", "ldb": 64, **EVERYTHING}),
        ("64x128", TF32, (67, 35, 19), {"layout": "tn", "out_layout": "t", **EVERYTHING}),
        ("64x64", INT8, (35, 45, 130), {"layout": "nn", "batch": 2, **EVERYTHING}),
        ("32x64", FP8, (33, 19, 144), {"out_layout": "t", "epilogue": "bias"}),
        ("16x64_split3", INT8, (3, 70, 640), {"ldd": 73}),
        ("16x32", BF16, (17, 33, 13), {"epilogue": "bias_gelu", "alpha": 2**-5}),
        ("128x32", FP16, (72, 5, 16), {"layout": "tt"}),
        ("16x128", BF16, (2, 136, 16), {"layout": "nn"}),
        ("64x96_split2", BF16, (70, 100, 1500), {"layout": "tn", "ldd": 104, "lda": 72}),
        ("16x32", TF32, (1, 1, 420), {}),
    ],
)
def test_the_kernel_on_a_model_of_the_gpu(variant, dtype, sizes, keys):
    """Small whole numbers keep the sums exact. All padding is NaN, or -1."""
    problem, rng, model = (
        make_problem(Request(*sizes, **keys), dtype),
        np.random.default_rng(0),
        Model(),
    )
    stored, values = {}, {}
    for role, tensor in problem.tensors.items():
        stored[role] = np.full(tensor.stored_bytes, 0xFF, np.uint8).view(TYPES[tensor.format])
        if role is not Role.D:
            values[role] = rng.choice([-3.0, -2, -1, 1, 2, 4], tensor.shape)
            logical(stored[role], tensor)[:] = values[role]
    schedule = schedule_named(problem, H100, variant)
    workspace = np.full(schedule.workspace_bytes, 0xFF, np.uint8)
    workspace[: schedule.zeroed_bytes] = 0
    data = {role: model.address(array) for role, array in stored.items()}
    for launch in schedule.launches(data, model.address(workspace)):
        model.run(launch)

    d, wanted = logical(stored[Role.D], problem.tensors[Role.D]), expected(problem, values)
    if "gelu" in problem.epilogue:
        np.testing.assert_allclose(d.astype(float), wanted, rtol=2**-8, atol=1e-6)
    else:
        np.testing.assert_array_equal(d.astype(float), wanted.astype(d.dtype).astype(float))
    d.view(f"i{d.itemsize}")[:] = -1
    assert (stored[Role.D].view(np.uint8) == 0xFF).all()
    assert not workspace[: schedule.zeroed_bytes].any()


@pytest.mark.parametrize("card", [H100, A100, ADA])
def test_every_variant_fits_the_card(card):
    problem = make_problem(Request(16, 4096, 4096), BF16)
    designs = [schedule_named(problem, card, name).design for name in list_variants(problem, card)]
    assert all(each.stages >= 3 and each.shared_bytes <= card.shared_bytes for each in designs)
    assert len({each.tile for each in designs}) == len(TILES) - (2 if card is ADA else 0)


@pytest.mark.parametrize(
    ("card", "dtype", "keys", "variant", "reason"),
    [
        (Card(75, 40, 65536), FP16, {}, "64x64", "sm_80"),
        (A100, FP8, {}, "64x64", "sm_89"),
        (H100, Dtype("", "bf16", "fp16", "fp32"), {}, "64x64", "alike"),
        (H100, BF16, {"epilogue": "dgelu"}, "64x64", "forward epilogues"),
        (H100, BF16, {}, "64x64_split0", "no variant"),
        (ADA, BF16, {}, "128x256", "choose from 128x128"),
    ],
)
def test_refusals_name_their_cause(card, dtype, keys, variant, reason):
    with pytest.raises(Unsupported, match=reason):
        schedule_named(make_problem(Request(8, 8, 8, **keys), dtype), card, variant)
