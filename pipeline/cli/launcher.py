"""Running a planned sweep through a Hydra launcher, such as submitit's for Slurm.

Every launched job reads its own part from the manifest in the shared folder, and writes the same
records as a local one. The launching process then reports them all.
"""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from rich.console import Console

from pipeline import DATA_ROOT, PACKAGE
from pipeline.cli.composer import CONFIG_MODULE
from pipeline.engine.process.supervisor import Workers, python_command
from pipeline.errors import UsageError
from pipeline.records.folder import read_manifest
from pipeline.reporting.reproduce import quoted
from pipeline.stages.execution import Execution
from pipeline.stages.preflight import check_jobs

POLL_S = 1
REFUSAL_FILE = "refused.txt"


def launch(launcher: str, overrides: list[str], out: Path, stage: str, jobs: int) -> list[str]:
    """Returns once no job is queued or running, with what the jobs that could not start said."""
    name = f"gemm-{uuid.uuid4().hex[:8]}"
    folder, on_slurm = out / "launches" / name, launcher == "submitit_slurm"
    folder.mkdir(parents=True)
    overrides = [*overrides, f"out={quoted(str(out))}", f"stage={stage}", f"+job=range({jobs})"]
    overrides += [f"hydra.sweep.dir={quoted(str(folder))}", "hydra.output_subdir=null"]
    overrides += [f"hydra.launcher.name={name}"] if on_slurm else []
    with (folder / "launcher.log").open("w") as log:
        command = [*python_command(__name__), "--multirun", *overrides]
        process = subprocess.Popen(command, stdout=log, stderr=log, env=_job_environment())
    try:
        # The launcher itself gives up at the first failed job, and without Slurm's accounting it
        # waits for ever on a killed one. So the queue decides.
        if on_slurm:
            _wait_for_slurm(process, folder, name)
        else:
            process.wait()
    except KeyboardInterrupt:
        if on_slurm and _ask_slurm("scancel", "--name", name).returncode:
            _warn(f"The jobs could not be cancelled, and may still run. Try: scancel --name {name}")
        raise
    finally:
        process.kill()
    if process.wait() > 0 and not any(path.name.isdigit() for path in folder.iterdir()):
        last = (folder / "launcher.log").read_text(errors="replace").strip().splitlines()[-6:]
        causes = [line for line in last if line and "HYDRA_FULL_ERROR" not in line]
        raise UsageError(f"{launcher} started no job: {causes[-1]} (see {folder}/launcher.log)")
    return sorted({path.read_text() for path in folder.glob(f"*/{REFUSAL_FILE}")})


def _job_environment() -> dict[str, str]:
    """Jobs start with `python -m`, and must find this package whatever the working folder holds."""
    checkout = str(DATA_ROOT) if DATA_ROOT != PACKAGE else None
    path = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONSAFEPATH": "1", "PYTHONPATH": path}


def _wait_for_slurm(launcher: "subprocess.Popen[bytes]", folder: Path, name: str) -> None:
    def is_submitted() -> bool:
        return any(folder.glob(".submitit/*/*_submission.sh"))

    while launcher.poll() is None and not is_submitted():
        time.sleep(POLL_S / 5)
    is_answering = True
    while True:
        # Without --all it leaves out the jobs of hidden partitions.
        queue = _ask_slurm("squeue", "--noheader", "--all", "--name", name)
        if queue.returncode == 0 and not queue.stdout.strip():
            return
        # No answer says nothing about the jobs, but the launcher ends well once all have.
        if queue.returncode and (launcher.poll() == 0 or not is_submitted()):
            return
        if queue.returncode and is_answering:
            _warn(f"Waiting for the jobs, although Slurm does not answer: {queue.stderr.strip()}")
        is_answering = queue.returncode == 0
        time.sleep(POLL_S)


def _ask_slurm(*command: str) -> "subprocess.CompletedProcess[str]":
    """Without the user's default filters, such as SQUEUE_PARTITION, which could hide our jobs."""
    filters = ("SQUEUE_", "SCANCEL_")
    plain = {name: value for name, value in os.environ.items() if not name.startswith(filters)}
    try:
        return subprocess.run(command, capture_output=True, errors="replace", env=plain)
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _warn(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run_job(config: DictConfig) -> None:
    out = Path(config.out)
    manifest = read_manifest(out)
    assert manifest
    jobs = [manifest.jobs[config.job]]
    try:
        with Workers() as workers:
            check_jobs(jobs, config.stage, workers)
            Execution(out, config.stage, workers, Console(stderr=True)).execute(jobs)
    except UsageError as error:
        folder = Path(HydraConfig.get().runtime.output_dir)
        (folder / REFUSAL_FILE).write_text(f"A job on {os.uname().nodename} stopped: {error}")
        print(error, file=sys.stderr)


def main() -> None:
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(run_job)()
