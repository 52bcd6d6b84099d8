"""The workload readers, on recordings and on small files whose meaning is worked out by hand."""

import gzip
import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pipeline.errors import UsageError
from pipeline.problem import make_problem
from pipeline.workloads import read_workload, source, tally
from pipeline.workloads.presets import dtype_of

DATA = Path(__file__).parent / "data" / "workloads"
SHARED = Path(__file__).parents[2] / "shared" / "workloads"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared/workloads is absent")
seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

BENCH = (
    "hipblaslt-bench --api_method c -m 96 -n 32 -k 64 --lda 64 --ldb 64 --ldc 96 --ldd 96  "
    "--stride_a 0 --stride_b 0 --alpha 1.000000 --beta 0.000000 --transA T --transB N "
    "--batch_count 1 --a_type bf16_r --b_type bf16_r --c_type bf16_r --d_type bf16_r "
    "--bias_type f32_r --compute_type f32_r\n"
)
ITEM = "- {function: matmul, M: 96, N: 32, K: 64, transA: T, transB: N, call_count: 7}\n"
LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
    "torch_dtype": "float16",
}


def trace_line(
    a="rows=64 cols=96 ld=64", b="rows=64 cols=32 ld=64", d="rows=96 cols=32 ld=96", **f
):
    f = {"types": ["R_16F"] * 3, "compute": "COMPUTE_32F transa=OP_T", "beta": 0, "c": "0X10"} | f
    ta, tb, td = f["types"]
    return (
        f"[2026-01-02 03:04:05][cublasLt][7][Trace][cublasLtMatmul] A=0X1 Adesc=[type={ta} {a}] "
        f"B=0X2 Bdesc=[type={tb} {b}] C={f['c']} Cdesc=[type={td} {d}] D=0X3 Ddesc=[type={td} {d}] "
        f"computeDesc=[computeType={f['compute']}] workSpace=0X0 beta={f['beta']} stream=0X0\n"
    )


@pytest.fixture
def read(tmp_path):
    def read(text, name="workload", **options):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workload(path, **options)

    return read


def problem(entry):
    return make_problem(entry.request, dtype_of(entry.request))


def only(workload):
    (entry,) = workload.entries
    return problem(entry)


def sizes(workload):
    return [(each.request.m, each.request.n, each.request.k) for each in workload.entries]


def calls_by_problem(path):
    return {problem(entry): entry.calls for entry in read_workload(path).entries}


@pytest.mark.parametrize(
    ("folder", "trace", "log", "table", "count"),
    [
        (
            DATA,
            *(f"llama_prefill.{end}" for end in ("trace.json.gz", "cublaslt.log", "tunableop.csv")),
            8,
        ),
        pytest.param(
            SHARED,
            "torch-trace/gpt2_training.trace.json.gz",
            "cublaslt/gpt2_training.log",
            "tunableop/gpt2_training.csv",
            19,
            marks=needs_shared,
        ),
    ],
)
def test_three_recordings_of_one_step_agree(folder, trace, log, table, count):
    traced = calls_by_problem(folder / trace)
    assert len(traced) == count
    assert traced == calls_by_problem(folder / log)
    assert traced.keys() == calls_by_problem(folder / table).keys()


@needs_shared
def test_every_sample_loads_with_nothing_skipped():
    for path in SHARED.glob("*/*"):
        workload = read_workload(path)
        assert all(problem(entry).flops for entry in workload.entries)
        assert not [note for note in workload.notes if note.startswith("Skipped")]


@needs_shared
def test_model_configs_give_the_shapes_that_servers_logged():
    def weights(name, **options):
        return {(n, k) for _, n, k in sizes(read_workload(SHARED / name, **options))}

    assert weights("models/qwen3_32b.json", tp=8) == weights("hipblaslt/mask32_qwen3_32b.log")
    assert weights("models/deepseek_v3.json", tp=8) > weights("csv/aiter_deepseek_v3.csv")
    gpt2 = read_workload(SHARED / "models/gpt2.json", tokens=[4096])
    recorded = calls_by_problem(SHARED / "cublaslt/gpt2_training.log")
    assert all(problem(entry) in recorded for entry in gpt2.entries)


