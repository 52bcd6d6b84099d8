"""A fault of the machine leaves a case unfinished, blames no kernel, and replaces no result."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from waiting import wait_until

import pipeline

NAIVE = Path(__file__).parents[1] / "examples" / "naive.c"
SWEEP = ("hw=cpu", "dtype=fp32", "out=o")
HONEST = "def gemm(a, b, d):\n    d[...] = a @ b\n"

# While the file `trouble` exists, its text runs in place of the judge's product for M = 2.
TROUBLES_THE_JUDGE = """
import os, pathlib
from pipeline.engine.checking import judge
def check(inputs, *rest, check=judge.check):
    if inputs.problem.m == 2 and os.path.exists("trouble"):
        exec(pathlib.Path("trouble").read_text())
    return check(inputs, *rest)
judge.check = check
"""


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [("bytearray(1 << 60)", "ran out of memory"), ("os.kill(os.getpid(), 9)", "SIGKILL")],
)
def test_a_judge_without_memory_leaves_its_case_for_later(cli, trouble, cause):
    (cli.folder / "mine.py").write_text(TROUBLES_THE_JUDGE + HONEST)
    (cli.folder / "trouble").write_text(trouble)
    command = (*SWEEP, "shape=1:3:+1x4x4", "kernel=mine.py")
    ran = cli(*command)
    assert (ran.status, [row["m"] for row in ran.rows]) == (2, [1, 1, 3, 3]), ran.output
    assert cause in ran.stderr and "Traceback" not in ran.stderr
    assert cause in (ran.out / "report.md").read_text()
    kept = ran.rows
    (cli.folder / "trouble").unlink()
    ran = cli(*command)
    assert (ran.status, [row for row in ran.rows if row["m"] != 2]) == (0, kept)
    assert cause not in (ran.out / "report.md").read_text()


def test_a_kernel_that_wrecks_the_judge_costs_its_own_row(cli):
    (cli.folder / "wrecks.py").write_text(TROUBLES_THE_JUDGE + HONEST)
    (cli.folder / "honest.py").write_text(HONEST)
    (cli.folder / "trouble").write_text("os.abort()")
    ran = cli(*SWEEP, "shape=2x4x4", "kernel=[wrecks.py,honest.py]")
    assert [row["status"] for row in ran.rows] == ["ok", "crashed", "ok"], ran.output


def test_a_kernel_that_met_no_memory_is_tried_again_and_replaces_nothing(cli):
    for name, blow in ("greedy", "bytearray(1 << 60)"), ("killed", "os.kill(os.getpid(), 9)"):
        lines = f"import os\ndef gemm(a, b, d):\n    os.path.exists('{name}') and {blow}\n"
        (cli.folder / f"{name}.py").write_text(lines + "    d[...] = a @ b\n")
    command = (*SWEEP, "shape=4x4x4", "kernel=[greedy.py,killed.py]")
    (cli.folder / "greedy").touch()
    first = cli(*command).rows
    assert [row["status"] for row in first] == ["ok", "crashed", "ok"]
    (cli.folder / "greedy").rename(cli.folder / "killed")
    ran = cli(*command)
    assert (ran.status, ran.rows) == (2, first) and "SIGKILL" in ran.stderr
    (cli.folder / "killed").unlink()
    assert [row["status"] for row in cli(*command).rows] == ["ok"] * 3


def test_a_suspended_job_is_no_timeout(cli):
    waits = (
        "    open('waiting', 'w').close()\n    while not os.path.exists('go'): time.sleep(0.01)\n"
    )
    (cli.folder / "mine.py").write_text("import os, time\n" + HONEST + waits)
    process = cli.start(*SWEEP, "shape=4x4x4", "kernel=mine.py", "timeout_s=2")
    wait_until((cli.folder / "waiting").exists, limit_s=120)
    supervisor = psutil.Process(process.pid)
    (worker,) = supervisor.children()
    for each in worker, supervisor:
        each.suspend()
    for each in supervisor, worker:  # first both stand still, and then the worker alone
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2.5)
        (cli.folder / "go").touch()
        each.resume()
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == 0, printed


def test_a_timeout_ends_what_the_kernel_started(cli):
    starts = "subprocess.run('echo $$ > child; exec sleep 600', shell=True, process_group=0)"
    (cli.folder / "mine.py").write_text(f"import subprocess\ndef gemm(a, b, d):\n    {starts}\n")
    ran = cli(*SWEEP, "shape=4x4x4", "kernel=mine.py", "timeout_s=1")
    child = int((cli.folder / "child").read_text())
    assert ran.row("mine")["status"] == "timeout"
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("at_import", [True, False])
def test_a_full_disk_under_a_kernels_own_compiler_is_no_crash(tmp_path, at_import):
    builds = "subprocess.run('echo >/dev/full', shell=True, executable='bash', **CHECKED)\n"
    text = "import subprocess\nCHECKED = dict(check=True, capture_output=True)\n"
    text += builds + HONEST if at_import else f"{HONEST}    {builds}"
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(OSError, match="No space left"):
        pipeline.check(tmp_path / "mine.py", hw="cpu", dtype="fp32", shape="4x4x4")


def test_a_compiler_that_cannot_work_replaces_no_result(cli):
    full = cli.folder / "full-cc"
    full.write_text('#!/bin/sh\nulimit -f 0\nexec cc "$@"\n')
    full.chmod(0o755)
    command = (*SWEEP, "shape=4x4x4", f"kernel={NAIVE}")
    finished = cli(*command).rows
    for compiler, cause in (full, "disk space"), ("absent-cc", "no C compiler"):
        ran = cli(*command, env={"CC": str(compiler), "GEMM_PIPELINE_CACHE": "new-cache"})
        assert (ran.status, cause in ran.stderr, ran.rows) == (2, True, finished), ran.output


@pytest.mark.parametrize("importing", ["hydra", "numpy"])
def test_ctrl_c_at_start_up_prints_no_traceback(cli, importing):
    script = f"""
import os, runpy, sys
sys.addaudithook(
    lambda event, given: event == "import" and given[0].startswith("{importing}.")
    and os.kill(os.getpid(), {int(signal.SIGINT)})
)
runpy.run_module("pipeline", run_name="__main__")
"""
    command = [sys.executable, "-c", script, *SWEEP]
    done = subprocess.run(command, cwd=cli.folder, env=cli.environment(), capture_output=True)
    assert (done.returncode, done.stderr, os.listdir(cli.folder)) == (130, b"Interrupted.\n", [])
