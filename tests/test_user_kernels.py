"""Bringing a kernel: each kind of file, what it is handed, and the tuner over its variants."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from pipeline.backends.dlpack import DeviceArray

EXAMPLES = Path(__file__).parents[1] / "examples"
NAIVE = (EXAMPLES / "naive.c").read_text()
FP32 = ("hw=cpu", "dtype=fp32", "shape=12x20x36")

FULL_ABI = r"""
#include "abi.h"
#include "abi_text.h"
int gemm_variants(const gemm_problem* p, const char* options, gemm_text reply) {
    if (p->batch > 1) return gemm_reply(reply, GEMM_UNSUPPORTED, "one matrix only");
    return gemm_reply(reply, GEMM_OK, "strided\n");
}
int gemm_plan(const gemm_problem* p, const char* o, const char* v, gemm_planned* out, gemm_text r) {
    out->plan = (void*)p, out->workspace_bytes = sizeof(float);
    return GEMM_OK;
}
#define AT(role, r, c) \
    ((float*)x->data[role])[r * p->tensors[role].row_stride + c * p->tensors[role].col_stride]
int gemm_launch(void* plan, const gemm_arguments* x, gemm_text reply) {
    const gemm_problem* p = plan;
    float* sum = x->workspace;
    for (int64_t i = 0; i < p->m; ++i)
        for (int64_t j = 0; j < p->n; ++j) {
            *sum = 0;
            for (int64_t k = 0; k < p->k; ++k) *sum += AT(GEMM_A, i, k) * AT(GEMM_B, k, j);
            AT(GEMM_D, i, j) = p->alpha * *sum;
        }
    return GEMM_OK;
}
void gemm_destroy(void* plan) {}
"""

VARIANTS = """
import time
VARIANTS = ["slow", "idle", "quick", "picky"]
def gemm(a, b, d, variant):
    if variant == "picky":
        raise NotImplementedError("not for me")
    if variant != "idle":
        time.sleep({"slow": 0.05, "quick": 0.005}[variant])
        d[...] = a @ b
"""


def statuses(ran):
    return {row["backend"]: row["status"] for row in ran.rows}


def test_c_cpp_and_built_libraries_with_flags(cli):
    (cli.folder / "include").mkdir()
    (cli.folder / "include" / "zero.h").write_text("#define ZERO (ONE - 1)\n")
    cpp = NAIVE.replace("int gemm", 'extern "C" int gemm').replace("sum = 0", "sum = ZERO")
    (cli.folder / "plus.cpp").write_text("#include <zero.h>\n" + cpp)
    subprocess.run(
        ["cc", "-shared", "-fPIC", EXAMPLES / "naive.c", "-o", cli.folder / "built.so"], check=True
    )
    files = f"kernel=[{EXAMPLES}/naive.c,plus.cpp,built.so]"
    ran = cli(
        *FP32, files, "batch=2", "compile.flags=-DONE=1 -fpermissive", "compile.include=include"
    )
    assert statuses(ran) == dict.fromkeys(["numpy", "naive", "plus", "built"], "ok"), ran.output


def test_the_full_abi_takes_what_a_plain_function_cannot(cli):
    (cli.folder / "full.c").write_text(FULL_ABI)
    options = ("layout=tt", "lda=16", "alpha=3", "out_layout=t", "batch=1:2")
    ran = cli(*FP32, *options, f"kernel=[full.c,{EXAMPLES}/naive.c]")
    assert [row["status"] for row in ran.rows] == [
        "ok",
        "ok",
        "unsupported",
        "ok",
        *["unsupported"] * 2,
    ]
    assert (ran.rows[1]["variant"], ran.rows[1]["workspace_bytes"]) == ("strided", 4)
    assert "alpha" in ran.rows[2]["reason"] and ran.rows[4]["reason"] == "one matrix only"


def test_old_races_new(cli):
    for name, factor in (("old", 1), ("new", 2)):
        (cli.folder / name).mkdir()
        (cli.folder / name / "tiles.py").write_text(f"FACTOR = {factor}\n")
        (cli.folder / name / "gemm.py").write_text(
            f"import tiles\ndef gemm(a, b, d):\n    d[...] = a @ b * (tiles.FACTOR / {factor})\n"
        )
    ran = cli(*FP32, "kernel=[old/gemm.py,new/gemm.py]", "baseline=old/gemm")
    assert statuses(ran) == {"old/gemm": "ok", "new/gemm": "ok"}
    old, new = ran.rows
    assert new["speedup"] == pytest.approx(old["time_us"] / new["time_us"])


def test_a_python_kernel_gets_logical_views_and_keywords(cli):
    (cli.folder / "mine.py").write_text("""