@seeded
@given(st.tuples(*[st.integers(2, 6)] * 3), st.tuples(*[st.integers(0, 2)] * 3), st.data())
def test_the_swap_multiplies_the_same_bytes(read, shape, padding, data):
    (m, n, k), trans = shape, data.draw(st.sampled_from(["nn", "nt", "tn", "tt"]))
    tight = (k if trans[0] == "t" else m, n if trans[1] == "t" else k, m)
    lda, ldb, ldc = (length + pad for length, pad in zip(tight, padding, strict=True))
    a, b, d = np.random.default_rng(0).integers(-9, 9, (3, 64))
    for i, j in np.ndindex(m, n):  # BLAS's definition
        d[i + j * ldc] = sum(
            a[p + i * lda if trans[0] == "t" else i + p * lda]
            * b[j + p * ldb if trans[1] == "t" else p + j * ldb]
            for p in range(k)
        )

    def view(flat, operand, rows, cols):
        strides = operand.tensor(1, rows, cols).strides[1:]
        return np.lib.stride_tricks.as_strided(flat, (rows, cols), [8 * each for each in strides])

    for text in (
        f"GemmTunableOp_Half_{trans.upper()},{trans}_{m}_{n}_{k}_ld_{lda}_{ldb}_{ldc}\n",
        f"hipblaslt-bench -m {m} -n {n} -k {k} --transA {trans[0]} --transB {trans[1]} "
        f"--lda {lda} --ldb {ldb} --ldd {ldc}\n",
        f"m,n,k,a_t,b_t,lda,ldb,ldc\n{m},{n},{k},{trans[0]},{trans[1]},{lda},{ldb},{ldc}\n",
    ):
        p = only(read(text))
        product = view(b, p.a, p.m, p.k) @ view(a, p.b, p.k, p.n)
        assert (product == view(d, p.d, p.m, p.n)).all()


def test_padding_that_equals_another_size_is_kept(read):
    p = only(read("GemmTunableOp_float_NT,nt_64_32_8_ld_64_64_64\n"))
    assert (p.m, p.n, p.k, p.layout, p.a.ld, p.b.ld, p.d.ld) == (32, 64, 8, "tn", 64, 64, 64)


def test_a_tunableop_row_with_a_damaged_operator_is_no_title(read):
    with pytest.raises(UsageError, match="line 2"):
        read("GemmTunableOp_Half_TN,tn_8_8_8\nGemmTunabl,tn_16_8_8\n")


def test_tunableop_scaled_gemm(read):
    p = only(
        read(
            "Validator,PT_VERSION,2.8\nScaledGemmTunableOp_Float8_e5m2_Float8_e4m3fn_Half_TN,"
            "tn_96_32_64_ld_64_64_96_rw_1_bias_Half,Default,inf,- { function: matmul, M: 96 }\n"
        )
    )
    assert (p.a.format, p.b.format, p.d.format) == ("e5m2", "e4m3", "fp16")
    assert (p.a.scaling, p.b.scaling, p.epilogue) == ("row", "row", "bias")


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


def test_cublaslt_types_scales_and_gradients_swap_with_their_operands(read):
    compute = (
        "COMPUTE_32F transa=OP_T epilogue=EPILOGUE_BGRADA aScalePointer=0x7f "
        "aScaleMode=BLK128x128_32F bScalePointer=0x8f bScaleMode=VEC128_32F"
    )
    p = only(read(trace_line(types=["R_8F_E4M3", "R_8F_E5M2", "R_32F"], compute=compute)))
    assert (p.dtype, p.a.format, p.b.format, p.d.format) == ("fp8_block", "e5m2", "e4m3", "fp32")
    assert (p.a.scaling, p.b.scaling, p.epilogue) == ("1x128", "128x128", "bgrad_b")


def test_cublaslt_row_order_needs_no_swap(read):
    shapes = ((96, 64), (64, 32), (96, 32))
    layouts = [f"rows={rows} cols={cols} ld={cols} order=ORDER_ROW" for rows, cols in shapes]
    p = only(read(trace_line(*layouts, types=["R_32F"] * 3, compute="COMPUTE_32F_FAST_TF32")))
    assert (p.m, p.n, p.k, p.layout, p.dtype) == (96, 32, 64, "nn", "tf32")


def test_cublaslt_counts_only_trace_lines(read):
    line = trace_line(beta=1)
    others = line.replace("[Trace]", "[Api]") + trace_line(beta=1, c="0X0") + trace_line(beta="?")
    workload = read(line * 3 + others)
    assert [(e.request.beta, e.calls) for e in workload.entries] == [(1, 3), (0, 1), (None, 1)]
    assert "line 6: beta has its default" in workload.notes[0]


def test_hipblaslt_lines_as_people_keep_them(read):
    continued = BENCH.replace(" --", " \\\n  --")
    workload = read(f"starting\n{BENCH}     40 ./bin/{BENCH}[rank 3] {BENCH}{continued}")
    assert [entry.calls for entry in workload.entries] == [43]
    assert (only(workload).layout, only(workload).epilogue) == ("nt", "none")


