"""PyTorch profiler traces: recorded on the CPU here, or made up where they need a GPU."""

import json
import random
import tracemalloc

import pytest
from workload_files import DATA, case, described, notes, only, problem, read_fixture  # noqa: F401

from pipeline.errors import UsageError
from pipeline.workloads import read_workload
from pipeline.workloads.traces.kernels import is_gemm_kernel

BF16, E4M3 = "c10::BFloat16", "c10::Float8_e4m3fn"


def event(category, name, start, duration, thread=1, **args):
    return {
        "cat": category,
        "name": name,
        "tid": thread,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def operator(name, dims, types=None, start=0, duration=10, **args):
    """Its tensors are row-major."""
    strides = [[*(each[-1] * size for size in each[1:-1]), *each[1:][-1:], 1] for each in dims]
    args |= {
        "Input Dims": dims,
        "Input Strides": strides,
        "Input type": types or [BF16] * len(dims),
    }
    return event("cpu_op", f"aten::{name}", start, duration, **args)


def mm(m, n, k, start=0, duration=10, **args):
    return operator("mm", [[m, k], [k, n]], None, start, duration, **args)


def launch(number, start, kernel_us, name="nvjet_tst_64x8", thread=1):
    return [
        event("cuda_runtime", "cudaLaunchKernel", start, 1, thread, correlation=number),
        event("kernel", name, start + 500, kernel_us, 7, correlation=number),
    ]


def trace(*events):
    return json.dumps({"traceEvents": events})


@pytest.fixture
def record(tmp_path):
    torch = pytest.importorskip("torch")

    def record(step, **options):
        with torch.profiler.profile(record_shapes=True, **options) as profiler:
            step()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        return read_workload(tmp_path / "trace.json")

    return record


def test_pytorch_operators():
    found = [problem(entry) for entry in read_workload(DATA / "operators.trace.json").entries]
    assert {(p.m, p.n, p.k, p.layout) for p in found} == {(32, 48, 64, "nt")}
    assert [(p.dtype, p.epilogue, p.alpha, p.beta, p.batch, p.d.ld) for p in found] == [
        ("fp8_fast", "bias", 1, 0, 1, 48),  # and not the mm that it calls
        ("int8", "none", 1, 0, 1, 48),
        ("fp32", "bias_gelu", 1, 0, 1, 48),
        ("fp32", "none", 2, 0.5, 1, 48),
        ("fp32", "none", 1, 0, 1, 64),
        ("fp32", "none", 1, 1, 2, 48),
        ("fp32", "none", 1, 1, 1, 48),
        ("fp8", "none", 1, 0, 1, 48),
    ]


@pytest.mark.parametrize(
    ("operands", "scale_type", "scales", "expected"),
    [
        ("Float8_e4m3fn", "float", [[256, 1], [1, 384]], ("fp8", "row", "row", 512)),
        ("Float8_e4m3fn", "float", [[256, 4], [4, 3]], ("fp8_block", "1x128", "128x128", 512)),
        ("Float8_e4m3fn", "c10::Float8_e8m0fnu", [[4096], [6144]], ("mxfp8", "mx", "mx", 512)),
        ("Float4_e2m1fn_x2", "c10::Float8_e4m3fn", [[1], [1]], ("nvfp4", "nvfp4", "nvfp4", 1024)),
    ],
)
def test_scaled_mm_recipes(read, operands, scale_type, scales, expected):
    args = {
        "Input Dims": [[256, 512], [512, 384], *scales, [], [], [], []],
        "Input Strides": [[512, 1], [1, 512], [], [], [], [], [], []],
        "Input type": [f"c10::{operands}"] * 2 + [scale_type] * 2 + ["", "", "Scalar", "Scalar"],
        "Concrete Inputs": [""] * 6 + ["15", "False"],
    }
    event = {"cat": "cpu_op", "name": "aten::_scaled_mm", "args": args}
    p = only(read(json.dumps({"traceEvents": [event]})))
    assert (p.dtype, p.a.scaling, p.b.scaling, p.k) == expected


@pytest.mark.parametrize(
    ("m", "n", "k", "scales", "expected"),
    [
        (128, 7168, 16384, [[128, 128], [128, 56]], ("1x128", "128x128")),
        (128, 7168, 16384, [[128, 1], [1, 7168]], ("row", "row")),
        (256, 256, 16384, [[2, 128], [128, 256]], ("128x128", "1x128")),
        (64, 256, 128, [[64, 1], [1, 2]], ("1x128", "128x128")),
        (64, 256, 640, [[64, 5], [8, 2]], ("1x128", "128x128")),  # padded to four along K
        (1, 256, 512, [[1, 1], [1, 256]], ("row", "row")),
        (1, 256, 512, [[1, 1], [1, 1]], ("tensor", "tensor")),
    ],
)
def test_scales_are_told_apart_by_shape(read, m, n, k, scales, expected):
    types = [E4M3, E4M3, "float", "float", "", "", "Scalar", "Scalar"]
    p = only(read(trace(operator("_scaled_mm", [[m, k], [k, n], *scales, [], [], [], []], types))))
    assert (p.a.scaling, p.b.scaling) == expected


@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("14a", "64x48x32 nt bf16 ×1"),
        ("14b", "16x128x64 nt fp32 ×1"),
        ("15", "128x7168x16384 nt fp8_block ×1"),
    ],
)
def test_recorded_calls(number, expected):
    assert described(read_workload(case(number))) == [expected]


