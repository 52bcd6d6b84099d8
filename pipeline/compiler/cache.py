"""Builds, cached by a hash of the compiler, its flags and the files that it read.

A build is `DIGEST.o`, `.so` or `.bin`. Beside it `DIGEST.json` holds its checksum and the
compiler's log. `HASH.reads.json` finds the digest for a source and flags without compiling.
"""

import json
import os
import platform
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash
from filelock import FileLock

from pipeline import KERNELS
from pipeline.compiler.cuda import cuda_toolchain
from pipeline.compiler.hip import hip_toolchain
from pipeline.compiler.host import c_toolchain, cpp_toolchain
from pipeline.compiler.reads import Reads, header_folders, linked_files, portable
from pipeline.compiler.running import run_compiler
from pipeline.compiler.sources import ABSENT, SETTLED_S, content_hash, joint_digest
from pipeline.compiler.toolchain import Toolchain
from pipeline.errors import BuildFailed, MachineFault
from pipeline.files import cache_folder, write_text
from pipeline.identity import short_hash

CACHE_VERSION = 2
KEPT_READS = 8  # different lists of headers for one source
ATTEMPTS = 4  # at compiling files that are being saved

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
    path = _folder() / f"{digest}.so"
    # Runs that start together wait for one build.
    with FileLock(path.with_suffix(".lock")):
        if _intact_log(path) is None:
            with TemporaryDirectory(dir=path.parent, prefix=".partial") as scratch:
                made = Path(scratch) / path.name
                command = [linker.program, *(str(each.path) for each in objects)]
                command += [*linker.link_flags, *flags, *linker.search_flags]
                _keep(made, path, run_compiler(command, made))
    return Built(path, digest, linker.version, "".join(each.log for each in objects))


def build_code_object(
    source: Path, arch: str, language: str | None = None, flags: Sequence[str] = ()
) -> Built:
    """Device code alone, for a driver to load."""
    toolchain = TOOLCHAINS[language or source.suffix](arch)
    return _compile(source, toolchain, [*toolchain.code_object_flags, *flags], ".bin")


def _compile(source: Path, toolchain: Toolchain, flags: Sequence[str], suffix: str) -> Built:
    return _Recipe(source.absolute(), toolchain, flags, suffix).build()


class _Recipe:
    """One source under one compiler and its flags, whatever the source holds at the moment."""

    def __init__(
        self, source: Path, toolchain: Toolchain, flags: Sequence[str], suffix: str
    ) -> None:
        self._source, self._toolchain, self._suffix = source, toolchain, suffix
        self._arguments = [*toolchain.compile_flags, *flags]
        every_flag = [*self._arguments, *toolchain.flags_from_environment]
        self._named = header_folders(every_flag)
        self._settings = [every_flag, toolchain.version]
        self._extras = [joint_digest([content_hash(each)]) for each in linked_files(every_flag)]
        if any(flag.endswith("=native") for flag in every_flag):  # hosts may share a home folder
            self._extras.append(platform.node())
        name = short_hash([portable([str(source)]), self._settings, self._extras])
        self._index = _folder() / f"{name}.reads.json"
        self._reads: list[Reads] = []
        self._digests: dict[str, str] = {}  # by the state of the reads

    def build(self) -> Built:
        with FileLock(self._index.with_suffix(".lock")):
            stored = _read_json(self._index)  # only now: whoever held the lock may have built it
            self._reads = [Reads(**each) for each in stored.get("reads", [])]
            self._digests = stored.get("digests", {})
            return self._cached() or self._compile()

    def _cached(self) -> Built | None:
        states = (reads.state(self._named) for reads in self._reads)
        builds = (self._built(self._digests[state]) for state in states if state in self._digests)
        return next(filter(None, builds), None)

    def _compile(self) -> Built:
        expected = [str(self._source), *(path for each in self._reads for path in each.paths)]
        for _ in range(ATTEMPTS):
            started, before = time.time(), {path: content_hash(path) for path in set(expected)}
            with TemporaryDirectory(dir=self._index.parent, prefix=".partial") as scratch:
                made = Path(scratch) / f"made{self._suffix}"
                reads, log = self._run(made)
                state, expected = reads.state(self._named), reads.paths
                after = {path: content_hash(path) for path in expected}
                if all(_held_still(path, before.get(path), after[path], started) for path in after):
                    contents = [joint_digest(after.values()), *self._extras]
                    digest = short_hash([contents, *self._settings])
                    return self._store(made, digest, log, reads, state)
        raise MachineFault(f"{self._source} or its headers kept changing while they were compiled.")

    def _run(self, made: Path) -> tuple[Reads, str]:
        toolchain, listing = self._toolchain, made.with_suffix(".d")
        command = [toolchain.program, *self._arguments, *toolchain.listing_flags(listing)]
        command += [f"-I{KERNELS}", str(self._source), *toolchain.unhashed_flags(self._arguments)]
        log = run_compiler(command, made)
        if not (made.exists() and listing.exists()):
            raise BuildFailed(f"{toolchain.program} wrote no object, or no list of what it read")
        listed = toolchain.listed_files(os.fsdecode(listing.read_bytes()))
        return Reads.of([str(self._source), *listed], toolchain, self._named), log

    def _store(self, made: Path, digest: str, log: str, reads: Reads, state: str) -> Built:
        path = _folder() / f"{digest}{self._suffix}"
        with FileLock(path.with_suffix(".lock")):  # a copy of the source has the same digest
            _keep(made, path, log)
        recent = [reads, *(each for each in self._reads if each != reads)][:KEPT_READS]
        index = {"reads": list(map(asdict, recent)), "digests": self._digests | {state: digest}}
        write_text(self._index, json.dumps(index))
        return Built(path, digest, self._toolchain.version, log)

    def _built(self, digest: str) -> Built | None:
        log = _intact_log(path := _folder() / f"{digest}{self._suffix}")
        return None if log is None else Built(path, digest, self._toolchain.version, log)


def _held_still(path: str, before: str | None, after: str, started: float) -> bool:
    """Whether the compiler saw what the file holds now. `before` is None if it was unexpected."""
    return after != ABSENT and (after == before or os.stat(path).st_ctime < started - SETTLED_S)


def _folder() -> Path:
    (folder := cache_folder() / f"builds-v{CACHE_VERSION}").mkdir(parents=True, exist_ok=True)
    return folder


def _keep(made: Path, path: Path, log: str) -> None:
    write_text(path.with_suffix(".json"), json.dumps({"checksum": _checksum(made), "log": log}))
    made.replace(path)


def _intact_log(path: Path) -> str | None:
    """None unless the build is there as it was made: a crash or a copy may have cut it off."""
    facts = _read_json(path.with_suffix(".json"))
    return facts["log"] if path.exists() and facts.get("checksum") == _checksum(path) else None


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is absent or cut off."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}
