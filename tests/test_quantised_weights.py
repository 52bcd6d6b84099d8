"""The dtypes for quantised weights: their values, what the judge catches, and who runs them."""

import copy

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import pipeline
from pipeline.errors import UsageError
from pipeline.numerics.input_set import sides
from pipeline.numerics.timed_set import timed_set
from pipeline.numerics.user_inputs import read_arrays, user_set
from pipeline.problem import Case, Request, Role, make_problem
from pipeline.workloads.presets import dtype_of

SMALL = {"hw": "cpu", "shape": "5x24x96", "dtype.group": 32}
FP16 = {"dtype.a": "fp16", "dtype.d": "fp16"}


def case_of(dtype, m, n, k, **overrides):
    request = Request(m, n, k, dtype=dtype, dtype_overrides=tuple(overrides.items()))
    return Case(make_problem(request, dtype_of(request)))


def kernel(codes=lambda b: b, zeros=lambda z: z, groups=lambda g: g, weights=lambda w: w):
    def gemm(a, b, scale_b, zero_b=None, scale_index=None):
        group = groups(np.arange(len(b)) // 32 if scale_index is None else scale_index)
        values = codes(b.astype(np.float32))
        if zero_b is not None:
            values = values - zeros(zero_b.astype(np.float32))[group]
        return a.astype(np.float32) @ weights(values * scale_b.astype(np.float32)[group])

    return gemm


def one_zero_point_more(zeros):
    zeros[-1, -1] += 1
    return zeros


@pytest.mark.parametrize(
    ("dtype", "keys", "fault"),
    [
        ("w4a16", {}, {"codes": lambda b: b[np.arange(len(b)) ^ 1]}),
        ("w4a16", {}, {"codes": lambda b: np.maximum(b, -7)}),
        ("w4a16_zp", {}, {"zeros": one_zero_point_more}),
        ("w4a16_zp", FP16, {"zeros": lambda z: 0 * z + 8}),
        ("w8a16", {}, {"groups": lambda g: np.r_[g[1:], g[-1]]}),
        ("w4a16_zp", {"dtype.reordered": True}, {"groups": np.sort}),
    ],
    ids=["swapped nibbles", "no -8", "zero off by one", "zero ignored", "next group", "in order"],
)
def test_the_judge_passes_a_kernel_and_catches_its_fault(dtype, keys, fault):
    pipeline.check(kernel(), dtype=dtype, **SMALL, **keys)
    with pytest.raises(AssertionError, match="are wrong"):
        pipeline.check(kernel(**fault), dtype=dtype, **SMALL, **keys)


@pytest.mark.parametrize(
    ("wide", "keys", "declared"), [(ml_dtypes.bfloat16, {}, "bf16"), (np.float16, FP16, "tf32")]
)
def test_rounding_the_scale_into_the_weight_must_be_declared(wide, keys, declared):
    rounding = kernel(weights=lambda w: w.astype(wide).astype(np.float32))
    with pytest.raises(AssertionError, match="are wrong"):
        pipeline.check(rounding, dtype="w4a16_zp", **SMALL, **keys)
    pipeline.check(rounding, dtype="w4a16_zp", precision=declared, **SMALL, **keys)


def test_a_c_function_is_given_the_scales_and_zero_points(tmp_path):
    (tmp_path / "w4.c").write_text("""
        #include <stdint.h>
        static float wide(uint16_t x) { return (union { uint32_t u; float f; }){x * 65536u}.f; }
        void gemm(uint16_t* a, uint8_t* b, uint16_t* scale_b, uint8_t* zero_b, float* d,
                  int m, int n, int k, int group) {
            for (int i = 0; i < m * n; ++i) {
                float sum = 0;
                for (int at = i % n * k, x = i / n * k; at < (i % n + 1) * k; ++at) {
                    int code = (b[at / 2] >> 4 * (at % 2) & 15) - zero_b[at / group];
                    sum += wide(a[x++]) * (code * wide(scale_b[at / group]));
                }
                d[i] = sum;
            }
        }""")
    words = ["a", "b", "scale_b", "zero_b", "d", "m", "n", "k", "group"]
    keys = SMALL | {"dtype.d": "fp32"}
    pipeline.check(tmp_path / "w4.c", signature=words, dtype="w4a16_zp", **keys)


@pytest.mark.parametrize("variant", ["avx512", "avx2", "portable"])
def test_native_packs_integer_weights(variant):
    problems = [
        {"dtype": "w4a16", "shape": "43x70x301", "epilogue": "bias_gelu", "dtype.group": "row"},
        {"dtype": "w4a16_zp", "shape": "1x65x200", "groups": [3, 0, 9], "layout": "nn", **FP16}
        | {"dtype.reordered": True, "dtype.group": 64},
        {"dtype": "w8a16", "dtype.b": "uint8", "shape": "9x17x131", "batch": 2, "layout": "tt"}
        | {"out_layout": "t", "beta": 2, "epilogue": "bias", "dtype.group": 32},
    ]
    for keys in problems:
        try:
            (row,) = pipeline.check("native", hw="cpu", variant=variant, **keys).records
        except AssertionError as error:
            if "on this processor" not in str(error):
                raise
            pytest.skip(f"this processor lacks {variant}")
        assert row.prepared


def test_torchs_int4_kernel_reads_our_weights_and_torch_mm_gives_way_to_bf16():
    pytest.importorskip("torch")
    quick = {"timing.turns": 3, "tune.search": "first", "baseline": "torch"}
    results = pipeline.bench("torch_int4", dtype="w4a16", **SMALL | {"shape": "3x64x96"}, **quick)
    refused, peer = results.records
    assert (refused.status, peer.status, peer.baseline_dtype) == ("unsupported", "ok", "bf16")


@pytest.mark.parametrize(("dtype", "steps"), [("w4a16", 15), ("w4a16_zp", 15), ("w8a16", 255)])
def test_rounding_is_to_the_nearest_step_of_each_group(dtype, steps):
    rng = np.random.default_rng(0)
    b = (rng.standard_normal((64, 7)) + 0.5) * np.repeat([[1], [300]], 32, 0)
    b[:, 3] = 0
    case = case_of(dtype, 2, 7, 64, group=32)
    inputs = user_set(case, {"a": np.ones((2, 64)), "b": b})
    groups = b.reshape(2, 32, 7)
    span = np.ptp(groups, axis=1) if dtype == "w4a16_zp" else 2 * np.abs(groups).max(1)
    error = np.abs(inputs.real(sides(case.problem)[1], 0, slice(None)).T - b)
    # A bf16 scale is off by 2^-8 at most, which the furthest code multiplies.
    assert (error <= span.repeat(32, 0) * (0.51 / steps + 2.0**-8)).all()


def test_nibbles_are_twos_complement_with_the_even_one_low():
    arrays = {"a": np.ones((1, 16)), "b": np.arange(-8, 8)[:, None], "scale_b": np.ones((1, 1))}
    stored = user_set(case_of("w4a16", 1, 1, 16), arrays).stored[Role.B]
    assert stored.packed.tobytes().hex() == "98badcfe10325476"


def test_the_error_of_given_operands_stands_for_the_whole_product():
    rng = np.random.default_rng(1)
    a, b = rng.standard_normal((200, 64)), rng.standard_normal((64, 150))
    a[-1, 0] = 1000
    case = case_of("mxfp4", 200, 150, 64)
    inputs = user_set(case, {"a": a, "b": b})
    left, right = (inputs.real(side, 0, slice(None)) for side in sides(case.problem))
    whole = np.linalg.norm(left @ right.T - a @ b) / np.linalg.norm(a @ b)
    assert inputs.quantization_error == pytest.approx(whole, rel=1e-5)
    assert user_set(case, {"a": a[::-1], "b": b}).quantization_error == pytest.approx(whole, 1e-5)


def test_drawn_operands_rank_the_formats():
    names = ("bf16", "w8a16", "fp8_a16", "w4a16_zp", "w4a16", "mxfp4")
    errors = [timed_set(case_of(name, 1, 600, 256)).quantization_error for name in names]
    assert errors == sorted(errors)


def test_inputs_come_from_safetensors(tmp_path):
    a = np.arange(32).reshape(2, 16).astype(ml_dtypes.bfloat16)
    save_file({"a": a, "b": np.ones((16, 3), np.float16)}, path := tmp_path / "layer.safetensors")
    assert (read_arrays(path)["a"] == a).all()
    (row,) = pipeline.check("numpy", hw="cpu", dtype="w4a16", inputs=path).records
    assert (row.name, row.m, row.n, row.k) == ("layer.safetensors", 2, 3, 16)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(UsageError, match="cannot be read as safetensors"):
        read_arrays(path)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [({"group": 20}, "multiple of 16"), ({"a": "fp32"}, "bf16 or fp16"), ({"b": "e2m1"}, "int4")],
)
def test_impossible_formats_are_refused(overrides, words):
    with pytest.raises(UsageError, match=words):
        case_of("w4a16", 1, 1, 64, **overrides)


@pytest.mark.parametrize(
    ("dtype", "wide"), [("w4a16", "bfloat16"), ("w4a16_zp", "float16"), ("nvfp4_a16", "bfloat16")]
)
def test_linear_takes_a_quantized_weight(dtype, wide):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    weight, bias, x = (torch.randn(s).to(getattr(torch, wide)) for s in [(70, 100), 70, (100, 11)])
    packed = copy.deepcopy(pipeline.quantize(weight, dtype, group=32))
    values = packed.dequantize()
    assert 0.01 < (values - weight).norm() / weight.float().norm() < 0.12
    for rows in (x.T, x[:, 0], x.T[:0]):
        wanted = (rows.float() @ values.T + bias).relu().to(x.dtype)
        torch.testing.assert_close(pipeline.linear(rows, packed, bias, "relu"), wanted)
    compiled = torch.compile(pipeline.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x.T, packed), pipeline.linear(x.T, packed))
    with pytest.raises(TypeError, match="this weight takes"):
        pipeline.linear(x.T.float(), packed)
    with pytest.raises(ValueError, match="takes x of"):
        pipeline.linear(x, packed)