def test_hipblaslt_defaults_and_options(read):
    p = only(read("hipblaslt-bench --sizem 8 --alpha -2 --bias_vector --activation_type gelu\n"))
    assert (p.m, p.n, p.k, p.dtype, p.alpha, p.epilogue) == (128, 8, 128, "fp16", -2, "bias_gelu")
    p = only(read("hipblaslt-bench -r bf16_r --a_type f8_r --b_type bf8_r --scaleA --scaleB 2\n"))
    assert (p.a.format, p.a.scaling, p.b.format, p.b.scaling) == ("e5m2", "row", "e4m3", "tensor")


def test_hipblaslt_yaml_in_flow_and_block_style(read):
    block = "- function: matmul\n  M: 96\n  N: 32\n  K: 64\n  transA: T\n  call_count: '2'\n"
    workload = read(ITEM + "other output\n" + block)
    assert (sizes(workload), workload.entries[0].calls) == ([(32, 96, 64)], 9)


@pytest.mark.parametrize(
    "text",
    [
        "M,N,K\n8,1024,32\n",
        "k;m;n\r\n32;8;1024\r\n",
        "\ufeffShapes of our model\n\nM\tN\tK\n\t\t\n8\t1024\t32",
        '"M", "N", "K",\n8.0, "1,024", 32,\n,,,\n',
        "| M | N | K |\n|---|---|---|\n| 8 | 1 024 | 32 |\n",
        "# M, N and K\n  M   N   K\n  8 1024  32\n# done\n",
        "name,M,N,K\nup,8,1.024e+03,32\n#old,1,2,3\nTotal,8,1024,64\n",
        "M,N,K,name\n8,1024,32,up\n8,1024,64,Total\n",
        'M,N,K,name\n8,1024,32,"two\nlines"\nm,n,k\n',
        gzip.compress(b"M,N,K\n8,1024,32\n", mtime=0),
    ],
)
def test_a_table_as_people_save_it(read, text):
    assert sizes(read(text)) == [(8, 1024, 32)]


def test_a_sheet_with_a_long_tail_of_empty_rows(read):
    assert sizes(read("M,N,K\n1,2,3\n" + ",,\n" * 100_000)) == [(1, 2, 3)]


def test_table_columns(read):
    workload = read(
        "name,M,N,K,B,dtype,layout,bias,calls,us\n"
        "up,8,16,32,2,mxfp8,tn,True,3,1.5\ngate,8,16,32,2,MXFP8,TN,16,4,1.6\n"
    )
    (entry,), p = workload.entries, only(workload)
    assert (entry.name, entry.calls) == ("up, gate", 7)
    assert (p.batch, p.dtype, p.layout, p.epilogue) == (2, "mxfp8", "tn", "bias")
    assert read("M,N,K\n1,2,3\n").entries[0].request.dtype is None
    assert only(read("M,N,K\n1,2,3\n", "a8w8_blockscale_tuned_gemm.csv")).dtype == "fp8_block"


def test_a_dense_model(read):
    workload = read(json.dumps(LLAMA), tokens=[5], tp=4)
    assert [(e.name, e.calls) for e in workload.entries] == [
        ("qkv", 3), ("o", 3), ("gate_up", 3), ("down", 3), ("lm_head", 1),
    ]  # fmt: skip
    assert sizes(workload) == [(5, 32, 64), (5, 64, 16), (5, 80, 64), (5, 64, 40), (5, 250, 64)]
    assert {entry.request.dtype for entry in workload.entries} == {"fp16"}
    nested = {"torch_dtype": "float16", "text_config": LLAMA | {"torch_dtype": None}}
    assert read(json.dumps(nested), tokens=[5], tp=4) == workload


def test_experts_share_the_tokens(read):
    config = LLAMA | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    entries = read(json.dumps(config), tokens=[1, 64]).entries
    experts = [(e.request.m, e.request.n, e.calls) for e in entries if e.name == "expert_gate_up"]
    assert experts == [(1, 48, 3 * 2), (8, 48, 3 * 16)]
    assert {e.name for e in entries if e.request.dtype != "fp8_block"} == {"router", "lm_head"}


