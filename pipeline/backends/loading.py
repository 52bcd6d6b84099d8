"""From a backend's settings to a `Backend`: built outside the worker, then loaded inside it."""

import ctypes
import importlib
import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline import KERNELS
from pipeline.backends.base import Backend
from pipeline.backends.library import LibraryBackend
from pipeline.backends.plain_function import PlainFunctionBackend
from pipeline.backends.python_file import load_python_file
from pipeline.backends.views import usual_wrapper
from pipeline.compiler.cache import build_library
from pipeline.compiler.cuda import preload
from pipeline.compiler.sources import source_digest
from pipeline.devices.base import Device
from pipeline.errors import BuildFailed, Unsupported, UsageError
from pipeline.records.device import DeviceInfo
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Target

DEVICE_NAMES = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "hip": "an AMD GPU"}


@dataclass(frozen=True)
class BuiltBackend:
    spec: BackendSpec
    target: Target
    digest: str  # of its sources and of how they were built
    library: Path | None = None
    compiler: str | None = None


def build(spec: BackendSpec, device: DeviceInfo, flags: Sequence[str] = ()) -> BuiltBackend:
    """Raises Unsupported or BuildFailed."""
    target = spec.targets.get(device.kind)
    if target is None:
        needed = " or ".join(DEVICE_NAMES[kind] for kind in spec.targets)
        raise Unsupported(f"it needs {needed}, and this is {DEVICE_NAMES[device.kind]}")
    if target.archs and device.arch not in target.archs:
        raise Unsupported(f"it is written for {', '.join(target.archs)}, and this is {device.arch}")
    if target.module:
        found = importlib.util.find_spec(target.module)
        if not (found and found.origin):
            raise BuildFailed(f"there is no module {target.module}")
        return BuiltBackend(spec, target, source_digest(Path(found.origin)))
    sources = [path for pattern in target.sources for path in sorted(KERNELS.glob(pattern))]
    if target.file:
        sources = [file := Path(target.file)]
        if not file.is_file():
            raise UsageError(f"kernel={file} is no longer there.")
        if file.suffix in (".py", ".so"):
            return BuiltBackend(
                spec, target, source_digest(file), file if file.suffix == ".so" else None
            )
    built = build_library(sources, device.arch, [*target.flags, *flags])
    return BuiltBackend(spec, target, built.digest, built.path, built.compiler)


def import_frameworks(built: BuiltBackend, device: Device) -> None:
    """Ahead of `load`, so that importing torch does not count against a kernel's time limit."""
    if built.target.file and not built.library:
        usual_wrapper(device)


def load(built: BuiltBackend, device: Device, options: Mapping[str, object]) -> Backend:
    """Raises Unsupported or BuildFailed."""
    target = built.target
    if target.module:
        backend: Backend = importlib.import_module(target.module).load(device, options)
        return backend
    if built.library is None:
        return load_python_file(Path(str(target.file)), target.function, usual_wrapper(device))
    for name in target.libraries:
        preload(name)
    try:
        library = ctypes.CDLL(str(built.library), os.RTLD_NOW)
    except OSError as error:
        raise BuildFailed(str(error)) from error
    if target.function == USUAL_FUNCTION and hasattr(library, "gemm_launch"):
        return LibraryBackend(library, options)
    return PlainFunctionBackend(library, target.function)
