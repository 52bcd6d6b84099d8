"""Calling a user's Python function in the way that it was written for.

It may fill an argument or return its result, and on a CPU it may want numpy or torch. Its
parameters and its code say which is likely; where they leave a doubt, the first launch decides.
"""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.backends.base import (
    Arguments,
    Launch,
    Plan,
    PlanAgain,
    ReturningLaunch,
    declared_precision,
)
from pipeline.backends.python_function import SCALAR_KEYWORDS, TENSOR_KEYWORDS, PythonBackend
from pipeline.backends.user_code import inspection
from pipeline.backends.user_code.in_memory import Function
from pipeline.backends.user_code.returned import NothingReturned
from pipeline.backends.user_code.signature import AS_LINEAR
from pipeline.backends.views import as_numpy, torch_wrapper, usual_wrapper
from pipeline.devices.base import Device
from pipeline.errors import BuildFailed, Unsupported, WrongOutput
from pipeline.problem import Problem
from pipeline.settings import OTHER_USUAL_FUNCTION, USUAL_FUNCTION, Arrays, Target


@dataclass(frozen=True)
class UsersKernel:
    function: Function
    prepare: Function | None
    variants: list[str]
    precision: str

    @classmethod
    def of(cls, function: Function, prepare: Function | None, file: object = None) -> "UsersKernel":
        """The function's own attributes come before its file's."""

        def declared(name: str, default: object) -> Any:
            return getattr(function, name, getattr(file, name, default))

        precision = declared("PRECISION", "")
        if isinstance(precision, dict):
            precision = " ".join(f"{name}={bits}" for name, bits in precision.items())
        if prepare := getattr(function, "prepare", prepare):
            names = [each.name for each in inspection.parameters_of(prepare)]
            if not names or {"a", "c", "d"} & {name.lower() for name in names}:
                raise BuildFailed(
                    f"prepare({', '.join(names)}) must take b, and may take scale_a, scale_b and "
                    "bias. It is untimed, so it is never shown A or the output"
                )
        return cls(function, prepare, list(map(str, declared("VARIANTS", ()))), str(precision))

    @classmethod
    def in_file(cls, module: ModuleType, file_name: str, name: str) -> "UsersKernel":
        names = [name, OTHER_USUAL_FUNCTION] if name == USUAL_FUNCTION else [name]
        function = next(filter(callable, (getattr(module, each, None) for each in names)), None)
        if function is None:
            raise BuildFailed(
                f"{file_name} defines no function {' or '.join(names)}. Name one: {file_name}:NAME"
            )
        prepare = getattr(module, "prepare", None)
        is_own_helper = any(each is prepare for each in inspection.objects_used_by(function))
        return cls.of(
            function, prepare if callable(prepare) and not is_own_helper else None, module
        )


@dataclass(frozen=True)
class _Way:
    returns: bool
    on_torch: bool  # on a CPU; a GPU has one kind of array


