"""No crash, hang, kill or full disk loses a sweep, and nothing stale is ever reported."""

import resource
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest
from waiting import wait_until

FATAL = Path(__file__).parent / "kernels" / "fatal.c"
HONEST = "def gemm(a, b, d):\n    d[...] = a.astype('f4') @ b.astype('f4')\n"

# Stalls on its third shape for as long as the file `stall` exists.
STALLS = """
import os, pathlib, time
def gemm(a, b, d):
    folder = pathlib.Path(__file__).parent
    while len(a) == 3 and (folder / "stall").exists():
        (folder / f"worker-{os.getpid()}").touch()
        time.sleep(0.05)
    d[...] = a.astype("f4") @ b.astype("f4")
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_fatal_kernel_costs_one_row(cli):
    (cli.folder / "raises.py").write_text("def gemm(a, b, d):\n    raise KeyError('my key')\n")
    (cli.folder / "quits.py").write_text("import sys\ndef gemm(a, b, d):\n    sys.exit(0)\n")
    (cli.folder / "typo.py").write_text("def gemm(a, b, d:\n")
    (cli.folder / "broken.c").write_text("int gemm(void) { return undeclared_name; }\n")
    expected = {
        "fatal:segfaults": ("crashed", "SIGSEGV"),
        "fatal:exits": ("crashed", "exited with status 0"),
        "fatal:aborts": ("crashed", "my own last words"),
        "fatal:returns_an_error": ("crashed", "returned 7"),
        "fatal:never_ends": ("timeout", "no end after 2 s"),
        "fatal:absent": ("build_failed", "no function named absent"),
        "raises": ("crashed", "KeyError: 'my key'"),
        "quits": ("crashed", "SystemExit"),
        "typo": ("build_failed", "SyntaxError"),
        "broken": ("build_failed", "broken.c:1:"),
    }
    files = [f"{FATAL}:{name[6:]}" for name in expected if name.startswith("fatal:")]
    files += ["raises.py", "quits.py", "typo.py", "broken.c"]
    ran = cli("hw=cpu", "shape=8x8x8", f"kernel=[{','.join(files)}]", "timeout_s=2")
    assert (ran.status, ran.row("numpy")["status"]) == (1, "ok")
    for name, (status, words) in expected.items():
        assert (ran.row(name)["status"], words in ran.row(name)["reason"]) == (status, True), name


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_resumes_and_leaves_no_worker(cli, blow):
    (cli.folder / "mine.py").write_text(STALLS)
    (cli.folder / "stall").touch()
    sweep = ("hw=cpu", "shape=1:4:+1x8x8", "kernel=mine.py", "out=o")
    process = cli.start(*sweep)
    wait_until(lambda: any(cli.folder.glob("worker-*")), limit_s=120)
    assert "Another run is using" in cli(*sweep).stderr
    process.send_signal(blow)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    worker = int(next(cli.folder.glob("worker-*")).name.removeprefix("worker-"))
    wait_until(lambda: not is_alive(worker), limit_s=120)

    before = cli("stage=report", "out=o").rows
    assert [row["m"] for row in before] == [1, 1, 2, 2]
    (cli.folder / "stall").unlink()
    after = cli(*sweep)
    assert (after.status, len(after.rows), after.rows[:4]) == (0, 8, before)


def test_a_full_disk_is_a_message_and_the_same_command_finishes(cli):
    sweep = ("hw=cpu", "shape=1:12:+1x8x8", "backend=numpy", "out=o")

    def limit_files():  # enough for a case's records, and not for results.jsonl
        resource.setrlimit(resource.RLIMIT_FSIZE, (16384, 16384))

    full = cli(*sweep, preexec_fn=limit_files)
    assert full.status == 2 and "disk space" in full.stderr and "Traceback" not in full.stderr
    records = {path: path.read_bytes() for path in full.out.rglob("run.json")}
    ran = cli(*sweep)
    assert (ran.status, len(ran.rows), len(records)) == (0, 12, 12)
    assert all(path.read_bytes() == content for path, content in records.items())
    assert not list(ran.out.rglob("*partial*"))


def test_a_damaged_record_is_measured_again(cli):
    sweep = ("hw=cpu", "shape=[4x4x4,8x8x8]", "backend=numpy", "out=o")
    kept, lost = cli(*sweep).rows
    next(cli.folder.glob(f"o/cases/{lost['case']}/*/run.json")).write_text('{"schema": 1, "id')
    again = cli(*sweep).rows
    assert again[0] == kept and again[1]["id"] != lost["id"] and again[1]["status"] == "ok"


def test_an_edited_import_or_header_is_never_answered_from_old_results(cli):
    (cli.folder / "mine.py").write_text("from factor import FACTOR\n" + HONEST[:-1] + " * FACTOR\n")
    example = (Path(__file__).parents[1] / "examples" / "naive.c").read_text()
    (cli.folder / "plain.c").write_text(
        '#include "factor.h"\n' + example.replace("= sum;", "= sum * FACTOR;")
    )
    for factor, status in ((1, "ok"), (2, "wrong"), (1, "ok")):
        (cli.folder / "factor.py").write_text(f"FACTOR = {factor}\n")
        (cli.folder / "factor.h").write_text(f"#define FACTOR {factor}\n")
        ran = cli("hw=cpu", "dtype=fp32", "shape=8x8x8", "kernel=[mine.py,plain.c]", "out=o")
        assert [row["status"] for row in ran.rows] == ["ok", status, status]


def test_changed_settings_are_measured_afresh_and_the_old_results_are_kept(cli):
    job = ("hw=cpu", "shape=8x8x8", "backend=numpy", "out=o")
    first = cli(*job, "timing.turns=3").rows
    second = cli(*job, "timing.turns=4")
    assert len(second.row("numpy")["samples_us"]) == 4
    (earlier,) = second.out.glob("earlier/*.jsonl")
    assert second.lines(earlier) == first == cli(*job, "timing.turns=3").rows


def test_runs_at_once_share_a_new_store_and_cache(cli):
    cache = {"GEMM_PIPELINE_CACHE": str(cli.folder / "cache")}
    example = Path(__file__).parents[1] / "examples" / "naive.c"
    job = (
        "hw=cpu",
        "dtype=fp32",
        "shape=8x8x8",
        f"kernel={example}",
        "tracking=mlflow",
        "out=null",
    )
    processes = [cli.start(*job, env=cache) for _ in range(4)]
    printed = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * 4, printed
    assert len(list(cli.folder.glob("outputs/*/*/results.jsonl"))) == 4
    with sqlite3.connect(cli.folder / "outputs" / "mlflow.db") as store:
        assert store.execute("select count(*) from runs").fetchone() == (4 * 3,)
    assert len(list(cli.folder.glob("cache/builds-*/*.so"))) == 1
