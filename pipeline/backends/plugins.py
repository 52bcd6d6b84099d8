"""Backends that installed packages offer through an entry point."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint
from pathlib import Path

from pipeline.backends.base import Backend
from pipeline.compiler.sources import source_digest
from pipeline.devices.base import Device
from pipeline.errors import BuildFailed, Unsupported
from pipeline.identity import short_hash

GROUP = "gemm_pipeline.backends"


def installed_plugins() -> dict[str, EntryPoint]:
    return {each.name: each for each in importlib.metadata.entry_points(group=GROUP)}


def plugin_version(name: str) -> dict[str, str]:
    """Of the distribution that it belongs to."""
    distribution = _find(name).dist
    return {distribution.name: distribution.version} if distribution else {}


def plugin_digest(name: str) -> str:
    """Its version, and its source too, which an editable install changes under one version."""
    return short_hash([plugin_version(name), module_digest(_find(name).module)])


def load_plugin(name: str, device: Device, options: Mapping[str, object]) -> Backend:
    """The entry point names `load(device, options)`, or a module that has it."""
    try:
        offered = _find(name).load()
    except ImportError as error:
        raise Unsupported(f"its package could not be imported: {error}") from error
    if not callable(load := getattr(offered, "load", offered)):
        raise BuildFailed(f"its entry point must name load(device, options), not {offered}")
    backend: Backend = load(device, options)
    return backend


def module_digest(module: str) -> str:
    try:
        found = importlib.util.find_spec(module)
    except ImportError as error:
        raise BuildFailed(f"the module {module} could not be imported: {error}") from error
    if not (found and found.origin):
        raise BuildFailed(f"there is no module {module}")
    origin = Path(found.origin)
    if origin.name == "__init__.py":  # a package is all of its modules
        return short_hash([source_digest(each) for each in sorted(origin.parent.glob("*.py"))])
    return source_digest(origin)


def package_versions(packages: Sequence[str]) -> dict[str, str]:
    """Of the distributions that provide these import names, whatever they are called."""
    names = [name for package in packages for name in _distributions().get(package, [])]
    return {name: importlib.metadata.version(name) for name in names}


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _find(name: str) -> EntryPoint:
    if name not in (plugins := installed_plugins()):
        raise Unsupported("the package that offered it is no longer installed")
    return plugins[name]
