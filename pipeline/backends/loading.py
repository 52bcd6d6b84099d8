"""From a backend's settings to a `Backend`: built outside the worker, then loaded inside it."""

import ctypes
import importlib
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pipeline import KERNELS
from pipeline.backends.base import Backend
from pipeline.backends.library import LibraryBackend
from pipeline.backends.on_demand import OnDemandBackend
from pipeline.backends.plain_function import PlainFunctionBackend
from pipeline.backends.plugins import (
    load_plugin,
    module_digest,
    package_versions,
    plugin_digest,
    plugin_version,
)
from pipeline.backends.python_file import load_python_file
from pipeline.backends.user_code.users_function import UsersBackend, UsersKernel
from pipeline.backends.views import torch_wrapper, usual_wrapper
from pipeline.compiler.cache import TOOLCHAINS, Built, build_library
from pipeline.compiler.cuda import preload
from pipeline.compiler.sources import source_digest
from pipeline.devices.base import Device
from pipeline.errors import BuildFailed, Unsupported, UsageError
from pipeline.identity import short_hash
from pipeline.numerics.float_mode import default_float_mode, remember_float_mode
from pipeline.records.device import DeviceInfo
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Scalar, Target

DEVICE_NAMES = {"cpu": "a CPU", "cuda": "an NVIDIA GPU", "hip": "an AMD GPU"}


@dataclass(frozen=True)
class BuiltBackend:
    spec: BackendSpec
    target: Target
    digest: str  # of its sources and of how they were built
    library: Path | None = None
    compiler: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of the packages behind it
    flags: tuple[str, ...] = ()  # for the kernels that its library wants compiled later


def build(spec: BackendSpec, device: DeviceInfo, flags: Sequence[str] = ()) -> BuiltBackend:
    """Raises Unsupported or BuildFailed."""
    target = spec.targets.get(device.kind)
    if target is None:
        needed = " or ".join(DEVICE_NAMES[kind] for kind in spec.targets)
        raise Unsupported(f"it needs {needed}, and this is {DEVICE_NAMES[device.kind]}")
    if target.archs and device.arch not in target.archs:
        raise Unsupported(f"it is written for {', '.join(target.archs)}, and this is {device.arch}")
    if target.in_memory:
        return BuiltBackend(
            spec, target, uuid.uuid4().hex[:16]
        )  # nothing says that it is unchanged
    if name := target.entry_point:
        return BuiltBackend(spec, target, plugin_digest(name), versions=plugin_version(name))
    if target.module:
        digest, versions = module_digest(target.module), package_versions(target.packages)
        digest = short_hash([digest, versions]) if versions else digest
        return BuiltBackend(spec, target, digest, versions=versions)
    sources = _sources(spec, target)
    if target.file:
        sources = [file := Path(target.file)]
        if not file.is_file():
            raise UsageError(f"kernel={file} is no longer there.")
        if file.suffix == ".py":
            return BuiltBackend(spec, target, source_digest(file))
        if ".so" in file.suffixes:
            return BuiltBackend(spec, target, source_digest(file), file)
    flags = (*target.flags, *flags)
    built = _compile(sources, device.arch, list(flags), spec.grid)
    return BuiltBackend(spec, target, built.digest, built.path, built.compiler, flags=flags)


def _sources(spec: BackendSpec, target: Target) -> list[Path]:
    if not (target.sources or target.file):
        raise BuildFailed(f"backend.{spec.name}.targets names neither sources nor a module")
    sources = []
    for pattern in target.sources:
        found = [] if Path(pattern).is_absolute() or not pattern else sorted(KERNELS.glob(pattern))
        if not (found := [path for path in found if path.suffix in TOOLCHAINS]):
            raise BuildFailed(
                f"its sources: {pattern} matches no source file under {KERNELS}, to which such "
                "patterns are relative. For a file of your own, use kernel=PATH"
            )
        sources += found
    return sources


def _compile(sources: list[Path], arch: str, flags: list[str], grid: dict[str, Scalar]) -> Built:
    macros = [f"-D{axis}={int(v) if isinstance(v, bool) else v}" for axis, v in grid.items()]
    try:
        built = build_library(sources, arch, [*flags, *macros])
    except BuildFailed as error:
        refusal = re.search(r'error: (?:#error )?"?unsupported:? *([^"\n]*)', str(error))
        if grid and refusal:
            raise Unsupported(refusal[1] or "it refuses this point of the grid") from error
        raise
    for axis in grid:
        if re.search(rf"""["']{axis}["'] (macro )?redefined""", built.log):
            raise BuildFailed(
                f"it defines {axis} itself, so every point of the grid would be the same code. "
                f"Put that line between #ifndef {axis} and #endif"
            )
    return built


def import_frameworks(built: BuiltBackend, device: Device) -> None:
    """Ahead of `load`, so that importing torch does not count against a kernel's time limit."""
    if built.target.is_users and not built.library:
        with suppress(Unsupported):
            (torch_wrapper if built.target.arrays == "torch" else usual_wrapper)(device)


def load(built: BuiltBackend, device: Device, options: Mapping[str, object]) -> Backend:
    """Raises Unsupported or BuildFailed."""
    with default_float_mode():
        remember_float_mode(backend := _load(built, device, options))
    return backend


def _load(built: BuiltBackend, device: Device, options: Mapping[str, object]) -> Backend:
    target = built.target
    if target.module:
        backend: Backend = importlib.import_module(target.module).load(device, options)
        return backend
    if target.entry_point:
        return load_plugin(target.entry_point, device, options)
    if built.library is None:
        return UsersBackend(_users_kernel(target), device, target, built.spec.grid)
    for name in target.libraries:
        preload(name)
    try:
        library = ctypes.CDLL(str(built.library), os.RTLD_NOW)
    except OSError as error:
        raise BuildFailed(str(error)) from error
    if target.function == USUAL_FUNCTION and hasattr(library, "gemm_launch"):
        if hasattr(library, "gemm_missing_sources"):
            return OnDemandBackend(library, options, device.info.arch, built.flags)
        return LibraryBackend(library, options)
    return PlainFunctionBackend(library, target)


def _users_kernel(target: Target) -> UsersKernel:
    if target.in_memory:
        return UsersKernel.of(*target.in_memory.functions())
    path = Path(str(target.file))
    return UsersKernel.in_file(load_python_file(path), path.name, target.function)