def test_a_sharded_products_dry_run_did_not_run(read):
    dry_run = [mm(16, 1024, 64, 1, 30), mm(16, 1024, 64, 2, 20)]
    events = [mm(16, 1024, 64, 0, 100), *dry_run, mm(16, 256, 64, 50)]
    assert described(read(trace(*events))) == ["16x256x64 nn bf16 ×1"]


def test_what_torch_compile_runs_while_compiling_is_left_out(read):
    compiling = event("user_annotation", "_compile.compile_inner (dynamo_timed)", 0, 50)
    workload = read(trace(compiling, mm(8, 8, 8, 10), mm(8, 8, 8, 60)))
    assert described(workload) == ["8x8x8 nn bf16 ×1"]
    assert "1 call that torch.compile made" in notes(workload)


def test_a_recorded_training_step_has_its_types_and_layers(record):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 32))

    def step():
        with torch.autocast("cpu"):
            output = model(torch.ones(16, 64))
            torch.addmm(torch.ones(8), torch.ones(4, 2), torch.ones(2, 8))
        output.backward(torch.ones_like(output))

    workload = record(step, with_stack=True)
    assert {entry.request.dtype for entry in workload.entries} == {"bf16"}
    assert [(e.name, e.request.m, e.request.n, e.request.k) for e in workload.entries] == [
        ("Sequential_0/Linear_0", 16, 128, 64),
        ("Sequential_0/Linear_1", 16, 32, 128),
        ("", 4, 8, 2),
        ("Sequential_0/Linear_1 (backward)", 16, 128, 32),
        ("Sequential_0/Linear_1 (backward)", 32, 128, 16),
        ("Sequential_0/Linear_0 (backward)", 128, 64, 16),
    ]


def test_recorded_groups_quantised_weights_and_convolutions(record):
    import torch

    def ones(*shape):
        return torch.ones(shape, dtype=torch.bfloat16)

    int4 = torch._convert_weight_to_int4pack_for_cpu(torch.ones(64, 128, dtype=torch.int32), 1)

    def step():
        offsets = torch.tensor([8, 8, 24, 40], dtype=torch.int32)
        torch._grouped_mm(ones(40, 32), ones(4, 48, 32).mT, offsets)
        torch._weight_int4pack_mm_for_cpu(ones(3, 128), int4, 32, ones(4, 64, 2))
        torch._weight_int8pack_mm(ones(5, 128), ones(48, 128).to(torch.int8), ones(48))
        torch.conv2d(torch.ones(1, 3, 8, 8), torch.ones(4, 3, 3, 3))

    workload = record(step)
    assert [each[:-3] for each in described(workload)] == [
        "40x48x32 nt bf16", "3x64x128 nt w4a16_zp", "5x48x128 nt w8a16",
    ]  # fmt: skip
    assert workload.entries[0].request.groups == (8, 0, 16, 16)
    assert [problem(each).b.group for each in workload.entries[1:]] == [32, 128]
    assert "1 call of aten::convolution" in notes(workload)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([42, 32], [4, 32, 48], (42, 48, 32, 1, (11, 11, 10, 10))),
        ([4, 8, 32], [4, 32, 48], (8, 48, 32, 4, ())),
        ([32, 40], [40, 48], (32, 48, 10, 4, ())),
        ([4, 16, 32], [32, 40], (16, 10, 32, 4, ())),
    ],
)
def test_groups_on_a_gpu_are_taken_to_be_even(read, a, b, expected):
    p = only(read(trace(operator("_grouped_mm", [a, b, [4], [], []]))))
    assert (p.m, p.n, p.k, p.batch, p.groups) == expected
    types = [E4M3, E4M3, "float", "float", "int", "", "", "", ""]
    p = only(read(trace(operator("_scaled_grouped_mm", [a, b, [1], [1], [4], *[[]] * 4], types))))
    assert (p.m, p.n, p.k, p.batch, p.groups) == expected
    assert (p.a.scaling, p.b.scaling, p.d.format) == ("row", "row", "bf16")


