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
    overrides += [f"hydra.launcher.name={name}"] * on_slurm
    with (folder / "launcher.log").open("w") as log:
        command = [*python_command(__name__), "--multirun", *overrides]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        # The launcher itself gives up at the first failed job, and without Slurm's accounting it
        # waits for ever on a killed one. So the queue decides.
        if on_slurm:
            while process.poll() is None and not any(folder.glob(".submitit/*/*_submission.sh")):
                time.sleep(POLL_S / 5)
            while _is_queued(name):
                time.sleep(POLL_S)
        else:
            process.wait()
    except KeyboardInterrupt:
        if on_slurm:
            subprocess.run(["scancel", "--name", name])
        raise
    finally:
        process.kill()
    if process.wait() > 0 and not any(path.name.isdigit() for path in folder.iterdir()):
        last = (folder / "launcher.log").read_text(errors="replace").strip().splitlines()[-6:]
        causes = [line for line in last if line and "HYDRA_FULL_ERROR" not in line]
        raise UsageError(f"{launcher} started no job: {causes[-1]} (see {folder}/launcher.log)")
    return sorted({path.read_text() for path in folder.glob(f"*/{REFUSAL_FILE}")})


def _is_queued(name: str) -> bool:
    try:
        queue = subprocess.run(["squeue", "--noheader", "--name", name], capture_output=True)
    except FileNotFoundError:
        return False
    # A busy controller may fail to answer, which says nothing about the jobs.
    return bool(queue.stdout.strip()) or b"timed out" in queue.stderr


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
        (folder / REFUSAL_FILE).write_text(f"A job on {os.uname().nodename} could not run: {error}")
        print(error, file=sys.stderr)


def main() -> None:
    hydra.main(f"pkg://{CONFIG_MODULE}", "config", version_base="1.3")(run_job)()
