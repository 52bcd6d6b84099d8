"""Noting the modules that a kernel imports, and running each from its source as it is now."""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from importlib.util import cache_from_source
from pathlib import Path
from types import CodeType, ModuleType

from pipeline.backends.user_code.loaded_files import LoadedFiles, asker, file_state, is_users_code

# By module, the files of all that kernels have imported. A second kernel gets a module that is
# shared without an import that we could see.
imported_files: dict[str, list[tuple[str, str]]] = {}


class NotingLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, files: LoadedFiles) -> None:
        super().__init__(name, path)
        self._files = files

    def get_code(self, fullname: str) -> CodeType | None:
        source = self._files.read_source(self.path)
        imported_files[fullname] = [(self.path, hashlib.sha256(source).hexdigest())]
        # Python's own test of cached bytecode misses an edit made within the same second.
        with suppress(OSError):
            if os.stat(cache_from_source(self.path)).st_mtime > os.stat(self.path).st_ctime:
                return super().get_code(fullname)
        return self.source_to_code(source, self.path)


class NotingFinder:
    """Stands first in sys.meta_path, and finds what the others would."""

    def __init__(self, folder: Path | None, files: LoadedFiles) -> None:
        self._folder, self._files = folder, files
        self.asked_for: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.asked_for.add(name)
        by_user = is_users_code(asker(sys._getframe().f_back))
        if self._folder and name in sys.stdlib_module_names and not by_user:
            # A library that imports `profile` does not mean the profile.py beside the kernel.
            path = [each for each in sys.path if each != str(self._folder)]
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if name.partition(".")[0] != "pipeline":
            self._note(name, spec, by_user)
        return spec

    def _note(self, name: str, spec: ModuleSpec | None, by_user: bool) -> None:
        origin = spec.origin if spec and spec.has_location else None
        is_beside = bool(origin and self._folder and origin.startswith(f"{self._folder}/"))
        is_direct = by_user and "." not in name and name not in sys.stdlib_module_names
        if is_direct and self._folder and not is_beside:  # these would be found first
            for rival in self._folder / f"{name}.py", self._folder / name / "__init__.py":
                self._files.note(str(rival))
        if not (spec and origin):
            return
        if not is_users_code(origin):
            if is_direct:
                imported_files[name] = [(at, file_state(at)) for at in _installation(name, origin)]
                for pair in imported_files[name]:
                    self._files.tell(*pair)
        elif type(spec.loader) is SourceFileLoader:
            spec.loader = NotingLoader(name, origin, self._files)
        else:
            origin = getattr(spec.loader, "archive", origin)
            is_library = isinstance(spec.loader, ExtensionFileLoader)
            (self._files.note_library if is_library else self._files.note)(origin)
            imported_files[name] = [(origin, file_state(origin))]


def _installation(name: str, origin: str) -> list[str]:
    """An installed package's first file, and pip's list of the hashes of all its files."""
    home = Path(origin).parents[1 if origin.endswith("/__init__.py") else 0]
    return [origin, *map(str, home.glob(f"{name.lower()}-*.dist-info/RECORD"))]
