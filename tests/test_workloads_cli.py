"""`workload=` from the command line."""

import json
import re
from pathlib import Path

import pytest

from pipeline.cli.composer import Composer
from pipeline.cli.jobs import plan_jobs
from pipeline.records.cases import case_fields

DATA = Path(__file__).parent / "data" / "workloads"
REPORTS = ("report.html", "report.md")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """The lines of cases.jsonl, without the seconds that a new process takes."""
    monkeypatch.chdir(tmp_path)

    def plan(*overrides):
        composer = Composer(None)
        (job,), _ = plan_jobs(composer, composer.expand(["hw=cpu", *overrides], False), None)
        return [case_fields(planned) for planned in job.cases]

    return plan


def test_a_trace_is_planned_and_the_users_dtype_wins(plan):
    trace = f"workload={DATA / 'llama_prefill.trace.json.gz'}"
    cases = plan(trace)
    assert (len(cases), sum(case["calls"] for case in cases)) == (8, 20)
    assert {case["dtype"] for case in cases} == {"bf16", "fp32"}
    assert [case["lda"] for case in cases if (case["batch"], case["k"]) == (32, 128)] == [4096]
    assert all(case["file_time_us"] for case in cases)
    in_fp8 = plan(trace, "dtype=fp8")
    assert {(case["dtype"], case["file_time_us"]) for case in in_fp8} == {("fp8", None)}


def test_a_config_is_planned_by_layer(plan, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 99}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cases = plan("workload=.", "tokens=[1,8]", "tp=2")
    assert [(case["m"], case["n"]) for case in cases if case["name"] == "qkv"] == [(1, 48), (8, 48)]


def test_a_workload_runs_and_shows_what_it_skipped(cli, tmp_path):
    line = "GemmAndBiasTunableOp_float_TN,tn_24_8_16_ld_20_16_32\n"
    (tmp_path / "ops.csv").write_text(2 * line + line.replace("float", "c10::complex<float>"))
    ran = cli("hw=cpu", "workload=ops.csv", "backend=numpy")
    row = ran.row("numpy")
    assert (row["status"], row["calls"], row["epilogue"], row["ldb"]) == ("ok", 2, "bias", 20)
    assert "Skipped 1 call, first at line 3" in ran.output


def test_a_bad_file_is_status_2_with_its_line(cli, tmp_path):
    (tmp_path / "shapes.csv").write_text("M,N,K\n1,2,3\n4,five,6\n")
    ran = cli("workload=shapes.csv", "stage=plan")
    assert ran.status == 2 and "line 3" in ran.stderr and "Traceback" not in ran.output


def test_each_operand_of_a_table_keeps_its_type(plan, tmp_path):
    rows = ["M,N,K,a_type,b_type", "1,8,8,fp16,bf16", "2,8,8,fp8,fp8_e5m2", "3,8,8,,fp16"]
    (tmp_path / "shapes.csv").write_text("\n".join(rows))
    cases = plan("workload=shapes.csv")
    assert [(case["formats"]["a"], case["formats"]["b"]) for case in cases] == [
        ("fp16", "bf16"),
        ("e4m3", "e5m2"),
        ("fp16", "fp16"),
    ]


def test_odd_strides_survive_a_4_bit_dtype(plan, tmp_path):
    (tmp_path / "ops.csv").write_text("GemmTunableOp_Half_TN,tn_8_8_33_ld_33_33_8\n")
    (case,) = plan("workload=ops.csv", "dtype=mxfp4")
    assert (case["dtype"], case["k"], case["lda"], case["ldb"]) == ("mxfp4", 33, 34, 34)


def test_a_files_times_and_what_it_leaves_out_stand_beside_the_total(cli):
    trace = f"workload={DATA / 'cases' / '05b_custom_op.trace.json'}"
    ran = cli("hw=cpu", trace, "backend=numpy", "out=run")
    row = ran.row("numpy")
    assert (row["file_time_us"], row["unexplained_share"]) == (3, pytest.approx(70 / 73))
    for text in (ran.output, *((cli.folder / "run" / name).read_text() for name in REPORTS)):
        assert "96%" in text and "GEMM time" in text and re.search("file.{1,6}s time", text)
