"""Giving each kernel file the modules that lie beside it, and no other kernel's.

old/gemm.py and new/gemm.py may both import `tiles`, at the top or when they are called, and so may
the program that called us. So a kernel's own modules and its sys.path are in place only while its
code runs. Installed packages, and what is found through PYTHONPATH, are shared.
"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from pipeline.backends.base import Backend
from pipeline.backends.loading import BuiltBackend, load
from pipeline.backends.user_code.imports import NotingFinder, imported_files
from pipeline.backends.user_code.loaded_files import (
    Listener,
    LoadedFiles,
    is_installed,
    is_users_code,
)
from pipeline.compiler.sources import SETTLED_S
from pipeline.devices.base import Device

NEVER_HIDDEN = {"pipeline", "__main__"}


class Scope:
    """What surrounds one backend's code. It notes the files that a user's backend loads."""

    def __init__(self, built: BuiltBackend, listener: Listener | None = None) -> None:
        target, self._built = built.target, built
        is_python_file = bool(target.file and not built.library)
        is_plugin = target.entry_point or (target.module or "pipeline.").split(".")[0] != "pipeline"
        self._runs_python = is_python_file or bool(is_plugin)
        folder = Path(str(target.file)).parent if is_python_file else None
        self._files = LoadedFiles(folder, listener)
        self._finder = NotingFinder(folder, self._files)
        self._modules = _OwnModules(folder, self._finder) if folder else None

    @property
    def digest(self) -> str:
        """Of what has been loaded so far, which may be newer than what was there at the build."""
        is_loaded_as_it_is = self._built.target.file and not self._built.compiler
        return self._files.digest if is_loaded_as_it_is else self._built.digest

    def load(self, device: Device, options: Mapping[str, object]) -> Backend:
        """Raises Unsupported or BuildFailed."""
        built, target = self._built, self._built.target
        if target.file and built.library == Path(target.file):
            self._files.note_library(target.file)
        elif built.library and target.file and any("-l" in flag for flag in target.flags):
            self._files.note_needed(str(built.library))
        with self.entered():
            backend = load(built, device, options)
        if self._modules and self._modules.claim_names():
            # It added a folder to sys.path, and was handed somebody else's module for one there.
            self._modules.forget()
            with self.entered():
                backend = load(built, device, options)
        return backend

    def tell_files(self) -> None:
        """All over again, for a new case."""
        self._files.tell_all()
        for name in imported_files.keys() & sys.modules.keys() if self._runs_python else ():
            for pair in imported_files[name]:
                self._files.tell(*pair)

    @contextmanager
    def entered(self) -> Iterator[None]:
        if not self._runs_python:
            yield
            return
        sys.meta_path.insert(0, self._finder)
        try:
            with self._modules.in_place() if self._modules else nullcontext(), self._files:
                yield
        finally:
            sys.meta_path.remove(self._finder)


class _OwnModules:
    def __init__(self, folder: Path, finder: NotingFinder) -> None:
        self._finder, self._path = finder, [str(folder), *sys.path]
        self._folders: set[str] = set()  # its own, and those that it added to sys.path
        self._offered: set[str] = set()  # the names in those
        self._names = _edited_packages()  # the top-level modules of which it has its own
        self._modules: dict[str, ModuleType] = {}
        self._add_folder(str(folder))

    def claim_names(self) -> set[str]:
        """Of others' modules that would be taken for its own. Returns those that are new."""
        contested = (self._offered - self._names) & sys.modules.keys()
        self._offered -= contested
        self._names |= (claimed := set(filter(self._can_have_own, contested)))
        return claimed

    def forget(self) -> None:
        self._modules = {}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self.claim_names()
        hidden = self._take_out(_parts(self._names) if self._names & sys.modules.keys() else ())
        outer_modules, outer_path = sys.modules.copy(), sys.path[:]
        sys.modules.update(self._modules)
        sys.path[:] = inner_path = self._path + [at for at in outer_path if at not in self._path]
        try:
            yield
        finally:
            self._path = sys.path[:]
            for added in Counter(self._path) - Counter(inner_path):
                if is_installed(str(added)):  # by a package, which will go on needing it
                    outer_path.append(added)
                else:
                    self._add_folder(os.path.abspath(added))
            has_imported = len(sys.modules) != len(outer_modules) + len(self._modules)
            new = sys.modules.keys() - outer_modules.keys() if has_imported else set(self._modules)
            tops = [name for name in new - self._names if "." not in name]
            self._names |= {name for name in tops if self._is_own(name, outer_path)}
            self._names |= self._dependents(set(tops) - self._names)
            self._modules = self._take_out(new)
            sys.path[:] = outer_path
            sys.modules.update(hidden)

    def _add_folder(self, folder: str) -> None:
        self._folders.add(folder)
        for place in list(sys.path_importer_cache):
            if f"{place}/".startswith(f"{folder}/"):  # its listing may lack a file just saved
                del sys.path_importer_cache[place]
        with suppress(OSError):
            self._offered |= {name.partition(".")[0] for name in os.listdir(folder)}

    def _take_out(self, names: Iterable[str]) -> dict[str, ModuleType]:
        own = [name for name in names if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in own if name in sys.modules}

    def _can_have_own(self, name: str) -> bool:
        places = _places(name)
        if name in NEVER_HIDDEN or not any(map(is_users_code, places)):
            return False
        return not (self._holds(places) and _with_compiled_parts({name}))

    def _is_own(self, name: str, shared_path: list[str]) -> bool:
        """Of a top-level module that it has just imported."""
        places = _places(name)
        if name not in self._finder.asked_for:  # it put the module into sys.modules by hand
            return any(map(is_users_code, places))
        is_shared = any(os.path.dirname(place) in shared_path for place in places)
        return self._holds(places) and not (is_shared and _with_compiled_parts({name}))

    def _dependents(self, imported: set[str]) -> set[str]:
        """A shared package that has imported one of its modules would pass that on to the next."""
        if not (users := {name for name in imported if any(map(is_users_code, _places(name)))}):
            return set()
        users -= _with_compiled_parts(users)
        own = "|".join(map(re.escape, self._names)).encode()
        statement = re.compile(rb"\b(import|from)\b.*\b(%b)\b" % own)
        files = filter(os.path.isfile, map(_file, _parts(users)))
        is_bound = own and any(statement.search(Path(file).read_bytes()) for file in files)
        return users if is_bound else set()

    def _holds(self, places: list[str]) -> bool:
        return any(os.path.dirname(os.path.abspath(place)) in self._folders for place in places)


