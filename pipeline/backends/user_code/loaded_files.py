"""The files that a user's kernel loaded as it ran, each as it was at that moment."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from pipeline import KERNELS, PACKAGE
from pipeline.compiler.sources import content_hash, joint_digest, with_named_files
from pipeline.errors import BuildFailed
from pipeline.identity import short_hash

# Told each file and its state; None takes back a file that proved to be the kernel's own output.
Listener = Callable[[str, str | None], None]

LARGEST_HASHED_BYTES = 1 << 26
_OURS = (f"{PACKAGE}/", f"{KERNELS}/python/")
_PYTHONS = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")
_SYSTEMS = ("/usr/lib/", "/usr/lib64/", "/lib/", "/lib64/", "/etc/", "/proc/", "/sys/", "/dev/")
_PACKAGES = re.compile(r"/(site|dist)-packages(/|$)")

_watching: list["LoadedFiles"] = []
_libraries: dict[str, str] = {}  # each one's state when the system loaded it, by its name there
_is_hooked = False


def file_state(path: str) -> str:
    """A hash of its contents; or of its size and time, where those would take long to read."""
    if os.path.isfile(path) and (status := os.stat(path)).st_size > LARGEST_HASHED_BYTES:
        return short_hash([status.st_size, status.st_mtime_ns])
    return content_hash(path)


def is_installed(path: str) -> bool:
    return path.startswith(_PYTHONS + _SYSTEMS) or bool(_PACKAGES.search(path))


def is_users_code(path: str) -> bool:
    return not (is_installed(path) or path.startswith(_OURS))


def asker(frame: FrameType | None) -> str:
    """The file of the innermost frame that is not the standard library's."""
    while frame:
        name = frame.f_code.co_filename
        if not name.startswith(_PYTHONS) or _PACKAGES.search(name):
            return name
        frame = frame.f_back
    return _PYTHONS[0]


class LoadedFiles:
    """Inside `with`, it also notes the data that Python reads and the libraries that it opens."""

    def __init__(self, folder: Path | None, listener: Listener | None) -> None:
        self._inside = f"{folder}/" if folder else ()
        self._listener, self._started = listener, time.time()
        self._states: dict[tuple[str, str], None] = {}  # a file that was saved meanwhile has two
        self._data: set[str] = set()
        self._written: set[str] = set()

    @property
    def digest(self) -> str:
        return joint_digest(state for _, state in self._states)

    def note(self, path: str, state: str | None = None) -> None:
        pair = path, file_state(path) if state is None else state
        if pair not in self._states:
            self._states[pair] = None
            self.tell(*pair)

    def tell(self, path: str, state: str | None) -> None:
        if self._listener:
            self._listener(path, state)

    def tell_all(self) -> None:
        for pair in self._states:
            self.tell(*pair)

    def read_source(self, path: str) -> bytes:
        """Notes the very bytes that will run."""
        source = Path(path).read_bytes()
        self.note(path, hashlib.sha256(source).hexdigest())
        self._note_named(path)
        return source

    def _note_named(self, path: str) -> None:
        for named in with_named_files(Path(path))[1:]:
            self.note(str(named))

    def note_library(self, path: str) -> None:
        """Raises BuildFailed where the system would hand back an earlier library in its place."""
        state = file_state(path)
        self.note(path, loaded := _libraries.setdefault(path, state))
        if loaded != state and not self._listener:  # a worker's record says which one ran
            raise BuildFailed(
                f"this process still holds an earlier {Path(path).name}, and cannot load it "
                "again. Use isolate=True"
            )
        self.note_needed(path)

    def note_needed(self, library: str) -> None:
        """The user's own libraries that this one is linked to."""
        if not shutil.which("ldd"):
            return
        listing = subprocess.run(["ldd", library], capture_output=True).stdout
        for name, path in re.findall(r"^\s*(.+?) => (/.*) \(0x", os.fsdecode(listing), re.M):
            if is_users_code(path):
                self.note(path, state := file_state(path))
                if _libraries.setdefault(name, state) != state:
                    raise BuildFailed(
                        f"it needs {path}, but would get another {name} that this process has "
                        "loaded. Give the two different names, or run each kernel by itself"
                    )

    def __enter__(self) -> None:
        global _is_hooked
        if not _is_hooked:
            _is_hooked = True
            sys.addaudithook(_on_event)  # Python cannot take one away again
        _watching.append(self)

    def __exit__(self, *exception: object) -> None:
        _watching.pop()

    def _opened(self, path: str, flags: int | None, by: str) -> None:
        """`flags` is None for a library."""
        if path.endswith(".pyc") and os.path.isfile(path):  # read in place of its source
            with suppress(ValueError):
                path = importlib.util.source_from_cache(path)
        if flags and flags & (os.O_WRONLY | os.O_RDWR):
            self._forget_output(path)
        elif path in self._data or self._is_input(path, by):
            if flags is None:
                if os.path.isfile(path):  # and not a name for the system to look up
                    self.note_library(path)
            elif path in self._data or path.endswith(".py"):
                self.note(path)
            else:
                self._data.add(path)
                self.note(path)
                self._note_named(path)

    def _forget_output(self, path: str) -> None:
        self._written.add(path)
        if path in self._data:
            self._data.remove(path)
            self._states = {pair: None for pair in self._states if pair[0] != path}
            self.tell(path, None)

    def _is_input(self, path: str, by: str) -> bool:
        """As against what compilers and caches keep, which differs from run to run."""
        if not is_users_code(path) or path in self._written or "/__pycache__/" in path:
            return False
        if not os.path.isfile(path):  # it may be there next time
            return is_users_code(by) and not os.path.exists(path)
        is_beside = path.startswith(self._inside) and "/." not in path[len(self._inside) - 1 :]
        is_scratch = "/." in path or path.startswith(f"{tempfile.gettempdir()}/")
        if is_scratch and os.stat(path).st_ctime > self._started:
            return False
        return is_beside or is_users_code(by)


def watcher() -> LoadedFiles:
    """That of the kernel whose code is running."""
    return _watching[-1]


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _watching and event in ("open", "ctypes.dlopen"):
        name, by = arguments[0], asker(sys._getframe().f_back)
        if isinstance(name, str | bytes | os.PathLike) and not by.startswith(_OURS):
            flags = arguments[2] if event == "open" else None
            watcher()._opened(os.path.abspath(os.fsdecode(name)), flags, by)
