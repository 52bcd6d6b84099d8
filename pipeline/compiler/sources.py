"""Hashing the files that a kernel is made of."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

ABSENT = ""
SETTLED_S = 1  # a file system's clock may be this coarse
SOURCE_SUFFIXES = ("c", "cc", "cpp", "cu", "cuh", "h", "hpp", "hip", "ptx")
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)[">]', re.MULTILINE)
_NAMED = re.compile(rf"""["']([\w./-]{{1,200}}\.(?:so|{"|".join(SOURCE_SUFFIXES)}))["']""".encode())

_hashes: dict[str, tuple[object, str]] = {}


def content_hash(path: str | Path) -> str:
    """ABSENT where no file can be read. A file that has not been touched is read only once."""
    try:
        status = os.stat(path)
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (known := _hashes.get(str(path))) and known[0] == stamp:
            return known[1]
        with open(path, "rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return ABSENT
    if status.st_ctime < time.time() - SETTLED_S:
        _hashes[str(path)] = stamp, found
    return found


def joint_digest(hashes: Iterable[str]) -> str:
    """Depends on contents and not on paths, so a moved checkout keeps its builds."""
    return hashlib.sha256(bytes.fromhex("".join(hashes))).hexdigest()[:16]


def source_digest(source: Path, search: Sequence[Path] = ()) -> str:
    """Of a file that we do not compile. What Python imports for it is recorded as it runs."""
    return joint_digest(map(content_hash, with_named_files(source, search)))


def with_named_files(source: Path, search: Sequence[Path] = ()) -> list[Path]:
    """Python code may hand the sources that it names to a compiler that we cannot watch."""
    found = [source]
    for path in found:
        if path.suffix[1:] in ("py", *SOURCE_SUFFIXES) and path.is_file():
            names = (_NAMED if path.suffix == ".py" else _INCLUDE).findall(path.read_bytes())
            places = (at / os.fsdecode(name) for name in names for at in (path.parent, *search))
            there = dict.fromkeys(place.resolve() for place in places if os.path.isfile(place))
            found += [place for place in there if place not in found]
    return found
