"""What a build needs to know of a compiler."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import MachineFault, Unsupported

SYSTEM_FOLDERS = ("/usr/include", "/usr/lib", "/usr/lib64")


class NoCompiler(Unsupported):
    """Another machine may have it."""


@dataclass(frozen=True)
class Toolchain:
    program: str
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    code_object_flags: tuple[str, ...] = ()  # for device code alone, as a driver loads it
    search_flags: tuple[str, ...] = ()  # this machine's paths, which are no part of a build's hash
    gcc_flags: tuple[str, ...] = ()  # for gcc, which nvcc calls unless told to call clang
    own_folders: tuple[str, ...] = SYSTEM_FOLDERS  # of the headers that come with the compiler
    variables: tuple[str, ...] = ()  # of the environment, from which it takes further flags

    @property
    def version(self) -> str:
        return _version(self.program)

    def unhashed_flags(self, flags: Sequence[str]) -> list[str]:
        """To follow these `flags`."""
        calls_clang = any("clang" in flag for flag in (*flags, *self.flags_from_environment))
        return [*self.search_flags, *([] if calls_clang else self.gcc_flags)]

    def listing_flags(self, listing: Path) -> list[str]:
        """These have the compiler list the files that it reads."""
        return ["-MD", "-MF", str(listing), "-MT", "built"]

    def listed_files(self, listing: str) -> list[str]:
        """The listing is a rule for make."""
        words = re.findall(r"(?:\\ |\S)+", listing.partition(":")[2].replace("\\\n", " "))
        return [re.sub(r"\\([ #:])|\$(\$)", r"\1\2", word) for word in words]

    @property
    def flags_from_environment(self) -> list[str]:
        return [flag for name in self.variables for flag in os.environ.get(name, "").split()]


@functools.cache
def _version(program: str) -> str:
    done = subprocess.run([program, "--version"], capture_output=True, text=True)
    if done.returncode < 0:
        raise MachineFault(f"{program} --version was ended by signal {-done.returncode}.")
    lines = done.stdout.splitlines() or [program]
    return next((line for line in lines if "release" in line), lines[0]).strip()


def find_program(candidates: list[str | None], missing: str) -> str:
    """The first of these names or paths that can be run. Raises NoCompiler(missing)."""
    for candidate in filter(None, candidates):
        if path := shutil.which(candidate):
            return path
    raise NoCompiler(missing)
