"""Variants of the Hopper backend, in this process: against exact products, and the validator.

These tests touch every kernel family in under two minutes: `make test-gpu-quick`.
"""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hopper_kernels import EVERY_VARIANT, backend, problem, random_problem

import pipeline
from pipeline.backends.base import Arguments
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.numerics.codec import round_to
from pipeline.numerics.storage import POISON, Stored
from pipeline.problem import Role
from pipeline.problem.epilogues import Activation

pytestmark = pytest.mark.gpu

GUARD_BYTES = 4096
SCALES = {Role.A: Role.SCALE_A, Role.B: Role.SCALE_B}
TENSOR_SCALES = (Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B)

ONE_WAVE, WAVES = (300, 520, 1000), (2104, 2312, 520)
GROUPS = {"groups": (5, 0, 130, 1, 64, 100, 0)}
MANY_GROUPS = {"groups": (*[0] * 31, 257, 3, *[0] * 62, 529, *[0, 17, 0, 0, 1] * 8, 66)}
FAMILIES = {
    "one to three warpgroups": ("bf16", ONE_WAVE, {}, "64x256 128x88 192x200_swapped 256x152"),
    "multicast": (
        "bf16",
        ONE_WAVE,
        {},
        "128x88_cluster2x1_across 128x88_cluster3x1 128x88_swapped_cluster4x2",
    ),
    "long clusters": (
        *("bf16", (300, 520, 72), {"batch": 9}),
        "64x64_pingpong_cluster1x8 128x64_cluster1x5 64x88_swapped_cluster6x1 64x64_cluster7x1",
    ),
    "K within a cluster": (
        *("bf16", ONE_WAVE, {"epilogue": "bias"}),
        "128x176_cluster2x1x2 256x96_swapped_cluster1x2x4 64x72_cluster1x1x3 192x64_cluster1x1x8",
    ),
    "seated": ("bf16", ONE_WAVE, {"layout": "nn"}, "64x64_seated3 192x104_swapped_seated2"),
    "seated with block scales": ("fp8_block", ONE_WAVE, {}, "128x160_seated2"),
    "persistent": ("fp16", WAVES, {}, "128x88_cluster2x1 256x72_swapped 192x104 128x64_plain"),
    "alternating": ("bf16", WAVES, {}, "128x96_pingpong 64x128_swapped_pingpong_cluster2x1"),
    "streamed": ("bf16", WAVES, {}, "128x128_cluster2x1_stream 128x128_split3_plain 192x96_split2"),
    "K outermost": ("bf16", WAVES, {"layout": "tn"}, "192x192_cluster1x2 128x144_cluster2x1x2"),
    "unaligned": ("bf16", (2100, 2313, 523), {"beta": 2}, "128x128 256x64 128x88"),
    "skinny": ("bf16", ONE_WAVE, {}, "skinny_112x8_split2 skinny_56x24_split3 skinny_40x80"),
    "block scales": ("fp8_block", WAVES, {}, "128x256_cluster2x1 192x112 128x96_swapped"),
    "block scales, divided": (
        *("fp8_block", ONE_WAVE, {}),
        "128x160_cluster1x1x2 128x128_split2 skinny_64x40_split2",
    ),
    "tensor scales": ("fp8", WAVES, {}, "128x192 skinny_96x64"),
    "int8": ("int8", WAVES, {"alpha": 2, "beta": 3}, "128x176_pingpong 128x96_cluster1x1x2"),
    "tf32": ("tf32", WAVES, {"layout": "nn"}, "128x256 256x88_swapped"),
    "32-bit results": (
        *("int8", (2100, 2308, 520), {}),
        "128x256_cluster2x1 128x208_swapped 192x112_swapped 128x96_swapped_pingpong 128x144_split2",
    ),
    "32-bit results in one wave": (
        "tf32",
        ONE_WAVE,
        {},
        "128x88 64x72_swapped 256x128_cluster1x1x2",
    ),
    "32-bit results with block scales": (
        *("fp8_block", WAVES, {"d": "fp32"}),
        "128x256 128x96_swapped 192x112",
    ),
    "unaligned 32-bit results": ("int8", (2101, 2314, 520), {}, "128x128 128x96_swapped"),
    "groups": ("bf16", (300, 520, 384), GROUPS, "128x128 256x64_plain 64x64_pingpong"),
    "groups with block scales": ("fp8_block", (300, 520, 384), GROUPS, "128x256 192x128"),
    "many groups": ("bf16", (999, 520, 136), MANY_GROUPS, "128x128 256x64_plain 64x64_pingpong"),
    "many groups with block scales": ("fp8_block", (999, 520, 128), MANY_GROUPS, "128x256 192x128"),
    "folded": ("mxfp4", (300, 520, 512), {}, "128x256_fp8 192x96_swapped skinny_128x64"),
    "decoded": ("nvfp4", (300, 520, 512), {}, "128x128_cluster1x1x2 skinny_64x16_split2"),
    **{
        f"{dtype} decoded in the kernel, with {scales} scales": (
            *(dtype, (13, 520, k), {"batch": 2}),
            "skinny_40x16 skinny_112x16 skinny_128x16_split2",
        )
        for dtype in ("mxfp4", "nvfp4")
        for scales, k in (("aligned", 768), ("unaligned", 640))
    },
}