import ml_dtypes, numpy as np
def gemm(a, b, d, c, bias, scale_a, scale_b, alpha, beta, activation):
    assert (a.shape, b.shape, d.shape, c.shape) == ((2, 5, 256), (2, 256, 130), *[(2, 5, 130)] * 2)
    assert (a.dtype, d.dtype, a.strides[1]) == (ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, 1)
    assert (scale_a.shape, scale_b.shape, bias.shape) == ((2, 5, 2), (2, 2, 2), (130,))
    assert activation == "relu"
    left = a.astype("f4") * scale_a.repeat(128, 2)
    right = b.astype("f4") * scale_b.repeat(128, 1).repeat(128, 2)[..., :130]
    d[...] = np.maximum(alpha * (left @ right) + beta * c.astype("f4") + bias.astype("f4"), 0)
def bare(a, b, d):
    pass
""")
    problem = (
        "dtype=fp8_block shape=5x130x256 batch=2 layout=tn alpha=0.5 beta=2 epilogue=bias_relu"
    )
    ran = cli("hw=cpu", *problem.split(), "kernel=[mine.py,mine.py:bare]")
    assert statuses(ran) == {"numpy": "ok", "mine:gemm": "ok", "mine:bare": "unsupported"}, (
        ran.output
    )
    assert "scale_a" in ran.row("mine:bare")["reason"]


def test_a_declared_precision_is_allowed_and_shown(cli):
    rounds = "def gemm(a, b, d):\n    d[...] = (a.view('u4') >> 13 << 13).view('f4') @ b\n"
    (cli.folder / "silent.py").write_text(rounds)
    (cli.folder / "says.py").write_text('PRECISION = "tf32"\n' + rounds)
    (cli.folder / "worse.py").write_text('PRECISION = "tf32"\n' + rounds.replace("13", "16"))
    declares = 'const char* gemm_declared_precision(void) { return "input_bits=20"; }\n'
    (cli.folder / "plain.c").write_text(NAIVE + declares)
    ran = cli(*FP32, "kernel=[silent.py,says.py,worse.py,plain.c]")
    assert [(row["status"], row["precision"]) for row in ran.rows[1:]] == [
        ("wrong", None),
        ("ok", "11-bit inputs"),
        ("wrong", "11-bit inputs"),
        ("ok", "20-bit inputs"),
    ]
    assert cli(*FP32, "kernel=silent.py", "precision=tf32").row("silent")["status"] == "ok"


def test_the_fastest_right_variant_wins_is_cached_and_can_be_pinned(cli):
    (cli.folder / "mine.py").write_text(right := VARIANTS.replace('"idle", ', ""))
    cache = {"GEMM_PIPELINE_CACHE": str(cli.folder / "cache")}
    row = cli(*FP32, "kernel=mine.py", env=cache).row("mine")
    tried = {each["variant"]: each for each in row["candidates"]}
    assert (row["status"], row["variant"], tried["quick"]["outcome"]) == ("ok", "quick", "chosen")
    assert tried["slow"]["time_us"] >= 50_000 and tried["picky"]["outcome"] == "refused: not for me"

    cached = cli(*FP32, "kernel=mine.py", env=cache).row("mine")
    assert [(each["variant"], each["outcome"]) for each in cached["candidates"]] == [
        ("quick", "cached")
    ]
    (cli.folder / "mine.py").write_text(right + "# edited\n")
    assert len(cli(*FP32, "kernel=mine.py", env=cache).row("mine")["candidates"]) == 3

    assert cli(*FP32, "kernel=mine.py", "tune.search=first").row("mine")["variant"] == "slow"
    (cli.folder / "mine.py").write_text(VARIANTS)
    assert cli(*FP32, "kernel=mine.py").row("mine")["reason"].startswith("variant idle: ")
    assert cli(*FP32, "kernel=mine.py", "variant=idle").row("mine")["status"] == "wrong"


def test_the_torch_backend(cli):
    pytest.importorskip("torch")
    job = ("-m", "hw=cpu", "backend=torch", "shape=32x48x64")
    ran = cli(*job, "dtype=bf16,fp32", "batch=1,2", "beta=0,2")
    assert [row["status"] for row in ran.rows] == ["ok"] * 16
    assert [row["status"] for row in cli(*job, "dtype=int8,fp8").rows] == ["ok"] * 4


def test_dlpack_objects_share_their_memory():
    frame = np.arange(12, dtype=np.float32).reshape(3, 4)
    exported = DeviceArray(frame.ctypes.data, (4, 3), (1, 4), frame.dtype, (1, 0), stream=0)
    taken = np.from_dlpack(exported)
    assert np.shares_memory(taken, frame) and np.array_equal(taken, frame.T)


def test_a_named_function_is_judged_whatever_else_its_file_offers(cli):
    idle = "int idle(void) { return 0; }\n"
    listing = 'const char* gemm_variant_names(void) { return "gemm idle"; }\n'
    (cli.folder / "listed.c").write_text(NAIVE + idle + listing)
    (cli.folder / "full.c").write_text(FULL_ABI + idle)
    ran = cli(*FP32, "kernel=[listed.c:idle,full.c:idle]")
    assert statuses(ran) == {"numpy": "ok", "listed": "wrong", "full": "wrong"}, ran.output


def test_a_misspelt_declaration_fails_the_build(cli):
    (cli.folder / "typo.py").write_text('PRECISION = "tf33"\n' + VARIANTS)
    declares = 'const char* gemm_declared_precision(void) { return "tf33"; }\n'
    (cli.folder / "plain.c").write_text(NAIVE + declares)
    for row in cli(*FP32, "kernel=[typo.py,plain.c]").rows[1:]:
        assert row["status"] == "build_failed" and "'tf33' is unknown" in row["reason"]
    alone = cli(*FP32, "precision=tf32")
    assert alone.status == 2 and "only to kernel= files" in alone.stderr


def test_taking_a_variant_is_no_claim_to_an_epilogue(cli):
    (cli.folder / "mine.py").write_text(VARIANTS)
    row = cli(*FP32, "kernel=mine.py", "alpha=2").row("mine")
    assert row["status"] == "unsupported" and "alpha" in row["reason"]


def test_a_signal_without_a_name_costs_one_row(cli):
    (cli.folder / "mine.py").write_text(
        "import signal\ndef gemm(a, b, d):\n    signal.raise_signal(signal.SIGRTMIN + 3)\n"
    )
    assert statuses(cli(*FP32, "kernel=mine.py")) == {"numpy": "ok", "mine": "crashed"}


def test_a_merged_failure_still_leads_to_its_tensors(cli):
    (cli.folder / "mine.py").write_text("def gemm(a, b, d):\n    d[...] = 1\n")
    cli(*FP32, "kernel=mine.py", "out=node")
    merged = cli("stage=report", "merge=[node]", "out=fleet")
    assert any((merged.out / merged.row("mine")["kept_tensors"]).iterdir())
