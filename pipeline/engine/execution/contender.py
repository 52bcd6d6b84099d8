"""One backend on one case."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from pipeline.backends.base import Backend, Plan, require_known_activation
from pipeline.devices.base import Device, Launching
from pipeline.engine.execution.blame import BUILT_IN_PLANNING_S, Retired, attempt
from pipeline.engine.execution.buffers import Buffers
from pipeline.engine.execution.planned import PlannedVariant
from pipeline.engine.process.activity import ActivityBoard
from pipeline.errors import Unsupported
from pipeline.numerics.float_mode import own_float_mode
from pipeline.numerics.input_set import InputSet
from pipeline.problem import Case
from pipeline.records.runs import Finding, Measurement


@dataclass(frozen=True)
class LoadedCase:
    """A case on the device, which its contenders share."""

    case: Case
    timed: InputSet
    buffers: Buffers


@dataclass(eq=False)
class Contender:
    record: Measurement
    backend: Backend
    loaded: LoadedCase
    board: ActivityBoard
    timeout_s: float
    is_users: bool  # and so is held to the checks for shortcuts too
    launching: Launching = "direct"
    declared: str = ""  # a lower precision, from the command line
    surrounded: Callable[[], AbstractContextManager[None]] = nullcontext  # by its own modules
    next_variants: list[str] = field(default_factory=list)  # should this one prove wrong
    _planned: PlannedVariant | None = None

    @property
    def is_running(self) -> bool:
        return self.record.stopped is None

    @property
    def device(self) -> Device:
        return self.loaded.buffers.device

    @property
    def planned(self) -> PlannedVariant:
        assert self._planned is not None
        return self._planned

    @property
    def plan(self) -> Plan:
        return self.planned.plan

    @contextmanager
    def attempt(self, step: str, launches: int = 1) -> Iterator[None]:
        """Blames this backend for whatever goes wrong inside, or takes too long."""
        limit_s = self.timeout_s
        if step == "planning" and not self.is_users:
            limit_s = BUILT_IN_PLANNING_S
        elif launches > 1 and math.isfinite(self.planned.estimate_us):
            limit_s += 2 * launches * self.planned.estimate_us / 1e6
        if self.record.variant and (self.record.candidates or self.next_variants):
            step += f" ({self.record.variant})"
        blamed = attempt(self.board, self.record, step, limit_s)
        with blamed, self.surrounded(), own_float_mode(self.backend):
            yield

    def use(self, variant: str) -> None:
        """Raises Unsupported."""
        require_known_activation(self.backend, self.loaded.case.problem)
        self.release()
        record = self.record
        record.variant = variant
        with self.attempt("planning"):
            plan = self.backend.plan(self.loaded.case.problem, variant)
        plan = replace(plan, precision=plan.precision.lowered(self.declared))
        record.precision, record.workspace_bytes = plan.precision, plan.workspace_bytes
        record.prepared = plan.prepare is not None
        self._planned = PlannedVariant(plan, self.loaded.buffers)

    def release(self) -> None:
        self._planned = None

    def refuse(self, error: Unsupported) -> None:
        self.record.stopped, self.record.reason = "unsupported", str(error)

    def fail(self, finding: Finding) -> None:
        record = self.record
        record.stopped, record.reason, record.finding = "wrong", finding.reason, finding
        # A stray thread or write of its could be blamed on the next kernel.
        if self.is_users and (self.device.info.kind == "cpu" or not finding.failure):
            raise Retired(record)
