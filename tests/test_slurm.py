"""Sweeps through Hydra's submitit launcher, on the Slurm that .ci/with-slurm starts."""

import os
import shutil
import subprocess
import time

import pytest

pytestmark = pytest.mark.skipif(
    "GEMM_PIPELINE_TEST_SLURM" not in os.environ, reason="run it under .ci/with-slurm"
)

ON_SLURM = ("-m", "hydra/launcher=submitit_slurm", "hw=cpu", "shape=32x32x32")

WAITS_ON_FP16 = """
import os, pathlib, time
def gemm(a, b, d):
    folder = pathlib.Path(__file__).parent
    if a.dtype == "float16" and not (folder / "job").exists():
        (folder / "job.new").write_text(os.environ["SLURM_JOB_ID"])
        (folder / "job.new").rename(folder / "job")
        time.sleep(600)
    d[...] = a.astype("f4") @ b.astype("f4")
"""

# Slurm shows root every partition, so this asks as a user would be answered.
AWAY_AT_FIRST = """#!/bin/sh
if [ ! -e asked ]; then
    touch asked
    echo "slurm_load_jobs error: Unable to contact slurm controller (connect failure)" >&2
    exit 1
fi
exec setpriv --reuid=65534 --regid=65534 --clear-groups {squeue} "$@"
"""


def test_a_killed_job_costs_its_own_cases_and_the_same_command_finishes_them(cli):
    (cli.folder / "mine.py").write_text(WAITS_ON_FP16)
    sweep = (*ON_SLURM, "dtype=fp16,bf16,fp32", "kernel=mine.py", "out=o")
    process = cli.start(*sweep)
    deadline = time.monotonic() + 180
    while not (cli.folder / "job").exists():
        assert time.monotonic() < deadline and process.poll() is None, process.stdout.read()
        time.sleep(0.2)
    subprocess.run(
        ["scancel", "--full", "--signal=KILL", (cli.folder / "job").read_text()], check=True
    )
    printed = process.communicate(timeout=180)[0]
    assert process.returncode == 1, printed
    before = cli("stage=report", "out=o").rows
    assert sorted(row["dtype"] for row in before) == ["bf16", "bf16", "fp32", "fp32"]

    after = cli(*sweep)
    assert after.status == 0, after.output
    assert [row["status"] for row in after.rows] == ["ok"] * 6
    assert all(row in after.rows for row in before)


def test_a_controller_that_is_away_or_a_filter_on_the_queue_ends_no_wait(cli):
    (cli.folder / "squeue").write_text(AWAY_AT_FIRST.format(squeue=shutil.which("squeue")))
    (cli.folder / "squeue").chmod(0o755)
    (cli.folder / "pipeline.py").write_text("raise SystemExit('a script of the user')")
    changes = {"PATH": f"{cli.folder}:{os.environ['PATH']}", "SQUEUE_PARTITION": "another"}
    (python, *rest), _ = cli.command(*ON_SLURM, "backend=numpy", "hydra.launcher.partition=hidden")
    options = {"cwd": cli.folder, "env": cli.environment(changes), "text": True}
    done = subprocess.run([python, "-P", *rest], capture_output=True, timeout=300, **options)
    assert (done.returncode, done.stderr.count("Unable to contact")) == (0, 1), done.stderr


def test_each_job_of_a_burn_in_adds_to_its_devices_verdict(cli):
    ran = cli(*ON_SLURM, "backend=numpy", "soak=0.1s", "repeat=1,2")
    assert [row["mismatches"] for row in ran.rows] == [0, 0], ran.output
    assert ran.stdout.count("localhost:cpu (") == 1


def test_a_job_that_finds_no_gpu_says_so(cli):
    ran = cli("-m", "hydra/launcher=submitit_slurm", "hw=mi300x", "shape=32x32x32")
    assert ran.status == 2 and "No AMD GPU was found" in ran.output


def test_a_submission_that_slurm_refuses_is_a_short_error(cli):
    ran = cli(*ON_SLURM, "hydra.launcher.partition=absent")
    assert ran.status == 2 and "partition" in ran.stderr and "Traceback" not in ran.output