def test_gemm_kernels_that_no_case_explains():
    graphs, custom = read_workload(case("05a")), read_workload(case("05b"))
    assert (described(graphs), graphs.unexplained_share) == (["4x200x64 nt bf16 ×1"], 12 / 13)
    assert "3 graph launches (12 kernels, 92% of the GEMM time)" in notes(graphs)
    assert (described(custom), custom.unexplained_share) == (["16x8x64 nt bf16 ×1"], 70 / 73)
    assert "2 GEMM kernels under vllm::moe_forward" in notes(custom)
    with pytest.raises(UsageError, match=r"3 graph launches.*Record the step eagerly"):
        read_workload(case("05c"))


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_events_does_not_matter(read, seed):
    events = [
        event("python_function", "nn.Module: Block_0", 0, 40),
        event("python_function", "nn.Module: Block_1", 50, 40),
        *(mm(8, 8, 8, 10), *launch(1, 11, 4), *launch(2, 13, 1, "splitKreduce_kernel")),
        *(mm(8, 8, 8, 60), *launch(3, 61, 7)),
        event("cpu_op", "aten::convolution", 55, 20, thread=2),
        *launch(4, 62, 6, "sm90_xmma_fprop_implicit_gemm", thread=2),
        *launch(5, 95, 99, "pytorch_flash::flash_fwd_kernel<cutlass::gemm::GemmShape>"),
        mm(4, 4, 4, 100, **{"External id": 77}),
        event("kernel", "sgemm", 700, 2, 7, correlation=6, **{"External id": 77}),
    ]
    random.Random(seed).shuffle(events)
    workload = read(trace(*events))
    found = [(each.name, each.calls, each.file_time_us) for each in workload.entries]
    assert (found, workload.unexplained_share) == ([("Block", 2, 6), ("", 1, 2)], 6 / 20)
    assert "1 GEMM kernel under aten::convolution" in notes(workload)


def test_kernels_are_told_by_their_names():
    gemms = (
        "Cijk_Alik_Bljk_BBS triton_tem_fused_mm_3 _matmul_ogs_NNT marlin::Marlin igemm_fwd_gtcx3"
    )
    others = "triton_poi_fused_addmm_gelu_1 fbgemm_gpu::permute ncclDevKernel multimem_all_reduce"
    assert all(map(is_gemm_kernel, gemms.split())) and not any(map(is_gemm_kernel, others.split()))


def test_memory_does_not_grow_with_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.workloads.traces.events._LARGEST_EVENT", 2**12)
    monkeypatch.setattr("pipeline.workloads.source.HEAD_LENGTH", 2**12)

    def peak_bytes(calls):
        starts = range(0, 20 * calls, 20)
        events = [event("python_function", f"nn.Module: Linear_{at}", at, 15) for at in starts]
        events += [mm(8, 8, 8, at + 1, **{"Sequence number": at}) for at in starts]
        events += [each for at in starts for each in launch(at, at + 2, 3)]
        (tmp_path / "trace.json").write_text(trace(*events))
        tracemalloc.start()
        (entry,) = read_workload(tmp_path / "trace.json").entries
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (entry.name, entry.calls, entry.file_time_us) == ("Linear", calls, 3)
        return peak

    assert peak_bytes(1_000) + 50_000 > peak_bytes(4_000)
