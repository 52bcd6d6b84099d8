"""The files that a compiler read, and whether it would read the same again."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline import DATA_ROOT, KERNELS
from pipeline.compiler.sources import content_hash
from pipeline.compiler.toolchain import Toolchain
from pipeline.files import cache_folder
from pipeline.identity import short_hash

HEADER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
HEADER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter", "--include-path")
DEEPEST_INCLUDE = 4  # folders in the name of a header, as in <a/b/c/d.h>
_ASKED_FOR = re.compile(rb'(?:__has_include\s*\(\s*|\.incbin\s+\\?)["<]([^">\n\\]+)')


@dataclass(frozen=True)
class Reads:
    """Paths are portable, so that a cache serves a checkout elsewhere."""

    files: list[str]  # the source, and the headers that are not the compiler's own
    other_names: list[str]  # the compiler's own headers, and files that the source asked after

    @classmethod
    def of(cls, listed: list[str], toolchain: Toolchain, named: list[str]) -> "Reads":
        ours, theirs = (
            tuple(os.path.join(os.path.normpath(folder), "") for folder in folders)
            for folders in (named, toolchain.own_folders)
        )
        files: list[str] = []
        others = []
        for path in dict.fromkeys(os.path.join(os.getcwd(), each) for each in listed):
            plain = os.path.normpath(path)
            if files and plain.startswith(theirs) and not plain.startswith(ours):
                others.append(plain)
            else:
                files.append(path)
        for path in list(files):
            for name in map(os.fsdecode, _ASKED_FOR.findall(Path(path).read_bytes())):
                others.append(name)
                places = (os.path.join(at, name) for at in (os.path.dirname(path), *named))
                files += filter(os.path.isfile, places)
        return cls(portable(dict.fromkeys(files)), others)

    @property
    def paths(self) -> list[str]:
        roots, halves = _roots(), (each.split("/", 1) for each in self.files)
        return [roots.get(name, "/") + rest for name, rest in halves]

    def state(self, named: list[str]) -> str:
        """Changes with each file, and when a new one could be found ahead of one of them."""
        paths = self.paths
        folders = dict.fromkeys([*map(os.path.dirname, paths), *named, str(KERNELS)])
        names: dict[str, set[str]] = {}  # by their first part
        for path in *self.files, *self.other_names:
            parts = path.split("/")[-DEEPEST_INCLUDE:]
            for start, first in enumerate(parts):
                names.setdefault(first, set()).add("/".join(parts[start:]))
        rivals = [path for folder in folders for path in _found_in(folder, names)]
        hashes = {path: content_hash(path) for path in {*paths, *rivals}}
        return short_hash([self.files, portable(rivals), [hashes[at] for at in (*paths, *rivals)]])


def _found_in(folder: str, names: dict[str, set[str]]) -> list[str]:
    try:
        present = names.keys() & {*os.listdir(folder), ".."}
    except OSError:
        return []
    places = sorted(os.path.join(folder, name) for first in present for name in names[first])
    return list(filter(os.path.isfile, places))


def header_folders(flags: Sequence[str]) -> list[str]:
    """Those that the user named, in flags or in the environment."""
    folders = [*flag_values(flags, HEADER_FLAGS), *listed_in(HEADER_VARIABLES)]
    return [os.path.join(os.getcwd(), folder) for folder in folders]


def linked_files(flags: Sequence[str]) -> list[str]:
    """Files that flags name, and the libraries that -l finds in the user's own folders."""
    folders = [*flag_values(flags, ["-L"]), *listed_in(["LIBRARY_PATH"])]
    places = [part.removeprefix("@") for flag in flags for part in flag.split(",")]
    for name in flag_values(flags, ["-l"]):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        places += [os.path.join(folder, file) for folder in folders for file in files]
    return list(filter(os.path.isfile, places))


def flag_values(flags: Sequence[str], options: Sequence[str]) -> Iterator[str]:
    """`-Ix`, `-I x` and `-I=x` alike."""
    for flag, following in zip(flags, [*flags[1:], ""], strict=False):
        for option in options:
            if flag.startswith(option):
                yield flag.removeprefix(option).removeprefix("=") or following


def listed_in(variables: Sequence[str]) -> list[str]:
    values = filter(None, map(os.environ.get, variables))
    return [folder for value in values for folder in value.split(os.pathsep)]


def portable(paths: Iterable[str]) -> list[str]:
    """Absolute paths, with a name in place of a folder that differs between machines."""
    paths = list(paths)
    for name, root in _roots().items():
        paths = [f"{name}/{at.removeprefix(root)}" if at.startswith(root) else at for at in paths]
    return paths


def _roots() -> dict[str, str]:
    return {"CACHE": f"{cache_folder()}/", "PACKAGE": f"{DATA_ROOT}/"}
