"""`pipeline.gemm`: plan once for each kind of call, then only hand over addresses."""

import ctypes
import functools
import math
import os
import threading
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from pipeline import CONF
from pipeline.api.describe import output_shape, problem_of, require_plain_arrays, usual_output
from pipeline.api.frameworks import CPU, HOST_SCRATCH, Framework, Scratch, framework_of
from pipeline.api.overlap import Extent, refuse_overlap
from pipeline.backends.abi import MAX_ROLES
from pipeline.backends.library import LibraryBackend, LibraryPlan
from pipeline.backends.loading import build, load
from pipeline.devices.base import Device
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.devices.gpu import Gpu
from pipeline.engine.tuning.cache import entry_path, read_winner
from pipeline.kernels.python.numba_mma.backend import TensorCoreBackend, TensorCorePlan
from pipeline.problem import Problem
from pipeline.settings import BackendSpec, Target

MOST_PLANS = 4096
GPU_ALIGNMENT = 16
GPU_BACKENDS = {"sm_90a": "hopper"}

# gemm_arguments is all pointers, and an array of them fills faster than a ctypes structure.
_Arguments = ctypes.c_void_p * (MAX_ROLES + 2)
_WORKSPACE, _STREAM = MAX_ROLES, MAX_ROLES + 1
_NAMES = ("a", "b", "out", "c", "bias", "scale_a", "scale_b")
_NUMBERS = (int, float)


@dataclass(frozen=True, slots=True)
class Call:
    plan: LibraryPlan | TensorCorePlan
    roles: tuple[int, ...]  # of the arrays, in the order that they are passed
    extents: tuple[Extent, ...]
    output: tuple[tuple[int, ...], Any]  # its shape and dtype
    device: Device
    ordinal: int
    scratch: Scratch


class _Thread(threading.local):
    def __init__(self) -> None:
        self.activated: set[int] = set()


_calls: dict[tuple[Any, ...], Call] = {}
_thread = _Thread()
_planning = threading.Lock()  # a library lists its variants in one buffer


def _renew_lock() -> None:
    global _planning
    _planning = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def gemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    variant: str | None = None,
) -> Any:
    """out = activation(alpha · a @ b + beta · c + bias), on the caller's current stream.

    Takes torch, CuPy or numpy arrays, row-major or column-major, and copies none. Runs `hopper`
    on an H100 or H200, `numba_cuda` on other NVIDIA cards and `native` on a CPU, and raises
    Unsupported for what they cannot do.
    """
    framework = framework_of(type(a))
    if type(alpha) not in _NUMBERS or type(beta) not in _NUMBERS:
        alpha, beta = _number("alpha", alpha), _number("beta", beta)
    arrays = [a, b] if out is None else [a, b, out]
    key: tuple[Any, ...] = (alpha, beta, activation, variant)
    if c is not None or bias is not None or scale_a is not None or scale_b is not None:
        # A numpy scalar has no lasting address.
        extras = (np.asarray(x) if isinstance(x, np.generic) else x for x in (scale_a, scale_b))
        c, bias, scale_a, scale_b = given = (c, bias, *extras)
        arrays += [each for each in given if each is not None]
        key += tuple(each is None for each in given)
    try:
        key = (key, *map(framework.signature, arrays))
        call = _calls.get(key)
    except (AttributeError, RuntimeError):
        require_plain_arrays(framework, _named(a, b, out, c, bias, scale_a, scale_b))
        raise

    if call is None:
        require_plain_arrays(framework, _named(a, b, out, c, bias, scale_a, scale_b))
    if framework.needs_gradient(arrays):
        warnings.warn(
            "gemm records no gradients, and one of its tensors requires them. Use pipeline.linear, "
            "or call gemm under torch.no_grad() if none are wanted.",
            stacklevel=2,
        )
    if is_new := out is None:
        shape, dtype = call.output if call else _output_for(framework, a, b, activation)
        arrays.insert(2, out := framework.empty(shape, dtype, a))
    if call is None:
        named = _named(a, b, out, c, bias, scale_a, scale_b)
        call = plan_call(framework, named, alpha, beta, activation, variant)
        if len(_calls) >= MOST_PLANS:
            _calls.clear()
        _calls[key] = call
    addresses = list(map(framework.address, arrays))
    if 0 in addresses:
        raise ValueError(f"{call.extents[addresses.index(0)].name} has no memory behind it")
    if not is_new:
        refuse_overlap(call.extents, addresses)
        framework.mark_written(out)
    if call.ordinal == CPU or call.ordinal == framework.current_ordinal():
        launch(framework, call, addresses)
    else:
        with framework.on_device(call.ordinal):
            launch(framework, call, addresses)
    return out


