"""From addresses to one launch. This runs on every call, so it decides all that it can ahead."""

import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from pipeline.api.frameworks import CPU, Framework
from pipeline.api.plans import VENDOR, Kernels
from pipeline.backends.abi import MAX_ROLES, CArguments
from pipeline.backends.base import PREPARED_ROLES, Arguments
from pipeline.backends.library import LibraryPlan
from pipeline.devices.gpu import Gpu
from pipeline.kernels.python.numba_mma.backend import TensorCorePlan
from pipeline.problem import Role
from pipeline.problem.tensors import round_up

GPU_ALIGNMENT, PREPARED_ALIGNMENT = 16, 256

# Takes an address for each role, and `prepared=` that of what the plan's prepare step wrote.
Launch = Callable[..., None]
Enqueue = Callable[[bytes], None]  # takes a gemm_arguments
Plan: TypeAlias = LibraryPlan | TensorCorePlan


class _Thread(threading.local):
    def __init__(self) -> None:
        self.activated: set[int] = set()
        self.workspace: tuple[int, int, Any] = 0, 0, None  # on the CPU: bytes, address and owner


_thread = _Thread()


def launcher(
    framework: Framework,
    kernels: Kernels,
    plan: Plan,
    roles: Sequence[Role],
    is_prepared: bool = True,
    openmp: int = 0,
) -> Launch:
    """Weights that are not prepared yet are prepared on each launch, behind the workspace.

    On a CPU, `openmp` lends the caller's threads: see kernels/cpu/pool.h.
    """
    enqueue, pack, needed = _enqueue(kernels, plan), _packer(tuple(roles)), plan.workspace_bytes
    if not is_prepared and isinstance(plan, LibraryPlan) and plan.prepared_bytes:
        start = round_up(needed, PREPARED_ALIGNMENT)
        enqueue, needed = partial(_prepare_first, plan, start), start + plan.prepared_bytes
    if kernels.ordinal == CPU:
        assert not plan.needs_zeroed_workspace
        return _on_cpu(needed, openmp, pack, enqueue)
    return _on_gpu(framework, kernels, needed, plan.needs_zeroed_workspace, pack, enqueue)


def _prepare_first(plan: LibraryPlan, start: int, packed: bytes) -> None:
    arguments = CArguments.from_buffer_copy(packed)
    arguments.prepared = arguments.workspace + start
    data = {role: arguments.data[role] for role in PREPARED_ROLES}
    plan.prepare(Arguments(data, arguments.workspace, arguments.stream, arguments.prepared))
    plan.launch(bytes(arguments))


def _on_cpu(needed: int, openmp: int, pack: Callable[..., bytes], enqueue: Enqueue) -> Launch:
    def launch(*addresses: int, prepared: int = 0) -> None:
        size, workspace, owner = _thread.workspace
        if size < needed:
            owner = np.empty(needed, np.uint8)
            size, workspace, owner = _thread.workspace = needed, owner.ctypes.data, owner
        enqueue(pack(*addresses, workspace, openmp, prepared))

    return launch


def _on_gpu(
    framework: Framework,
    kernels: Kernels,
    needed: int,
    needs_zeros: bool,
    pack: Callable[..., bytes],
    enqueue: Enqueue,
) -> Launch:
    gpu, ordinal, scratch = kernels.device, kernels.ordinal, framework.gpu_scratch
    assert isinstance(gpu, Gpu) and scratch
    current_ordinal, current_stream = framework.current_ordinal, framework.stream

    def launch(*addresses: int, prepared: int = 0) -> None:
        if ordinal != current_ordinal():
            with framework.on_device(ordinal):
                return launch(*addresses, prepared=prepared)
        if ordinal not in _thread.activated:  # a framework binds a context only as it needs to
            gpu.activate()
            _thread.activated.add(ordinal)
        stream = current_stream(ordinal)
        if not needed:
            return enqueue(pack(*addresses, 0, stream, prepared))
        # The framework's allocator knows the stream, and any graph that is being captured.
        workspace, owner = scratch.take(needed, stream)
        try:
            if needs_zeros:
                gpu.driver.call("fill", workspace, 0, needed, stream)
            enqueue(pack(*addresses, workspace, stream, prepared))
        finally:
            scratch.give_back(owner)

    return launch


def _enqueue(kernels: Kernels, plan: Plan) -> Enqueue:
    if isinstance(plan, TensorCorePlan):
        return lambda arguments: plan.launch(memoryview(arguments).cast("P"))
    if kernels.name != VENDOR:
        return plan.launch
    lock = threading.Lock()  # its plan holds the bias's address during a launch

    def enqueue(arguments: bytes) -> None:
        with lock:
            plan.launch(arguments)

    return enqueue


@cache
def _packer(roles: tuple[Role, ...]) -> Callable[..., bytes]:
    """gemm_arguments is all pointers, and packing them is far quicker than filling a structure."""
    layout = "".join("P" if role in roles else "8x" for role in range(MAX_ROLES)) + "PPP"
    pack = struct.Struct(layout).pack
    if list(roles) == sorted(roles):
        return pack
    in_order = itemgetter(*map(roles.index, sorted(roles)), -3, -2, -1)
    return lambda *pointers: pack(*in_order(pointers))