class UsersBackend:
    capturable = False
    version = ""
    activations = PythonBackend.activations

    def __init__(
        self, kernel: UsersKernel, device: Device, target: Target, grid: Mapping[str, object]
    ) -> None:
        arrays, self._transposes_b = target.arrays, target.signature == [AS_LINEAR]
        self._kernel, self._device, self._grid = kernel, device, grid
        self._precision = declared_precision(kernel.precision)
        self._on_cpu = device.info.kind == "cpu"
        if arrays == "numpy" and not self._on_cpu:
            raise Unsupported("arrays=numpy needs hw=cpu")
        self._ways = list(self._likely_ways(arrays))
        self._errors: list[Exception] = []  # of the ways that were tried
        self._is_settled = False
        self._backend = self._called(self._ways[0])

    def variants(self, problem: Problem) -> list[str]:
        return self._backend.variants(problem)

    def plan(self, problem: Problem, variant: str) -> Plan:
        plan, way = self._backend.plan(problem, variant), self._ways[len(self._errors)]

        def prepare(arguments: Arguments) -> object:
            assert plan.prepare
            return self._try(partial(plan.prepare, arguments), problem)

        def bind(arguments: Arguments) -> Launch:
            launch = plan.bind(arguments)

            def first_launch() -> None:
                self._try(launch, problem)
                if isinstance(launch, ReturningLaunch):
                    launch.discard()
                self._is_settled = True

            return launch if self._is_settled else first_launch

        def route(arguments: Arguments) -> str | None:
            parts = ["called with torch tensors" if way.on_torch else None, plan.route(arguments)]
            return "; ".join(filter(None, parts)) or None

        return replace(plan, bind=bind, route=route, prepare=plan.prepare and prepare)

    def _likely_ways(self, arrays: Arrays) -> Iterator[_Way]:
        function = self._kernel.function
        for returns in _may_return(function, self._grid):
            if arrays != "auto" or not self._on_cpu:
                yield _Way(returns, self._on_cpu and arrays == "torch")
                continue
            # A function that fills `d` has always been given numpy's, whatever it does with them.
            torch_first = inspection.is_annotated_for_torch(function) or (
                returns and inspection.is_written_with_torch(function)
            )
            yield from (_Way(returns, on_torch) for on_torch in (torch_first, not torch_first))

    def _called(self, way: _Way) -> PythonBackend:
        kernel, device = self._kernel, self._device
        wrap = as_numpy if self._on_cpu and not way.on_torch else None
        return PythonBackend(
            kernel.function,
            wrap or (torch_wrapper if way.on_torch else usual_wrapper)(device),
            names=kernel.variants,
            precision=self._precision,
            prepare_weights=kernel.prepare,
            returns_on=device if way.returns else None,
            keywords=self._grid,
            transposes_b=self._transposes_b,
        )

    def _try(self, step: Callable[[], object], problem: Problem) -> object:
        """Moves on to the next way, until a launch has worked."""
        try:
            return step()
        except (NotImplementedError, Unsupported, MemoryError):
            raise
        except Exception as error:
            if self._is_settled or type(error) is WrongOutput:
                raise
            way = self._ways[tried := len(self._errors)]
            error.add_note(self._describe(way, problem))
            self._errors.append(error)
            self._ways[tried + 1 :] = [
                each for each in self._ways[tried + 1 :] if _could_help(each, way, error)
            ]
            if self._ways[tried + 1 :]:
                self._backend = self._called(self._ways[tried + 1])
                raise PlanAgain from None
            errors, self._errors = self._errors, []
            self._backend = self._called(self._ways[0])
            raise next((e for e in errors if not _names_an_array(e)), errors[0]) from None

    def _describe(self, way: _Way, problem: Problem) -> str:
        kind = "torch tensors" if way.on_torch else "numpy arrays"
        other = f" (arrays={'numpy' if way.on_torch else 'torch'} changes that)"
        if not self._on_cpu:
            kind, other = "tensors on the GPU", " (hw=cpu changes that)"
        m, n, k = problem.m, problem.n, problem.k
        output = "" if way.returns else f", d[{m},{problem.output_columns}]"
        b = f"b[{n},{k}]" if self._transposes_b else f"b[{k},{n}]"
        return f"It was called as f(a[{m},{k}], {b}{output}), with {kind}{other}."


def _may_return(function: Function, grid: Mapping[str, object]) -> list[bool]:
    """Whether it returns its result: the likelier answer first."""
    parameters = inspection.parameters_of(function)
    positional = [each for each in parameters if each.kind in inspection.POSITIONAL]
    if isinstance(function, np.ufunc):
        return [True]
    if len(positional) < 3:
        takes_more = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        return [False, True] if takes_more else [True]
    third = positional[2]
    # A third parameter called c is the output, as in C = A·B.
    if third.name != "c" and third.name in (*SCALAR_KEYWORDS, *TENSOR_KEYWORDS, *grid):
        return [True]
    return [False] if third.default is third.empty else [True, False]


def _could_help(other: _Way, failed: _Way, error: Exception) -> bool:
    if isinstance(error, NothingReturned):
        return not other.returns
    if not other.on_torch or failed.on_torch or "torch" in sys.modules:
        return True
    # Importing torch takes seconds, so it needs a sign, such as a.float().
    return _names_an_array(error) and importlib.util.find_spec("torch") is not None


def _names_an_array(error: Exception) -> bool:
    """Such an error is more likely our choice of array than a fault of the function."""
    words = ("ndarray", "'Tensor' object", "positional argument")
    return isinstance(error, TypeError | AttributeError) and any(w in str(error) for w in words)
