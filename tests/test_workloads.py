"""The readers of logs, and what all readers do with damaged or large files."""

import gzip
import json
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from workload_files import DATA, LLAMA, case, described, notes, only, problem, read_fixture, sizes  # noqa: F401

from pipeline.errors import UsageError
from pipeline.workloads import read_workload, source, tally
from pipeline.workloads.huggingface import meta_model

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


def test_rocblas_yaml_takes_the_type_from_the_function():
    workload = read_workload(case("04"))
    assert described(workload) == ["40x96x64 nt fp32 ×7", "24x48x32 nn fp64 ×3"]
    assert "Skipped 2 calls, first at line 3: the complex type" in notes(workload)
    workload = read_workload(case("04b"))
    assert (workload.kind, described(workload)) == ("rocBLAS YAML log", ["40x96x64 nt bf16 ×7"])
    assert "Skipped 3 calls, first at line 2: the function rocblas_sgemv" in notes(workload)


def test_rocblas_bench_lines(read):
    assert described(read_workload(case("12"))) == ["32x48x16 tn fp32 ×1"]
    sizes_ = "--transposeA T -m 48 -n 32 -k 16"
    workload = read(
        f"./rocblas-bench -f gemm -r d {sizes_} --lda 1 --ldc 50 --batch_count 9\n"
        "./rocblas-bench -f axpy -r f32_r -n 48 --incx 1\n"
        f"./rocblas-bench -f gemm_strided_batched_ex {sizes_} --a_type h --b_type h --c_type s "
        "--d_type s --compute_type s --stride_a 800 --batch_count 5\n"
        f"./rocblas-bench -f gemm {sizes_} --math_mode 1\n"
    )
    found = [problem(entry) for entry in workload.entries]
    assert [(p.dtype, p.d.format, p.batch, p.b.ld, p.b.batch_stride, p.d.ld) for p in found] == [
        ("fp64", "fp64", 1, 16, 768, 50),
        ("fp16", "fp32", 5, 16, 800, 48),
        ("tf32", "fp32", 1, 16, 768, 48),
    ]
    assert "line 2: the function axpy is not a GEMM" in notes(workload)
    assert "too small is raised" in notes(workload)


def test_tunableop_times_are_in_milliseconds(read):
    row = "GemmTunableOp_Half_TN,tn_8_8_{}\n"
    rows = ("8,Gemm_Rocblas_-62,0.0125", "16,Default,inf", "32", "64,Gemm_7,9.5e-03")
    times = [entry.file_time_us for entry in read("".join(map(row.format, rows))).entries]
    assert times == [12.5, None, None, 9.5]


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
        (case("19").read_bytes(), "not UTF-8 text. Save it as UTF-8"),
        ("M,N,K\n1\xa0024,2,3\n".encode("cp1252"), "line 2: M is .*not UTF-8. Save it as UTF-8"),
        ("Sizes\nM,N,depth\n1,2,3\n", "line 2: this header has no column K"),
        ("- {function: matmul, M: 96, N: 32}\n", "line 1: this GEMM has no K"),
        ("rocblas_create_handle,atomics_allowed\n", "ROCBLAS_LAYER=2"),
        (case("12").read_text() + case("12").read_text()[:-12], "line 2: the line is cut off"),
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
        ("M,N,K\n", "no usable GEMM. There is no row below its header"),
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
    *(case(number).read_text() for number in ("04", "05b", "07", "10a", "12", "15")),
    case("03").read_text(),
]


@settings(seeded, max_examples=600)
@given(st.sampled_from(SAMPLES), st.randoms(), st.text('0-,"[]{}\n xe.', max_size=2))
def test_a_damaged_file_is_read_or_refused(read, monkeypatch, text, random, insert):
    monkeypatch.setattr(meta_model, "is_installed", lambda: False)  # it takes seconds to load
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