def test_unusable_gemms_are_counted_with_a_reason(read):
    good, complex_ = "GemmTunableOp_Half_TN,tn_8_8_8\n", "GemmTunableOp_c10::complex<float>_TN,"
    workload = read(
        good + f"{complex_}tn_8_8_8\n{complex_}tn_9_9_9\n" + good.replace("_8\n", "_0\n")
    )
    assert len(workload.entries) == 1
    assert "Skipped 2 calls, first at line 2: the input type c10::complex" in workload.notes[1]
    assert "Skipped 1 call, first at line 4: a size is 0" in workload.notes[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\nDear reader,\n", "line 2: 'Dear reader,' begins no known kind"),
        ("M,N,K\n1,2,3\n".encode("utf-16"), "Save it as UTF-8"),
        ("M,N,K\n1,2,3\n1,x,3\n", "line 3: N is 'x'"),
        ("M,N,K\n#REF!,2,3\n", "line 2: M is '#ref!'"),
        ("M,N,K\n1.53E+05,2,3\n", "line 2: M is"),
        ("M,N,K\n-1,2,3\n", "line 2: M is '-1'"),
        ("M;N;K\n4.096;2;3\n", "line 2: M is '4.096'"),
        ("M,N,K\n4,096,2,3\n", "line 2: it has 4 cells"),
        ("M,N,K,us\n1,2,3,4\n1,2,3", "line 3: the line is cut off"),
        ('M,N,K,name\n1,2,3,"up\n4,5,6,down\n', "line 2: .*quotation marks"),
        ('M,N,K,name\n1,2,3,"up\n4,5,6,"down"\n', "line 2: .*quotation marks"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: two columns give m"),
        (f"M,N,K\n{10**30},2,3\n", "line 2: M .* beyond the limit"),
        ("M,N,K\n", "no usable GEMM"),
        (BENCH + BENCH[:50], "line 2: the line is cut off"),
        (BENCH.replace("1.000000", "nan"), "line 1: alpha is 'nan'"),
        (ITEM + ITEM[:40], "line 2: this item is cut off"),
        (trace_line() + trace_line()[:-20], "line 2: the line is cut off"),
        (trace_line().replace("[Trace]", "[Api]"), "CUBLASLT_LOG_LEVEL=2"),
        (
            "GemmTunableOp_Half_TN,tn_8_8_8_ld_8_8_8\nGemmTunableOp_Half_TN,tn_8_8_8",
            "line 2: .*cut",
        ),
        (gzip.compress(BENCH.encode() * 9, mtime=0)[:-12], r"line \d+: the gzip data is cut off"),
        ('{"traceEvents": [\n{"name": "a"},\n{"name": ', "line 3: the trace is cut off"),
        ('{"traceEvents": [{"cat": "cpu_op", "name": "aten::mm"}]}', "record_shapes=True"),
        (json.dumps(LLAMA, indent=1)[:-9], "line 9: the JSON is cut off"),
        (json.dumps(LLAMA | {"hidden_size": -4}, indent=1), "line 3: hidden_size is '-4'"),
        ('{"name": "a package"}', "nor a model's hidden_size"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_gets_a_message(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_tokens_and_tp_are_checked(read):
    with pytest.raises(UsageError, match="tp=3 does not divide"):
        read(json.dumps(LLAMA), tp=3)
    with pytest.raises(UsageError, match="1 or more"):
        read(json.dumps(LLAMA), tokens=[0])
    with pytest.raises(UsageError, match="states its own sizes"):
        read(BENCH, tp=2)


SAMPLES = [
    BENCH * 2,
    ITEM * 2,
    trace_line() * 2,
    json.dumps(LLAMA),
    "M,N,K,bias,dtype\n1,2,3,2,fp8\n",
    (DATA / "operators.trace.json").read_text(),
    (DATA / "llama_prefill.tunableop.csv").read_text(),
]


@settings(seeded, max_examples=600)
@given(st.sampled_from(SAMPLES), st.randoms(), st.text('0-,"[]{}\n xe.', max_size=2))
def test_a_damaged_file_is_read_or_refused(read, text, random, insert):
    at = random.randrange(len(text))
    with suppress(UsageError):
        workload = read(text[:at] + insert + text[at + random.choice([0, 1, 5, 10**6]) :])
        assert all(problem(entry).flops and entry.calls for entry in workload.entries)


def test_limits(read, monkeypatch):
    monkeypatch.setattr(tally, "MOST_GEMMS", 2)
    with pytest.raises(UsageError, match=r"line 4: .* limit of 2 distinct"):
        read("M,N,K\n1,1,1\n2,2,2\n3,3,3\n")
    with pytest.raises(UsageError, match="1 MiB a line"):
        read(BENCH + "x" * 2**21)
    monkeypatch.setattr(source, "LARGEST_FILE_BYTES", 10_000)
    for text in (BENCH * 100, gzip.compress(BENCH.encode() * 100, mtime=0)):
        with pytest.raises(UsageError, match="more than the limit"):
            read(text)


def test_a_long_log_needs_little_memory(tmp_path):
    path = tmp_path / "long.log"
    compute = "COMPUTE_32F transa=OP_T epilogue=EPILOGUE_BIAS biasPointer="
    with path.open("w") as file:
        file.writelines(trace_line(compute=f"{compute}{at + 1:#x}") for at in range(50_000))
    tracemalloc.start()
    workload = read_workload(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [entry.calls for entry in workload.entries] == [50_000]
    assert peak_bytes < path.stat().st_size / 3