def _named(*arrays: Any) -> dict[str, Any]:
    return {name: array for name, array in zip(_NAMES, arrays, strict=True) if array is not None}


def _number(name: str, value: Any) -> float:
    """An array's value as it is now, since the array may change before the next call."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be one number, not {value!r}")
    return float(value.item() if hasattr(value, "item") else value)


def launch(framework: Framework, call: Call, addresses: list[int]) -> None:
    arguments, plan, low_bits, stream = _Arguments(), call.plan, 0, 0
    for role, address in zip(call.roles, addresses):  # noqa: B905, a keyword doubles zip's time
        arguments[role] = address
        low_bits |= address
    if call.ordinal != CPU:
        if low_bits % GPU_ALIGNMENT:
            raise ValueError("on a GPU every array must start at a multiple of 16 bytes")
        if call.ordinal not in _thread.activated:  # a framework binds a context only as it needs to
            call.device.activate()
            _thread.activated.add(call.ordinal)
        arguments[_STREAM] = stream = framework.stream(call.ordinal)
    if not plan.workspace_bytes:
        plan.launch(arguments)
        return
    # The framework's allocator knows the stream, and any graph that is being captured.
    workspace, owner = call.scratch.take(plan.workspace_bytes, stream)
    arguments[_WORKSPACE] = workspace
    try:
        if plan.needs_zeroed_workspace and isinstance(call.device, Gpu):
            call.device.driver.call("fill", workspace, 0, plan.workspace_bytes, stream)
        plan.launch(arguments)
    finally:
        call.scratch.give_back(owner)


def _output_for(
    framework: Framework, a: Any, b: Any, activation: str | None
) -> tuple[tuple[int, ...], Any]:
    return output_shape(a, b, activation), framework.dtype_named(usual_output(a))


def plan_call(
    framework: Framework,
    arrays: dict[str, Any],
    alpha: float,
    beta: float,
    activation: str | None,
    variant: str | None,
) -> Call:
    problem, roles = problem_of(framework, arrays, alpha, beta, activation)
    if not getattr(getattr(arrays["out"], "flags", None), "writeable", True):
        raise ValueError("out is read-only")
    ordinal = framework.ordinal(arrays["a"])
    with _planning, framework.on_device(ordinal) if ordinal != CPU else nullcontext():
        kernels = _kernels(ordinal)
        kernels.device.activate()
        plan = kernels.backend.own_plan(problem, variant or kernels.best_variant(problem))
    extents = tuple(
        Extent.of(name, problem.tensors[role]) for name, role in zip(arrays, roles, strict=True)
    )
    output = tuple(arrays["out"].shape), arrays["out"].dtype
    scratch = HOST_SCRATCH if ordinal == CPU else framework.gpu_scratch
    return Call(plan, tuple(map(int, roles)), extents, output, kernels.device, ordinal, scratch)


def cpu_plan(problem: Problem, variant: str | None = None) -> tuple[LibraryPlan, str]:
    """`native`'s plan, and its variant."""
    with _planning:
        kernels = _kernels(CPU)
        assert isinstance(kernels.backend, LibraryBackend)
        variant = variant or kernels.best_variant(problem)
        return kernels.backend.own_plan(problem, variant), variant


@dataclass(frozen=True)
class _Kernels:
    backend: LibraryBackend | TensorCoreBackend
    device: Device
    build: str
    options: dict[str, Any]

    def best_variant(self, problem: Problem) -> str:
        """The tuner's winner, or else the first choice of the library's cost model."""
        path = entry_path(
            problem, self.device.info.name, self.backend.version, self.build, self.options
        )
        return read_winner(path, "first") or self.backend.variants(problem)[0]


@functools.cache
def _kernels(ordinal: int) -> _Kernels:
    kind = "cpu" if ordinal == CPU else "cuda"
    device = open_device(DeviceRequest(kind, max(ordinal, 0)))
    name = "native" if ordinal == CPU else GPU_BACKENDS.get(device.info.arch, "numba_cuda")
    options = yaml.safe_load((CONF / "backend" / f"{name}.yaml").read_bytes())
    spec = BackendSpec(name, {kind: Target(**options.pop("targets")[kind])})
    del options["variant"]
    options["search"] = "first"
    built = build(spec, device.info)
    backend = load(built, device, options)
    assert isinstance(backend, LibraryBackend | TensorCoreBackend)
    return _Kernels(backend, device, built.digest, options)
