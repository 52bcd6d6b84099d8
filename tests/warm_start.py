"""Runs the command in a fresh fork of a process that has only imported it, which saves a second."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["pipeline.cli.main", "pipeline.reporting.export", "rich.progress"])


def run_warm(command, cwd, env, timeout):
    """As subprocess.run, for `python -m pipeline` and its arguments."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _forks.Process(target=_main, args=(command[3:], cwd, env, outputs))
        process.start()
        process.join(timeout)
        if process.exitcode is None:
            process.kill()
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, outputs))


def _main(arguments, cwd, env, outputs):
    from pipeline.__main__ import main

    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    sys.path.insert(0, str(cwd))
    sys.exit(main())