@pytest.fixture(scope="module")
def device():
    opened = open_device(DeviceRequest("cuda", 0))
    if opened.info.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return opened


def inputs_of(case, rng, exact):
    """Exact ones are small whole numbers and powers of two, whose sums no order can change."""
    values = {}
    for role, tensor in case.inputs.items():
        if role is Role.GROUP_OFFSETS:
            values[role] = np.cumsum([0, *case.groups]).reshape(tensor.shape)
        elif role in (*SCALES.values(), *TENSOR_SCALES):
            values[role] = 2.0 ** rng.integers(-1, 1, tensor.shape)
        elif exact or tensor.format.startswith("int"):
            values[role] = rng.integers(-2, 3, tensor.shape).astype(float)
        else:
            values[role] = rng.standard_normal(tensor.shape)
    return values


def product(case, values):
    def scaled(role):
        scales = values.get(SCALES[role])
        if scales is None:
            return values[role]
        (rows, cols), shape = case.tensors[SCALES[role]].block, values[role].shape
        return values[role] * scales.repeat(rows, 1).repeat(cols, 2)[:, : shape[1], : shape[2]]

    a, b = scaled(Role.A), scaled(Role.B)
    if case.groups:
        parts = np.split(a, np.cumsum(case.groups)[:-1], axis=1)
        d = np.concatenate([part @ weights for part, weights in zip(parts, b, strict=True)], 1)
    else:
        d = a @ b
    d *= case.alpha * np.prod([values[role] for role in TENSOR_SCALES if role in values])
    d += case.beta * values.get(Role.C, 0) + values.get(Role.BIAS, 0)
    return round_to(np.maximum(d, 0) if case.activation == Activation.RELU else d, case.d.format)


