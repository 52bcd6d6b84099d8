"""The backends that `gemm` and `linear` run, and the choice of a variant on each."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from pipeline import CONF
from pipeline.api.frameworks import CPU, Framework
from pipeline.backends.library import LibraryBackend
from pipeline.backends.loading import build, load
from pipeline.devices.base import Device
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.tuning.cache import entry_path, read_winner
from pipeline.kernels.python.numba_mma.backend import TensorCoreBackend
from pipeline.problem import Problem
from pipeline.settings import BackendSpec, Target

MOST_PLANS = 4096
GPU_BACKENDS = {"sm_90a": "hopper"}
VENDOR = "cublaslt"

_planning = threading.Lock()  # a library lists its variants in one buffer


def _renew_lock() -> None:
    global _planning
    _planning = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


@dataclass(frozen=True, eq=False)
class Kernels:
    """One backend, loaded for one device."""

    name: str
    backend: LibraryBackend | TensorCoreBackend
    device: Device
    ordinal: int
    build: str
    options: dict[str, Any]

    def best_variant(self, problem: Problem) -> str:
        """The tuner's winner, or else the first choice of the library's cost model."""
        path = entry_path(
            problem, self.device.info.name, self.backend.version, self.build, self.options
        )
        return read_winner(path, "first") or self.backend.variants(problem)[0]


@contextmanager
def planning(framework: Framework, ordinal: int, backend: str = "") -> Iterator[Kernels]:
    """Without a name, our own backend for that device."""
    with _planning, framework.on_device(ordinal):
        kernels = _kernels(ordinal, backend or own_backend(ordinal))
        kernels.device.activate()
        yield kernels


def own_backend(ordinal: int) -> str:
    if ordinal == CPU:
        return "native"
    return GPU_BACKENDS.get(_device(ordinal).info.arch, "numba_cuda")


@functools.cache
def _device(ordinal: int) -> Device:
    return open_device(DeviceRequest("cpu" if ordinal == CPU else "cuda", max(ordinal, 0)))


@functools.cache
def _kernels(ordinal: int, name: str) -> Kernels:
    device = _device(ordinal)
    kind = device.info.kind
    options = yaml.safe_load((CONF / "backend" / f"{name}.yaml").read_bytes())
    spec = BackendSpec(name, {kind: Target(**options.pop("targets")[kind])})
    del options["variant"]
    options["search"] = "heuristic" if name == VENDOR else "first"  # which lists only one there
    built = build(spec, device.info)
    backend = load(built, device, options)
    assert isinstance(backend, LibraryBackend | TensorCoreBackend)
    return Kernels(name, backend, device, ordinal, built.digest, options)
