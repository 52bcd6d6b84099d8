"""The `numba_cuda` backend on a GPU. Kernels are launched through the driver, so that a graph can
record them."""

import ctypes
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pipeline.kernels.python.numba_mma.compiling import compile_all, compiled, numba_versions
from pipeline.kernels.python.numba_mma.design import ENTRY, Design, Packing
from pipeline.kernels.python.numba_mma.launches import (
    LEAST_CAPABILITY,
    Card,
    Schedule,
    list_variants,
    precision_of,
    schedule_named,
)

from pipeline.backends.abi import MAX_ROLES
from pipeline.backends.base import Arguments, Backend, Launch, Plan
from pipeline.compiler.ahead import build_ahead
from pipeline.devices.base import Device
from pipeline.devices.driver import Driver
from pipeline.devices.gpu import Gpu
from pipeline.problem import Problem, Role

MOST_SHARED_BYTES = 97  # CUdevice_attribute
DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute


class TensorCoreBackend:
    capturable = True

    def __init__(self, gpu: Gpu) -> None:
        self.version, self._gpu = numba_versions(), gpu
        handle = gpu.driver.get("device", gpu.ordinal, kind=ctypes.c_int)
        shared = gpu.driver.get("device_attribute", MOST_SHARED_BYTES, handle, kind=ctypes.c_int)
        self.card = Card(int(gpu.info.arch.removeprefix("sm_").rstrip("a")), gpu.info.cores, shared)
        self._functions: dict[Design | Packing, int] = {}

    def variants(self, problem: Problem) -> list[str]:
        if self._is_plain(problem):
            return self._plain.variants(problem)
        return list_variants(problem, self.card)

    def compile_variants(self, problem: Problem, variants: list[str]) -> None:
        compile_all(self._missing_designs(problem, variants), self.card.capability)

    def compile_ahead(self, problem: Problem, variants: list[str]) -> None:
        for design in self._missing_designs(problem, variants):
            build_ahead(compiled, design, self.card.capability)

    def plan(self, problem: Problem, variant: str) -> Plan:
        if self._is_plain(problem):
            return self._plain.plan(problem, variant)
        own = self.own_plan(problem, variant)
        return Plan(precision_of(problem, self.card), own.bind, own.workspace_bytes)

    def own_plan(self, problem: Problem, variant: str) -> "TensorCorePlan":
        schedule = schedule_named(problem, self.card, variant)
        functions = {design: self._function(design) for design in schedule.designs}
        return TensorCorePlan(self._gpu.driver, schedule, functions)

    def _missing_designs(self, problem: Problem, variants: list[str]) -> list[Design | Packing]:
        if self._is_plain(problem):
            return []
        schedules = [schedule_named(problem, self.card, each) for each in variants]
        return [d for each in schedules for d in each.designs if d not in self._functions]

    def _is_plain(self, problem: Problem) -> bool:
        """Tensor cores have no fp32, and older ones lack our instructions."""
        return problem.a.format == "fp32" or self.card.capability < LEAST_CAPABILITY

    @functools.cached_property
    def _plain(self) -> Backend:
        from pipeline.kernels.python.numba_cuda_tiled import TiledBackend

        return TiledBackend(self._gpu)

    def _function(self, design: Design | Packing) -> int:
        if design not in self._functions:
            driver = self._gpu.driver
            module = self._gpu.load(compiled(design, self.card.capability).read_bytes())
            function = driver.get("module_function", module, ENTRY.encode())
            shared_bytes = design.shared_bytes if isinstance(design, Design) else 0
            driver.call("function_set_attribute", function, DYNAMIC_SHARED_BYTES, shared_bytes)
            self._functions[design] = function
        return self._functions[design]


class TensorCorePlan:
    needs_zeroed_workspace = False  # `launch` zeroes the little that needs it

    def __init__(
        self, driver: Driver, schedule: Schedule, functions: Mapping[Design | Packing, int]
    ) -> None:
        self._driver, self._schedule, self._functions = driver, schedule, functions
        self.workspace_bytes = schedule.workspace_bytes

    def bind(self, arguments: Arguments) -> Launch:
        launches = self._schedule.launches(arguments.data, arguments.workspace)
        values = [list(_flattened(each.arguments)) for each in launches]

        def launch_all() -> None:
            for launch, its_values in zip(launches, values, strict=True):
                pointers = (ctypes.c_void_p * len(its_values))(*map(ctypes.addressof, its_values))
                sizes = (*launch.grid, 1, launch.threads, 1, 1, launch.shared_bytes)
                function = self._functions[launch.design]
                self._driver.call("launch", function, *sizes, arguments.stream, pointers, 0)

        return launch_all

    def launch(self, struct: Any) -> None:
        """For `pipeline.gemm`, whose workspace is anybody's. It passes the ABI's pointers."""
        workspace, stream = struct[MAX_ROLES] or 0, struct[MAX_ROLES + 1] or 0
        if self._schedule.zeroed_bytes:
            self._driver.call("fill", workspace, 0, self._schedule.zeroed_bytes, stream)
        self.bind(Arguments({role: struct[role] for role in Role}, workspace, stream))()


def _flattened(arguments: tuple[Any, ...]) -> Iterator[ctypes.c_double | ctypes.c_int64]:
    """numba makes a parameter of each number in a tuple."""
    for each in arguments:
        if isinstance(each, tuple):
            yield from _flattened(each)
        else:
            yield ctypes.c_double(each) if isinstance(each, float) else ctypes.c_int64(each)


def load(device: Device, options: Mapping[str, object]) -> TensorCoreBackend:
    assert isinstance(device, Gpu)
    return TensorCoreBackend(device)
