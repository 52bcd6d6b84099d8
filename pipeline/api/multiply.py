"""`pipeline.gemm`: plan once for each kind of call, then only hand over addresses."""

import ctypes
import functools
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import yaml

from pipeline import CONF
from pipeline.api.describe import output_shape, problem_of, usual_output
from pipeline.api.frameworks import CPU, HOST_SCRATCH, Framework, Scratch, framework_of
from pipeline.backends.abi import MAX_ROLES
from pipeline.backends.library import LibraryBackend, LibraryPlan
from pipeline.backends.loading import build, load
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.tuning.cache import entry_path, read_winner
from pipeline.formats import FORMATS
from pipeline.problem import Problem, Role
from pipeline.settings import BackendSpec, Target

MOST_PLANS = 4096
GPU_ALIGNMENT = 16

# gemm_arguments is all pointers, and an array of them fills faster than a ctypes structure.
_Arguments = ctypes.c_void_p * (MAX_ROLES + 2)
_WORKSPACE, _STREAM = MAX_ROLES, MAX_ROLES + 1
_NAMES = ("a", "b", "out", "c", "bias", "scale_a", "scale_b")


@dataclass(frozen=True, slots=True)
class _Call:
    plan: LibraryPlan
    roles: tuple[int, ...]  # of the arrays, in the order that they are passed
    sizes_bytes: tuple[int, ...]  # of a, b and out
    output: tuple[tuple[int, ...], Any]  # its shape and dtype
    ordinal: int
    scratch: Scratch


_calls: dict[tuple[Any, ...], _Call] = {}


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
    on an H100 or H200 and `native` on a CPU, and raises Unsupported for what they cannot do.
    """
    framework = framework_of(type(a))
    arrays = [a, b] if out is None else [a, b, out]
    key: tuple[Any, ...] = (alpha, beta, activation, variant)
    if c is not None or bias is not None or scale_a is not None or scale_b is not None:
        extras = (c, bias, scale_a, scale_b)
        arrays += [each for each in extras if each is not None]
        key += tuple(each is None for each in extras)
    try:
        key = (key, *map(framework.signature, arrays))
    except AttributeError as error:
        raise TypeError("all of gemm's arrays must come from one library") from error

    call = _calls.get(key)
    if out is None:
        shape, dtype = call.output if call else _output_for(framework, a, b)
        arrays.insert(2, out := framework.empty(shape, dtype, a))
    if call is None:
        given = zip(_NAMES, (a, b, out, c, bias, scale_a, scale_b), strict=True)
        named = {name: array for name, array in given if array is not None}
        if len(_calls) >= MOST_PLANS:
            _calls.clear()
        call = _calls[key] = _plan_call(framework, named, alpha, beta, activation, variant)
    if call.ordinal == CPU or call.ordinal == framework.current_ordinal():
        _launch(framework, call, arrays)
    else:
        with framework.on_device(call.ordinal):
            _launch(framework, call, arrays)
    return out


def _launch(framework: Framework, call: _Call, arrays: list[Any]) -> None:
    arguments, plan, low_bits, stream = _Arguments(), call.plan, 0, 0
    addresses = list(map(framework.address, arrays))
    for role, address in zip(call.roles, addresses):  # noqa: B905, a keyword doubles zip's time
        arguments[role] = address
        low_bits |= address
    at_a, at_b, at_out = addresses[:3]
    size_a, size_b, size_out = call.sizes_bytes
    if -size_out < at_out - at_a < size_a or -size_out < at_out - at_b < size_b:
        raise ValueError("out overlaps a or b")
    if call.ordinal != CPU:
        if low_bits % GPU_ALIGNMENT:
            raise ValueError("on a GPU every array must start at a multiple of 16 bytes")
        arguments[_STREAM] = stream = framework.stream(call.ordinal)
    if not plan.workspace_bytes:
        return plan.launch(arguments)
    # The framework's allocator knows the stream, and any graph that is being captured.
    arguments[_WORKSPACE], owner = call.scratch.take(plan.workspace_bytes, stream)
    try:
        plan.launch(arguments)
    finally:
        call.scratch.give_back(owner)


def _output_for(framework: Framework, a: Any, b: Any) -> tuple[tuple[int, ...], Any]:
    return output_shape(a, b), framework.dtype_named(usual_output(a))


def _plan_call(
    framework: Framework,
    arrays: dict[str, Any],
    alpha: float,
    beta: float,
    activation: str | None,
    variant: str | None,
) -> _Call:
    problem, roles = problem_of(framework, arrays, alpha, beta, activation)
    if not getattr(getattr(arrays["out"], "flags", None), "writeable", True):
        raise ValueError("out is read-only")
    ordinal = framework.ordinal(arrays["a"])
    with framework.on_device(ordinal) if ordinal != CPU else nullcontext():
        kernels = _kernels(ordinal)
        plan = kernels.backend.own_plan(problem, variant or kernels.best_variant(problem))
    sizes_bytes = tuple(_reach_bytes(problem, role) for role in roles[:3])
    output = tuple(arrays["out"].shape), arrays["out"].dtype
    scratch = HOST_SCRATCH if ordinal == CPU else framework.gpu_scratch
    return _Call(plan, tuple(map(int, roles)), sizes_bytes, output, ordinal, scratch)


def _reach_bytes(problem: Problem, role: Role) -> int:
    """From a tensor's first element to the end of its last."""
    tensor = problem.tensors[role]
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True))
    return (last + 1) * FORMATS[tensor.format].bits // 8


@dataclass(frozen=True)
class _Kernels:
    backend: LibraryBackend
    device: str
    build: str
    options: dict[str, Any]

    def best_variant(self, problem: Problem) -> str:
        """The tuner's winner, or else the first choice of the library's cost model."""
        path = entry_path(problem, self.device, self.backend.version, self.build, self.options)
        return read_winner(path, "first") or self.backend.variants(problem)[0]


@functools.cache
def _kernels(ordinal: int) -> _Kernels:
    kind, name = ("cpu", "native") if ordinal == CPU else ("cuda", "hopper")
    options = yaml.safe_load((CONF / "backend" / f"{name}.yaml").read_bytes())
    spec = BackendSpec(name, {kind: Target(**options.pop("targets")[kind])})
    del options["variant"]
    options["search"] = "first"
    device = open_device(DeviceRequest(kind, max(ordinal, 0)))
    built = build(spec, device.info)
    backend = load(built, device, options)
    assert isinstance(backend, LibraryBackend)
    return _Kernels(backend, device.info.name, built.digest, options)