def launch_thrice(device, case, plan, stored):
    """Back to back and with a dirty workspace. Returns each launch's D."""
    d = case.tensors[Role.D]
    slot_bytes = -(-d.stored_bytes // 256) * 256 + GUARD_BYTES
    data = {role: device.allocate(each.nbytes) for role, each in stored.items()}
    outputs, workspace = device.allocate(3 * slot_bytes), device.allocate(plan.workspace_bytes + 1)
    for role, each in stored.items():
        device.upload(data[role], each)
    device.fill(outputs, POISON, 3 * slot_bytes)
    device.fill(workspace, POISON, plan.workspace_bytes + 1)
    for slot in range(3):
        addresses = data | {Role.D: outputs + slot * slot_bytes}
        plan.bind(Arguments(addresses, workspace, device.stream))()
    slots = device.download(outputs, 3 * slot_bytes).reshape(3, -1)
    for address in (*data.values(), outputs, workspace):
        device.free(address)
    assert (slots[:, d.stored_bytes :] == POISON).all(), "it wrote past the end of D"
    return [Stored.of_bytes(d, each[: d.stored_bytes]) for each in slots]


def check(device, case, variants):
    rng = np.random.default_rng(0)
    for exact in (True, False):
        values = inputs_of(case, rng, exact)
        expected = product(case, values) if exact else None
        stored = {
            role: Stored.of_values(case.tensors[role], each).packed for role, each in values.items()
        }
        for variant in variants:
            first, *others = launch_thrice(device, case, backend().plan(case, variant), stored)
            assert all(np.array_equal(first.codes, each.codes) for each in others), (variant, case)
            if exact:
                assert np.array_equal(first.values(), expected), (variant, case)


def compile_all(pairs):
    sources = {each for pair in pairs for each in backend().missing_sources(*pair)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(backend().compile_source, sources))


@pytest.fixture(scope="module")
def families(device):
    cases = {
        name: (problem(dtype, *shape, **fields), variants.split())
        for name, (dtype, shape, fields, variants) in FAMILIES.items()
    }
    compile_all([(case, each) for case, variants in cases.values() for each in variants])
    return cases


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_exact_and_repeats_its_bits(device, families, name):
    check(device, *families[name])


@pytest.mark.usefixtures("families")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_passes_the_validator(name):
    dtype, sizes, fields, variants = FAMILIES[name]
    keys = {"dtype": dtype, "shape": "x".join(map(str, sizes))}
    keys |= {"dtype.d" if key == "d" else key: value for key, value in fields.items()}
    for variant in variants.split():
        pipeline.check("hopper", **keys, **{"backend.hopper.variant": variant})


def test_random_variants_on_random_problems(device):
    rng = random.Random(13)
    dtypes = ["bf16", "bf16", "fp16", "fp8", "fp8_block", "fp8_block", "tf32", "int8", "mxfp8"]
    drawn = []
    for _ in range(24):
        case = random_problem(rng, dtypes)
        first, *others = backend(listed=EVERY_VARIANT).variants(case)
        drawn.append((case, [first, *rng.sample(others, min(2, len(others)))]))
    compile_all([pair for case, names in drawn for pair in itertools.product([case], names)])
    for case, variants in drawn:
        check(device, case, variants)


@pytest.mark.parametrize(
    "dtype, variant", [("bf16", "64x64_seated3"), ("fp8_block", "128x160_seated2")]
)
def test_blocks_that_land_on_one_sm_find_other_seats(device, dtype, variant):
    """Launches on several streams compete, so that one SM runs many blocks of a launch in turn."""
    case, streams, repeats = (
        problem(dtype, 300, 520, 16384, layout="nn" if dtype == "bf16" else "nt"),
        4,
        8,
    )
    values, d = inputs_of(case, np.random.default_rng(2), exact=True), case.tensors[Role.D]
    plan, data = backend().plan(case, variant), {}
    for role, each in values.items():
        stored = Stored.of_values(case.tensors[role], each).packed
        data[role] = device.allocate(stored.nbytes)
        device.upload(data[role], stored)
    outputs = [device.allocate(d.stored_bytes) for _ in range(streams * repeats)]
    for each in outputs:
        device.fill(each, POISON, d.stored_bytes)
    device.synchronize()
    lanes = [
        (device.allocate(plan.workspace_bytes), device.driver.get("stream_create", 0))
        for _ in range(streams)
    ]
    for output, lane in zip(outputs, itertools.cycle(lanes)):
        plan.bind(Arguments(data | {Role.D: output}, *lane))()
    device.synchronize()
    expected = product(case, values)
    for each in outputs:
        result = Stored.of_bytes(d, device.download(each, d.stored_bytes))
        assert np.array_equal(result.values(), expected)


def test_a_launch_reads_what_the_one_before_it_wrote(device):
    """Launches overlap, and each multiplies the last one's result by a permutation."""
    size, steps = 512, 40
    case, rng = problem("bf16", size, size, size), np.random.default_rng(1)
    start, order = rng.integers(-99, 99, (1, size, size)).astype(float), rng.permutation(size)
    variants = ["128x88", "skinny_56x24_split3", "128x88_cluster3x1", "256x152"]
    backend().compile_variants(case, variants)
    plans = [backend().plan(case, variant) for variant in variants]
    matrix, *buffers = (device.allocate(2 * size * size) for _ in range(3))
    device.upload(
        matrix, Stored.of_values(case.tensors[Role.B], np.eye(size)[None, :, order]).packed
    )
    device.upload(buffers[0], Stored.of_values(case.tensors[Role.A], start).packed)
    launches = []
    for step in range(steps):
        data = {Role.A: buffers[step % 2], Role.B: matrix, Role.D: buffers[1 - step % 2]}
        launches.append(plans[step % len(plans)].bind(Arguments(data, 0, device.stream)))
        start = start[..., order]
    device.sequence(launches, "graph")()
    result = Stored.of_bytes(case.tensors[Role.D], device.download(buffers[0], 2 * size * size))
    assert np.array_equal(result.values(), start)
