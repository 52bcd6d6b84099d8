"""The Python mirror of kernels/abi.h."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.errors import BuildFailed, Unsupported
from pipeline.problem import Activation, Precision, Problem, Role

Launch = Callable[[], object]

# All that a plan's `prepare` step is shown. Without A it cannot work out a result.
PREPARED_ROLES = (
    *(Role.B, Role.BIAS, Role.ZERO_B, Role.SCALE_INDEX),
    *(Role.SCALE_A, Role.SCALE_B, Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B),
)

# Any backend may be asked for these. The others change D's shape, so it must know of them.
SHAPE_KEEPING_ACTIVATIONS = frozenset(each for each in Activation if each <= Activation.DGELU)


class ReturningLaunch(ABC):
    """A launch that allocates its own output. Only the call is timed."""

    @abstractmethod
    def __call__(self) -> None: ...

    @abstractmethod
    def collect(self) -> None:
        """Copy the call's result into D."""

    @abstractmethod
    def discard(self) -> None:
        """Spoil the result and let go of it, so that no later call is handed a right answer."""


class PlanAgain(Exception):
    """A first launch failed, and the backend has another way to try."""


@dataclass(frozen=True)
class Arguments:
    """Device addresses for one launch."""

    data: Mapping[Role, int]
    workspace: int
    stream: int
    prepared: Any = None  # what the plan's `prepare` step made of these weights
    owner: object = None  # the addresses stay valid for as long as this is held


@dataclass(frozen=True)
class TileLog:
    """Device addresses at which a launch notes which SM worked on which part of D."""

    count: int
    tiles: int
    capacity: int


@dataclass(frozen=True)
class Plan:
    precision: Precision
    bind: Callable[[Arguments], Launch]  # does all that it can ahead of the timed call
    workspace_bytes: int = 0
    route: Callable[[Arguments], str | None] = lambda arguments: None
    timeline: Callable[[Arguments], str | None] = lambda arguments: None
    # Untimed, for each copy of the weights. It gets `prepared_bytes` of memory at `prepared`.
    prepare: Callable[[Arguments], object] | None = None
    prepared_bytes: int = 0
    updates_output: bool = False  # it finds C in D, as in BLAS
    bind_logged: Callable[[Arguments, TileLog], Launch] | None = None  # see kernels/tile_log.h


class Backend(Protocol):
    """Both methods raise Unsupported with the reason. A Python backend's module makes one in
    `load(device, options)`.

    One that compiles on demand may add `compile_variants(problem, variants)`, which the tuner
    calls first, so that they can be built side by side. Ours also have `compile_ahead`, which takes
    the same and returns at once. One that was written for SwiGLU, whose D is half as wide as B,
    says so with `activations`, the set of those that it may be shown.
    """

    version: str  # of the library behind it, if any
    capturable: bool  # whether a graph can record its launches

    def variants(self, problem: Problem) -> list[str]:
        """The best guess first."""

    def plan(self, problem: Problem, variant: str) -> Plan: ...


def require_known_activation(backend: object, problem: Problem) -> None:
    """A kernel that takes D for N columns wide would write far past its end."""
    if problem.activation not in getattr(backend, "activations", SHAPE_KEEPING_ACTIVATIONS):
        raise Unsupported(
            f"it does not say that it has {problem.activation.name.lower()}, whose D is half as "
            "wide as B: docs/reference/swiglu.md shows how a kernel says so"
        )


def declared_precision(declaration: str) -> Callable[[Problem], Precision]:
    """From the words in a kernel's file. Raises BuildFailed."""
    try:
        Precision().lowered(declaration)
    except ValueError as error:
        raise BuildFailed(str(error)) from error
    return lambda problem: Precision.default(problem.accumulator).lowered(declaration)
