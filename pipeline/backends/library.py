"""A shared library that exports kernels/abi.h."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import byref
from dataclasses import asdict, fields

from pipeline.backends import abi
from pipeline.backends.abi import CPlanned, CPrecision, CProblem, CText
from pipeline.backends.base import (
    SHAPE_KEEPING_ACTIVATIONS,
    Arguments,
    Launch,
    Plan,
    TileLog,
    require_known_activation,
)
from pipeline.errors import BuildFailed, KernelError, Unsupported
from pipeline.problem import Activation, Precision, Problem, Role

REQUIRED = ("gemm_variants", "gemm_plan", "gemm_launch", "gemm_destroy")
VARIANTS_BYTES = 4 << 20
TIMELINE_BYTES = 256 << 20


def require_ok(status: int, reply: CText) -> None:
    if status != abi.OK:
        kind = Unsupported if status == abi.UNSUPPORTED else KernelError
        raise kind(reply.read() or f"returned status {status}")


def known_activations(library: ctypes.CDLL) -> frozenset[Activation]:
    knows = getattr(library, "gemm_knows_activation", lambda activation: 0)
    return SHAPE_KEEPING_ACTIVATIONS | {each for each in Activation if knows(int(each))}


class LibraryPlan:
    """Owns the library's plan, and the problem that it may point into."""

    def __init__(
        self,
        library: ctypes.CDLL,
        problem: CProblem,
        options: bytes,
        name: bytes,
        usual: CPrecision,
    ) -> None:
        self._library, self._problem, self.reply = library, problem, CText.empty()
        self._asked, self._planned = (options, name, usual), CPlanned(precision=usual)
        arguments = (byref(problem), options, name, byref(self._planned), self.reply)
        require_ok(library.gemm_plan(*arguments), self.reply)
        self.handle = ctypes.c_void_p(self._planned.plan)
        weakref.finalize(self, library.gemm_destroy, self.handle).atexit = False
        self.workspace_bytes: int = self._planned.workspace_bytes
        is_scratch = getattr(library, "gemm_workspace_is_scratch", None)
        self.needs_zeroed_workspace = not (is_scratch and is_scratch(self.handle))

    @property
    def precision(self) -> Precision:
        return Precision(*(getattr(self._planned.precision, f.name) for f in fields(Precision)))

    def with_rows(self, m: int) -> "LibraryPlan":
        """For one product in which only A and D, both row-major, have M rows.

        It skips describing the problem anew, which takes far longer than planning it.
        """
        problem = CProblem.from_buffer_copy(self._problem)
        problem.m = problem.tensors[Role.A].rows = problem.tensors[Role.D].rows = m
        return LibraryPlan(self._library, problem, *self._asked)

    @property
    def prepared_bytes(self) -> int:
        """0 for a plan that has no `prepare` step."""
        if not hasattr(self._library, "gemm_prepare"):
            return 0
        self._library.gemm_prepared_bytes.restype = ctypes.c_int64
        return int(self._library.gemm_prepared_bytes(self.handle))

    def prepare(self, arguments: Arguments) -> object:
        struct = byref(abi.c_arguments(arguments))
        require_ok(self._library.gemm_prepare(self.handle, struct, self.reply), self.reply)
        return arguments.prepared

    def bind(self, arguments: Arguments) -> Launch:
        struct = byref(abi.c_arguments(arguments))
        return lambda: self.launch(struct)

    def bind_logged(self, arguments: Arguments, log: TileLog) -> Launch:
        structs = byref(abi.c_arguments(arguments)), byref(abi.CTileLog(**asdict(log)))
        launch = self._library.gemm_launch_logged
        return lambda: require_ok(launch(self.handle, *structs, self.reply), self.reply)

    def launch(self, struct: object) -> None:
        if status := self._library.gemm_launch(self.handle, struct, self.reply):
            require_ok(status, self.reply)

    def route(self, arguments: Arguments) -> str | None:
        return self._ask("gemm_route", arguments, 4096)

    def timeline(self, arguments: Arguments) -> str | None:
        return self._ask("gemm_timeline", arguments, TIMELINE_BYTES)

    def _ask(self, name: str, arguments: Arguments, capacity: int) -> str | None:
        if not hasattr(self._library, name):
            return None
        reply, struct = CText.empty(capacity), abi.c_arguments(arguments)
        require_ok(getattr(self._library, name)(self.handle, byref(struct), reply), reply)
        return reply.read() or None


class LibraryBackend:
    capturable = True

    def __init__(self, library: ctypes.CDLL, options: Mapping[str, object]) -> None:
        if missing := [name for name in REQUIRED if not hasattr(library, name)]:
            raise BuildFailed(f"it exports gemm_launch, but not {', '.join(missing)}")
        if hasattr(library, "gemm_prepare") != hasattr(library, "gemm_prepared_bytes"):
            raise BuildFailed(
                "it must export both gemm_prepare and gemm_prepared_bytes, or neither"
            )
        self._library, self.activations = library, known_activations(library)
        self._options = "".join(
            f"{key}={int(value) if isinstance(value, bool) else value}\n"
            for key, value in options.items()
            if value is not None
        ).encode()
        self._listing = CText.empty(VARIANTS_BYTES)
        reply = CText.empty()
        if hasattr(library, "gemm_version"):
            require_ok(library.gemm_version(reply), reply)
        self.version = reply.read()

    def variants(self, problem: Problem) -> list[str]:
        require_known_activation(self, problem)
        struct, reply = abi.c_problem(problem), self._listing
        reply.text[0] = b"\0"
        require_ok(self._library.gemm_variants(byref(struct), self._options, reply), reply)
        return reply.read().splitlines()

    def own_plan(self, problem: Problem, variant: str) -> LibraryPlan:
        require_known_activation(self, problem)
        usual = CPrecision(**asdict(Precision.default(problem.accumulator)))
        struct = abi.c_problem(problem)
        return LibraryPlan(self._library, struct, self._options, variant.encode(), usual)

    def plan(self, problem: Problem, variant: str) -> Plan:
        own = self.own_plan(problem, variant)
        return Plan(
            *(own.precision, own.bind, own.workspace_bytes, own.route, own.timeline),
            prepare=own.prepare if own.prepared_bytes else None,
            prepared_bytes=own.prepared_bytes,
            bind_logged=own.bind_logged if hasattr(self._library, "gemm_launch_logged") else None,
        )
