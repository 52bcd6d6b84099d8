"""Builds, cached by a hash of sources, flags and compiler."""

import os
import platform
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline import KERNELS
from pipeline.compiler.cuda import cuda_toolchain
from pipeline.compiler.hip import hip_toolchain
from pipeline.compiler.host import c_toolchain, cpp_toolchain
from pipeline.compiler.sources import source_digest
from pipeline.compiler.toolchain import Toolchain
from pipeline.errors import BuildFailed
from pipeline.files import cache_folder, replacing, write_text
from pipeline.identity import short_hash

CACHE_VERSION = 1
COMPILE_TIMEOUT_S = 1800

# By file suffix. A library is linked by the last of these that its sources use.
TOOLCHAINS: dict[str, Callable[[str], Toolchain]] = {
    ".c": c_toolchain,
    ".cpp": cpp_toolchain,
    ".cu": cuda_toolchain,
    ".hip": hip_toolchain,
}


@dataclass(frozen=True)
class Built:
    path: Path
    digest: str
    compiler: str
    log: str  # what the compiler printed, such as register use


def build_library(
    sources: Sequence[Path], arch: str, flags: Sequence[str] = (), language: str | None = None
) -> Built:
    """`language`, a key of TOOLCHAINS, overrides suffixes. Raises BuildFailed or Unsupported."""

    def compile_one(source: Path) -> Built:
        return _compile(source, TOOLCHAINS[language or source.suffix](arch), ["-c", *flags], ".o")

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    last = language or max((source.suffix for source in sources), key=list(TOOLCHAINS).index)
    linker = TOOLCHAINS[last](arch)
    digest = short_hash([[each.digest for each in objects], linker.link_flags, linker.version])
    inputs = [str(each.path) for each in objects]
    path, _ = _produce(f"{digest}.so", linker, [*inputs, *linker.link_flags, *flags])
    return Built(path, digest, linker.version, "".join(each.log for each in objects))


def build_code_object(source: Path, arch: str, language: str | None = None) -> Built:
    """Device code alone, for a driver to load."""
    toolchain = TOOLCHAINS[language or source.suffix](arch)
    return _compile(source, toolchain, toolchain.code_object_flags, ".bin")


def _compile(source: Path, toolchain: Toolchain, flags: Sequence[str], suffix: str) -> Built:
    arguments = [*toolchain.compile_flags, *flags]
    # Flags can name header folders, and files such as a forced include or a static library.
    named = [Path(flag.removeprefix("-I")) for flag in flags]
    search = [KERNELS, *filter(os.path.isdir, named)]
    contents = [source_digest(file, search) for file in (source, *filter(os.path.isfile, named))]
    if any(flag.endswith("=native") for flag in flags):  # hosts may share a home folder
        contents.append(platform.node())
    digest = short_hash([contents, arguments, toolchain.version])
    path, log = _produce(digest + suffix, toolchain, [*arguments, f"-I{KERNELS}", str(source)])
    return Built(path, digest, toolchain.version, log)


def _produce(name: str, toolchain: Toolchain, arguments: list[str]) -> tuple[Path, str]:
    path = cache_folder() / f"builds-v{CACHE_VERSION}" / name
    log = path.with_suffix(".log")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Runs that start together wait for one build; the rename keeps a killed one from being used.
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and log.exists()):
            with replacing(path) as scratch:
                command = [toolchain.program, *arguments, *toolchain.search_flags]
                write_text(log, _run([*command, "-o", str(scratch)]))
    return path, log.read_text(encoding="utf-8")


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=COMPILE_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired as error:
        raise BuildFailed(f"the compiler did not finish in {COMPILE_TIMEOUT_S} s") from error
    if done.returncode:
        raise BuildFailed(done.stdout.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout
