"""Tables of shapes: users' own, and the results of benchmark tools."""

import gzip

import pytest
from workload_files import case, described, notes, only, problem, read_fixture, sizes  # noqa: F401

from pipeline.workloads import read_workload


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


def test_no_row_is_dropped_without_a_note(read):
    assert [entry.name for entry in read_workload(case("20")).entries] == ["#1 qkv", "mlp"]
    rows = [
        "name,M,N,K,calls",
        "up,1,2,3,",
        "#old,4,5,6,",
        "Attention,,,",
        "sum,7,8,9,",
        "x,7,7,7,0",
    ]
    workload = read("\n".join([*rows, ""]))
    assert sizes(workload) == [(1, 2, 3)]
    assert [note.split(":")[0] for note in workload.notes] == [
        f"Skipped 1 line, first at line {line}" for line in (3, 4, 5, 6)
    ]


def test_a_garbled_name_gets_a_note(read):
    text = "name,M,N,K\ntête 层,1,2,3\n"
    assert (read(text).entries[0].name, read(text).notes) == ("tête 层", [])
    assert "not UTF-8, which may garble names" in notes(read(text.encode("cp1252", "ignore")))


def test_each_header_rules_the_rows_below_it(read):
    entries = read("M,N,K,B,calls\n1,2,3,4,5\nM,N,K,calls,B\n1,2,3,4,5\n").entries
    assert [(entry.request.batch, entry.calls) for entry in entries] == [(4, 5), (5, 4)]


@pytest.mark.parametrize(
    ("text", "time_us"),
    [
        ("M,N,K,us\n1,2,3,4.5\n1,2,3,2.5\n1,2,3,-1\n", 2.5),
        ("M;N;K;Time (ms)\n1;2;3;0,25\n", 250),
        ('M,N,K,latency_us\n1,2,3,"1,250.5"\n', 1250.5),
        ("M,N,K,time\n1,2,3,4\n", None),
    ],
)
def test_the_fastest_of_a_tables_times_is_kept(read, text, time_us):
    assert read(text).entries[0].file_time_us == time_us
    assert ("Ignored the time on 1 line, first at line 4" in notes(read(text))) == ("-1" in text)


@pytest.mark.parametrize(
    ("file_name", "kernel", "expected"),
    [
        ("a8w8_blockscale_tuned_gemm.csv", "other_a8w8_tile", ("e4m3", "128x128")),
        ("a8w8_blockscale_tuned_gemm.csv", "a8w8_rowwise_256", ("int8", "row")),
        ("a8w8_tuned_gemm.csv", "a8w8_blockscale_1x128", ("e4m3", "128x128")),
        ("a4w4_blockscale_tuned_gemm.csv", "f4gemm_bf16_per1x32", ("e2m1", "mx")),
        ("a8w8_bpreshuffle_untuned_gemm.csv", "", ("e4m3", "row")),
        ("results.csv", "aiter42fp8gemm_bf16_blockscale_32x128", ("e4m3", "128x128")),
    ],
)
def test_aiters_most_specific_word_sets_the_dtype(read, file_name, kernel, expected):
    p = only(read(f"M,N,K,kernelName\n16,256,512,{kernel}\n", file_name))
    assert (p.b.format, p.b.scaling) == expected


def test_aiters_rows_of_two_libraries_agree():
    assert [problem(each).dtype for each in read_workload(case("06")).entries] == ["fp8_block"] * 2


def test_the_cutlass_profilers_csv(read):
    workload = read_workload(case("07"))
    assert described(workload) == ["64x96x128 nt fp16 ×1", "48x80x32 tn bf16 ×1"]
    assert (problem(workload.entries[1]).batch, problem(workload.entries[1]).d.format) == (
        3,
        "fp32",
    )

    row = "1,CUTLASS,{},{},{},success,universal,96,64,128,{t}:row,{t}:column,void:row,f32:row,1,1,1,1,f32,{},9\n"  # noqa: E501
    workload = read(
        case("07").read_text().splitlines(keepends=True)[0]
        + row.format("gemm", "tensorop_a", "passed", 0.004, t="f32")
        + row.format("gemm", "tensorop_b", "passed", 0.003, t="f32")
        + row.format("gemm", "tensorop_c", "incorrect", 0.001, t="f32")
        + row.format("block_scaled_gemm", "gemm_ue4m3xe2m1_ue4m3xe2m1", "passed", 0.002, t="fe2m1")
        + row.format("spgemm", "sparse", "passed", 0.001, t="f16")
    )
    assert described(workload) == ["96x64x128 nt tf32 ×1", "96x64x128 nt nvfp4 ×1"]
    assert [(each.file_time_us, each.request.beta) for each in workload.entries] == [(3, 0), (2, 0)]
    assert "line 6: the operation spgemm" in notes(workload)


def test_the_results_of_rocms_tools(read):
    workload = read_workload(case("10a"))
    assert described(workload) == ["32x96x64 nt fp8 ×1", "16x80x64 nt tf32 ×1"]
    p = problem(workload.entries[0])
    assert (p.a.scaling, p.b.scaling, p.epilogue) == ("row", "row", "bias_gelu")
    assert [entry.file_time_us for entry in workload.entries] == [9.8, 8.1]
    assert read(case("10a").read_text().replace(",2,2,gelu,1,", ",2.0,2.0,gelu,1.0,")) == workload
    assert described(read_workload(case("10b"))) == ["20x48x64 nn fp32 ×1", "24x64x32 nt fp16 ×1"]


def test_a_bench_tools_whole_output(read):
    header, first, _ = case("10a").read_text().splitlines(keepends=True)
    workload = read(
        "hipBLASLt version: 1000\nIs supported 2 / Total solutions: 2\n"
        f"{header}{first}    --Solution index: 7\n"
        f"{header.replace('[0]', '[1]')}{first.replace('9.8', '7.5')}Winner: \n"
        "transA,M,N,alpha,lda,incx,beta,incy,rocblas-Gflops,us\nN,5,6,1,7,1,0,1,3.5,2\n"
    )
    assert [(entry.calls, entry.file_time_us) for entry in workload.entries] == [(1, 7.5)]
    assert "line 10: its header lacks M, N or K" in notes(workload)


@pytest.mark.parametrize("name", ["w4a16", "w4a16_zp", "w8a16", "w8a8", "fp8_a16", "nvfp4_a16"])
def test_a_table_may_name_a_dtype_for_quantised_weights(read, name):
    request = read(f"m,n,k,dtype\n1,64,256,{name}\n").entries[0].request
    assert (request.dtype, request.dtype_overrides) == (name, ())