def _attribute(name: str, attribute: str) -> Any:
    """Without waking a module that loads itself on first use."""
    module = sys.modules.get(name)
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__").get(attribute) if is_module else None


def _file(name: str) -> str:
    return file if isinstance(file := _attribute(name, "__file__"), str) else ""


def _places(name: str) -> list[str]:
    """A top-level package's folders, or a module's file."""
    if not (file := _file(name)):
        return list(getattr(_attribute(name, "__spec__"), "submodule_search_locations", ()) or ())
    return [os.path.dirname(file) if "/__init__." in file else file]


def _with_compiled_parts(packages: set[str]) -> set[str]:
    """Such a package, like a checkout of torch, may not survive a second import."""
    return {name.partition(".")[0] for name in _parts(packages) if _file(name).endswith(".so")}


def _parts(packages: set[str]) -> list[str]:
    return [name for name in list(sys.modules) if name.partition(".")[0] in packages]


def _edited_packages() -> set[str]:
    """All the user's shared packages once any has been edited, since they may import each other."""
    tops = {name for name in list(sys.modules) if "." not in name}
    tops -= NEVER_HIDDEN | sys.stdlib_module_names
    users = {name for name in tops if any(map(is_users_code, _places(name)))}
    files = map(_file, _parts(users))
    since = psutil.Process().create_time() - SETTLED_S
    if any(os.stat(file).st_ctime > since for file in filter(os.path.exists, files)):
        return users - _with_compiled_parts(users)
    return set()
