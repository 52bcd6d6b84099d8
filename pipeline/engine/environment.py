"""What a measurement depends on besides its settings."""

import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from pipeline import DATA_ROOT, KERNELS, PACKAGE, __version__
from pipeline.devices.cpu import processor_name
from pipeline.identity import short_hash
from pipeline.records.device import DeviceInfo

PACKAGES = ("numpy", "ml_dtypes", "numba", "numba-cuda", "nvidia-cublas", "torch", "triton")
VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS", "NUMBA_ENABLE_CUDASIM")
MEASURING_CODE = ("backends", "devices", "engine", "numerics", "problem")


def environment(device: DeviceInfo | None) -> dict[str, str]:
    facts = dict(_software())
    if device:
        facts |= {"device": device.name, "arch": device.arch, "cores": str(device.cores)}
        facts |= device.versions
        if device.kind != "cpu":
            facts |= {"pci_address": device.id, "max_clock_mhz": str(device.max_clock_mhz)}
    return facts


def fingerprint(device: DeviceInfo | None, parts: object) -> str:
    """Changes when a stored result could no longer be trusted to repeat."""
    facts = environment(device)
    for name in ("commit", "pci_address"):  # a doc edit, or a twin GPU after requeueing
        facts.pop(name, None)
    return short_hash([facts, _code_digest(), parts])


@functools.cache
def commit_of(file: str | None) -> str | None:
    """Of the repository that a user's kernel lies in, so that a history can name it."""
    if not (file and shutil.which("git")):
        return None
    command = ["git", "-C", str(Path(file).parent), "rev-parse", "--verify", "--short=12", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@functools.cache
def _software() -> dict[str, str]:
    facts = {
        "gemm_pipeline": __version__,
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()}",
        "cpu": processor_name(),
    }
    for name in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    if (DATA_ROOT / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(DATA_ROOT), "describe", "--always", "--dirty", "--abbrev=12"]
        facts["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return facts | {name: os.environ[name] for name in VARIABLES if name in os.environ}


@functools.cache
def _code_digest() -> str:
    folders = [
        *(PACKAGE / name for name in MEASURING_CODE),
        KERNELS / "python",
        KERNELS / "harness",
    ]
    files = sorted(
        path for folder in folders for path in folder.rglob("[!.]*.*") if _is_source(path)
    )
    return short_hash([path.read_text(encoding="utf-8") for path in files])


def _is_source(path: Path) -> bool:
    return path.is_file() and "__pycache__" not in path.parts
