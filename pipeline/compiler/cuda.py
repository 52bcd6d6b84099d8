"""nvcc, and NVIDIA's libraries, from the [cuda] extra or from an installed toolkit."""

import ctypes
import os
from pathlib import Path
from types import ModuleType

from pipeline.compiler.host import OWN_STATICS
from pipeline.compiler.toolchain import SYSTEM_FOLDERS, Toolchain, find_program
from pipeline.errors import Unsupported, UsageError

INSTALL_HINT = "install the [cuda] extra (in a checkout: pip install '.[cuda]')"


def _pathfinder() -> ModuleType:
    try:
        from cuda import pathfinder
    except ImportError as error:
        raise UsageError(f"An NVIDIA GPU needs the CUDA pieces: {INSTALL_HINT}.") from error
    return pathfinder


def cuda_toolchain(arch: str) -> Toolchain:
    pathfinder = _pathfinder()
    chosen = os.environ.get("NVCC")
    program = find_program(
        [chosen] if chosen else [pathfinder.find_nvidia_binary_utility("nvcc"), "nvcc"],
        f"nvcc was not found: {INSTALL_HINT}, or set NVCC",
    )
    # The -arch shorthand adds a pass for plain sm_90, which rejects wgmma.
    target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    headers = pathfinder.find_nvidia_header_directory("cublas")
    homes = {Path(program).parents[1], Path(program).resolve().parents[1]}
    toolkit = [str(home / part) for home in homes for part in ("include", "targets")]
    return Toolchain(
        program,
        compile_flags=("-O3", "-std=c++17", target, "-Xcompiler=-fPIC", "-Xptxas=-v"),
        link_flags=("-shared", target),
        code_object_flags=("-cubin",),
        # pip's toolkit keeps its libraries in lib/, where nvcc does not look.
        search_flags=(f"-I{headers}", f"-L{headers}/../lib") if headers else (),
        gcc_flags=(f"-Xcompiler={OWN_STATICS}",),
        own_folders=(*SYSTEM_FOLDERS, *toolkit, *([headers] if headers else [])),
        variables=("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"),
    )


def preload(name: str) -> None:
    """Make a vendor library's symbols visible to the kernels loaded after it."""
    pathfinder = _pathfinder()
    try:
        ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path, ctypes.RTLD_GLOBAL)
    except pathfinder.DynamicLibNotFoundError as error:
        raise Unsupported(f"the {name} library was not found: {INSTALL_HINT}") from error
