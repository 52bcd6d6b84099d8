"""Designs to machine code, cached on disk. It needs no GPU.

Each design is compiled in a process of its own, so the caller never imports numba.cuda.
"""

import functools
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from pipeline.kernels.python.numba_mma.design import (
    Design,
    Packing,
)

from pipeline.compiler.cuda import INSTALL_HINT, cuda_toolchain
from pipeline.compiler.running import run_compiler
from pipeline.errors import BuildFailed, Unsupported
from pipeline.files import cache_folder
from pipeline.identity import short_hash

CACHE_VERSION = 1


@functools.cache
def numba_versions() -> str:
    try:
        return f"numba {version('numba')}, numba-cuda {version('numba-cuda')}"
    except PackageNotFoundError as error:
        raise Unsupported(f"numba-cuda is not installed: {INSTALL_HINT}") from error


def compile_all(designs: Iterable[Design | Packing], capability: int) -> list[Path]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda design: compiled(design, capability), dict.fromkeys(designs)))


def compiled(design: Design | Packing, capability: int) -> Path:
    """A .cubin file. Beside it are its .ptx, and a .log with its use of registers."""
    nvcc = cuda_toolchain(f"sm_{capability}")
    sources = [path.read_text() for path in sorted(Path(__file__).parent.glob("*.py"))]
    name = short_hash([repr(design), capability, sources, numba_versions(), nvcc.version])
    (folder := cache_folder() / f"numba-mma-v{CACHE_VERSION}").mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.cubin"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            (ptx := path.with_suffix(".ptx")).write_bytes(_ptx_from_child(design, capability))
            with TemporaryDirectory(dir=folder, prefix=".partial") as scratch:
                made = Path(scratch) / path.name
                command = [nvcc.program, "-cubin", f"-arch=sm_{capability}", "-Xptxas=-v", str(ptx)]
                path.with_suffix(".log").write_text(run_compiler(command, made))
                made.replace(path)
    return path


def _ptx_from_child(design: Design | Packing, capability: int) -> bytes:
    done = subprocess.run(
        [sys.executable, "-P", "-m", str(__package__)],
        input=pickle.dumps((design, capability)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_ENABLE_CUDASIM": "0"},
        capture_output=True,
    )
    if done.returncode:
        raise BuildFailed(done.stderr.decode(errors="replace"))
    return done.stdout
