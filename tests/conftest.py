"""Fixtures that run the product as a user does, and the rule that skips GPU tests."""

import ctypes
import functools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from warm_start import run_warm

ROOT = Path(__file__).parents[1]

# Enough samples for an interval, and no more: tests never judge speed.
QUICK_TIMING = "timing.turns=3"

# Or every run with the default backends would import torch. A test can still name it.
os.environ["GEMM_PIPELINE_SKIP_TORCH"] = "1"


@dataclass
class Ran:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def output(self):
        return self.stdout + self.stderr

    def lines(self, name):
        assert (self.out / name).exists(), self.output
        return [json.loads(line) for line in (self.out / name).read_text().splitlines()]

    @functools.cached_property
    def rows(self):
        return self.lines("results.jsonl")

    @functools.cached_property
    def cases(self):
        return self.lines("cases.jsonl")

    def row(self, backend):
        (found,) = (row for row in self.rows if row["backend"] == backend)
        return found


class Cli:
    """`cli("hw=cpu", ...)` runs `python -m pipeline` in a scratch folder, with tracking off, few
    turns and a fresh `out=`, unless the arguments say otherwise."""

    def __init__(self, folder):
        self.folder, self._runs = folder, 0

    def command(self, *arguments):
        given = dict(each.partition("=")[::2] for each in map(str, arguments))
        self._runs += 1
        out = self.folder / given.get("out", f"run{self._runs}")
        defaults = {"out": out, "tracking": "off"}
        extra = [f"{key}={value}" for key, value in defaults.items() if key not in given]
        sets_timing = any(key.startswith(("timing", "+experiment", "stage")) for key in given)
        extra += [] if sets_timing else [QUICK_TIMING]
        return [sys.executable, "-m", "pipeline", *map(str, arguments), *extra], out

    def environment(self, changes=None):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "COLUMNS": "200"}
        environment.pop("MLFLOW_TRACKING_URI", None)
        return environment | (changes or {})

    def __call__(self, *arguments, env=None, timeout=900, **options):
        command, out = self.command(*arguments)
        where = {"cwd": self.folder, "env": self.environment(env), "timeout": timeout}
        if env or options:  # these may matter from the process's very start
            done = subprocess.run(command, capture_output=True, text=True, **where, **options)
        else:
            done = run_warm(command, **where)
        return Ran(done.returncode, done.stdout, done.stderr, out)

    def start(self, *arguments, env=None):
        return subprocess.Popen(
            self.command(*arguments)[0],
            cwd=self.folder,
            env=self.environment(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture(scope="module")
def module_cli(tmp_path_factory):
    """For a run that several tests look at."""
    return Cli(tmp_path_factory.mktemp("shared"))


@functools.cache
def why_no_gpu():
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "needs an NVIDIA GPU, and no driver is installed"
    return f"needs an NVIDIA GPU, and the driver finds none (error {status})" if status else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())
