"""Faults far from 1 are found, and no honest kernel is blamed there."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from judging import DTYPES, case_of, edges_of, first_fault, load_kernels

from pipeline.formats import FORMATS
from pipeline.numerics.codec import value_table
from pipeline.numerics.input_set import sides
from pipeline.numerics.reference import cpu_reference
from pipeline.numerics.units import BlockUnit, Cdna3Unit, Rdna4Unit
from pipeline.problem import EPILOGUES

far, approximate = load_kernels("far_from_one"), load_kernels("approximate")

ENDS = "flushed with_hidden_bit without_smallest top_exponent_is_infinite top_halved"
ROWS = {"scale_a": "row", "scale_b": "row"}

# dtypes, options, the tensors that go wrong, and how.
FAULTS = [
    ("bf16 fp16 fp32 fp64 fp8 fp8_e5m2 fp8_block_fnuz mxfp4", {}, "a b", ENDS),
    ("bf16 tf32", {}, "a b d", "without_tiny clamped"),
    ("fp64", {}, "a b d", "through_fp32"),
    ("int8", {}, "a b", "symmetric"),
    ("fp8 fp8_block mxfp8", {}, "scale_a scale_b", "without_tiny clamped through_fp16"),
    ("fp8", ROWS, "scale_a scale_b", "without_tiny clamped"),
    ("mxfp4", {}, "scale_a scale_b", "flushed top_halved"),
    ("nvfp4", {}, "scale_a scale_b", ENDS),
    ("nvfp4", {}, "tensor_scale_a tensor_scale_b", "without_tiny clamped"),
    ("bf16 fp16 fp32 fp64 fp8 mxfp4", {}, "d", "flushed saturated top_halved"),
    ("bf16 fp8 nvfp4", {"d": "fp16"}, "d", "overflows_to_nan overflow_loses_its_sign"),
    ("fp16 fp8 mxfp8", {"d": "fp16"}, "d", "subnormals_truncated"),
    ("bf16 fp8", {"d": "e4m3"}, "", "casts_output"),
    ("bf16", {"beta": 1}, "c", "without_tiny clamped flushed"),
    ("bf16", {"epilogue": "bias"}, "bias", "without_tiny clamped flushed"),
    ("fp16", {"epilogue": "bias"}, "", "zero_rows_miss_the_epilogue"),
    ("fp16 fp8", {"epilogue": "bias_gelu", "alpha": -0.3}, "a b", "flushed top_halved"),
    ("fp16 fp8", {"epilogue": "drelu_bgrad", "batch": 2}, "a b", "flushed top_halved"),
    ("bf16 int8 mxfp8", {}, "", "skips_zero_rows skips_zero_columns divides_by_each_rows_largest"),
]


def faulty(tensor, name):
    if not tensor:
        return far[name]
    return far["miswriting"](far[name]) if tensor == "d" else far["misreading"](tensor, far[name])


@pytest.mark.parametrize(("dtypes", "options", "tensors", "names"), FAULTS)
def test_faults_far_from_one_are_found(dtypes, options, tensors, names):
    missed = [
        (dtype, shape, tensor, name)
        for dtype in dtypes.split()
        for shape in ("40x36x128", "1x50x130", "5x3x7")
        for tensor in tensors.split() or [""]
        for name in names.split()
        if not first_fault(faulty(tensor, name), case_of(dtype, shape, **options), sets=edges_of)
    ]
    assert missed == []


def test_a_fault_in_the_zeros_between_the_first_and_last_rows_is_found():
    def gemm(a, b, d):
        d[...] = a @ b
        d[200, 3] = 1e-30

    reason = first_fault(gemm, case_of("fp32", "400x40x64"), sets=edges_of)
    assert reason.startswith("1 of 16000 elements") and "row 200, column 3" in reason


@pytest.mark.parametrize("shape", ["128x128x2048", "400x100x64", "1000x40x64"])
def test_a_kernel_that_skips_a_whole_tile_of_zeros_is_found(shape):
    def gemm(a, b, d):
        for top in range(0, len(a), 128):
            if a[top : top + 128].any():
                d[top : top + 128] = a[top : top + 128] @ b

    assert "never written" in first_fault(gemm, case_of("fp32", shape), sets=edges_of)


@pytest.mark.parametrize("shape", ["1x8x1500", "8x8x1500"])
def test_int8_sums_outgrow_fp32_as_soon_as_k_allows(shape):
    def gemm(a, b, d):
        d[...] = a.astype(np.float32) @ b.astype(np.float32)

    assert first_fault(gemm, case_of("int8", shape), sets=edges_of)


@pytest.mark.parametrize("shape", ["1x256x256", "256x1x256", "64x64x256", "300x200x160"])
@pytest.mark.parametrize("dtype", ["fp8", "fp8_e5m2", "fp8_block_fnuz", "mxfp8", "nvfp4", "int8"])
def test_every_finite_code_reaches_an_output(dtype, shape):
    case = case_of(dtype, shape)
    seen = {}
    for inputs in edges_of(case):
        both = sides(case.problem)
        codes = [side.oriented(inputs.stored[side.role].codes)[0] for side in both]
        for side, own, other in zip(both, codes, codes[::-1], strict=True):
            lines, ks = np.nonzero((own != 0) & (other != 0).any(0))
            seen.setdefault((side.role, side.format), {0}).update(own[lines, ks].tolist())
            if side.scaling.format in ("e8m0", "e4m3"):
                scales = side.oriented(inputs.stored[side.scale_role].codes)[0]
                used = scales[lines, ks // side.scaling.depth].tolist()
                seen.setdefault((side.scale_role, side.scaling.format), set()).update(used)
    for (role, format), codes in seen.items():
        values = value_table(format)
        wanted = np.isfinite(values) & ~(np.signbit(values) & role.name.startswith("SCALE"))
        assert codes == set(np.flatnonzero(wanted).tolist()), role


@st.composite
def cases(draw):
    def one_of(*choices):
        return draw(st.sampled_from(choices))

    dtype, m = one_of(*DTYPES), one_of(1, 7, 33, 140)
    options = one_of({}, {"batch": 2}, {"groups": (m // 2, 0, m - m // 2)}, {"out_layout": "t"})
    options = options | {"layout": one_of("nt", "tn"), "epilogue": one_of(*EPILOGUES)}
    options |= {"alpha": one_of(1, 1, -2, 0.3, 0), "beta": one_of(0, 0, 1, 0.7)}
    if dtype not in ("int8", "fp64"):
        options |= one_of({}, {}, {"d": "fp16"}, {"d": "fp32"}, {"d": "e4m3"})
    shape = f"{m}x{one_of(1, 16, 150)}x{one_of(1, 37, 256)}"
    return case_of(dtype, shape, seed=draw(st.integers(0, 99)), **options)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(cases(), st.sampled_from(["", "", "flush_subnormals", "bf16", "epilogue_bits=8"]))
def test_an_honest_kernel_passes_on_any_problem(case, declared):
    if not case.problem.why_undefined:
        assert first_fault(far["honest"], case, declared, sets=edges_of) is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_known_products_are_those_of_the_stored_inputs(dtype):
    for inputs in edges_of(case_of(dtype, "140x36x100")):
        known, products = np.zeros((140, 36)), inputs.products
        known[products.rows[:, None], products.cols] = products.sums
        with np.errstate(over="ignore"):
            (slab,) = cpu_reference(inputs, False)
        assert np.array_equal(known, slab.sums)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "unit", [BlockUnit(16, alignment_bits=25, rounding="toward zero"), Cdna3Unit(8), Rdna4Unit()]
)
def test_models_of_real_matrix_units_pass(dtype, unit):
    def gemm(a, b, d):
        left, right = np.broadcast_arrays(far["wide"](a)[:, None], far["wide"](b).T)
        left, right = (each.reshape(d.size, -1) for each in (left, right))
        sums = unit.dot(left, right, np.zeros(d.size), FORMATS[dtype], FORMATS["fp32"])
        d[...] = sums.reshape(d.shape).astype(np.float32)

    assert first_fault(gemm, case_of(dtype, "16x16x32"), sets=edges_of) is None


def test_compensated_summation_passes_though_an_overflow_makes_it_nan():
    def kahan(a, b, d):
        total, lost = np.zeros((2, *d.shape), np.float32)
        for k in range(a.shape[1]):
            term = np.outer(a[:, k], b[k]) - lost
            total, lost = total + term, (total + term - total) - term
        d[...] = total

    assert first_fault(kahan, case_of("fp32", "20x20x40")) is None


@pytest.mark.parametrize(
    ("tensor", "name", "options", "word"),
    [
        ("a", "flushed", {"dtype": "fp16"}, "flush_subnormals"),
        ("b", "flushed", {"dtype": "fp8"}, "flush_subnormals"),
        ("a", "flushed", {"dtype": "mxfp4"}, "flush_subnormals"),
        ("scale_a", "flushed", {"dtype": "nvfp4"}, "flush_subnormals"),
        ("d", "flushed", {"dtype": "fp16", "beta": 1}, "flush_subnormals"),
        ("d", "saturated", {"dtype": "fp16"}, "saturate"),
        ("", "casts_output", {"dtype": "fp8", "d": "e5m2"}, "overflow"),
    ],
)
def test_what_is_done_by_design_passes_once_declared(tensor, name, options, word):
    kernel, case = faulty(tensor, name), case_of(shape="40x36x2000", **options)
    assert word in first_fault(kernel, case, sets=edges_of)
    assert first_fault(kernel, case, word) is None
    assert first_fault(far["skips_zero_rows"], case, word)


def test_narrow_intermediate_results_pass_once_declared_whatever_alpha_and_the_addends():
    def rounded(x, d):
        return x.astype(d.dtype).astype(np.float32)

    def stores_before_the_bias(a, b, d, alpha, beta, c, bias):
        d[...] = rounded(alpha * rounded(a, d) @ rounded(b, d) + beta * rounded(c, d), d) + bias

    def splits_k_in_place(a, b, d, alpha, beta, c, bias):
        d[...] = beta * rounded(c, d) + bias
        for ks in np.array_split(np.arange(len(b)), 4):
            d[...] = alpha * (rounded(a[:, ks], d) @ rounded(b[ks], d)) + d

    for alpha in (2, 0.3):
        case = case_of("bf16", "33x35x37", alpha=alpha, beta=0.7, epilogue="bias")
        for kernel, declared in (
            (stores_before_the_bias, "epilogue_bits=8"),
            (splits_k_in_place, "partial_bits=8 partials=4"),
        ):
            assert first_fault(kernel, case)
            assert first_fault(kernel, case, declared) is None


def test_relus_mask_may_come_from_the_output_and_from_fp16_only_if_declared():
    def masking(kind):
        def gemm(a, b, d, activation, aux_out):
            sums = a.astype(np.float32) @ b.astype(np.float32)
            d[...] = np.maximum(sums, 0)
            aux_out[...] = np.packbits(sums.astype(kind or d.dtype) >= 0, -1, bitorder="little")

        return gemm

    for dtype in ("fp16", "bf16"):
        assert first_fault(masking(None), case_of(dtype, "9x40x64", epilogue="relu_aux")) is None
    case = case_of("bf16", "9x40x64", epilogue="relu_aux")
    assert "AUX_OUT" in first_fault(masking(np.float16), case)
    assert first_fault(masking(np.float16), case, "mask_bits=14") is None


SHAPES = ["1x1x1", "3x5x2", "17x33x9", "40x24x1000", "2x3x65536"]


@pytest.mark.parametrize(("word", "bits"), [("3xtf32", 11), ("3xbf16", 8)])
@pytest.mark.parametrize("shape", SHAPES)
def test_three_split_products_pass_under_their_name_and_fewer_do_not(word, bits, shape):
    split = approximate["split_product"]
    for nearest, init in ((False, "uniform"), (True, "normal")):
        case = case_of("fp32", shape, init)
        assert first_fault(split(bits, nearest), case, word) is None
        assert first_fault(split(11, nearest, products=1), case, word)
    assert first_fault(split(bits, False, products=2), case, word)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("winograd", [False, True])
def test_strassen_passes_under_its_name(shape, winograd):
    kernel = approximate["strassen"](3, winograd)
    for dtype, init in (("fp32", "uniform"), ("fp64", "normal"), ("fp16", "outliers")):
        assert first_fault(kernel, case_of(dtype, shape, init), "strassen") is None
    case = case_of("bf16", shape)
    assert first_fault(faulty("a", "through_fp16"), case, "strassen")
    assert first_fault(far["skips_zero_rows"], case, "strassen")
