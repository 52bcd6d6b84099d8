"""The Python mirror of kernels/abi.h."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from pipeline.errors import BuildFailed
from pipeline.problem import Precision, Problem, Role

Launch = Callable[[], object]


@dataclass(frozen=True)
class Arguments:
    """Device addresses for one launch."""

    data: Mapping[Role, int]
    workspace: int
    stream: int


@dataclass(frozen=True)
class Plan:
    precision: Precision
    bind: Callable[[Arguments], Launch]  # does all that it can ahead of the timed call
    workspace_bytes: int = 0
    route: Callable[[Arguments], str | None] = lambda arguments: None
    timeline: Callable[[Arguments], str | None] = lambda arguments: None


class Backend(Protocol):
    """Both methods raise Unsupported with the reason. A Python backend's module makes one in
    `load(device, options)`."""

    version: str  # of the library behind it, if any
    capturable: bool  # whether a graph can record its launches

    def variants(self, problem: Problem) -> list[str]:
        """The best guess first."""

    def plan(self, problem: Problem, variant: str) -> Plan: ...


def declared_precision(declaration: str) -> Callable[[Problem], Precision]:
    """From the words in a kernel's file. Raises BuildFailed."""
    try:
        Precision().lowered(declaration)
    except ValueError as error:
        raise BuildFailed(str(error)) from error
    return lambda problem: Precision.default(problem.accumulator).lowered(declaration)
