"""One backend on one case: its current variant, and the blame for whatever that does."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pipeline.backends.base import Arguments, Backend, Launch, Plan
from pipeline.backends.python_file import user_traceback
from pipeline.devices.base import Launching, Step
from pipeline.engine.execution.buffers import Buffers
from pipeline.engine.process.activity import ActivityBoard
from pipeline.errors import BuildFailed, KernelError, Unsupported
from pipeline.files import is_disk_full
from pipeline.numerics.input_set import InputSet
from pipeline.problem import Case
from pipeline.records.runs import Finding, Measurement

# Our own backends may compile on first use, which timeout_s is not meant to limit.
BUILT_IN_PLANNING_S = 600


class Retired(Exception):
    """A kernel is finished with, and may have left this worker unfit to judge the others."""

    def __init__(self, record: Measurement) -> None:
        self.record = record


@dataclass
class LoadedCase:
    """A case on the device."""

    case: Case
    timed: InputSet
    buffers: Buffers


@contextmanager
def attempt(board: ActivityBoard, record: Measurement, step: str, limit_s: float) -> Iterator[None]:
    """Whatever goes wrong inside is the backend's doing. Only its refusals pass through."""
    board.post(record.key, step, limit_s)
    try:
        yield
    except (Unsupported, BuildFailed, Retired):
        raise
    except NotImplementedError as error:
        raise Unsupported(str(error) or "it raised NotImplementedError") from error
    except BaseException as error:
        if is_disk_full(error):  # such as under a compiler's cache
            raise
        cause = str(error) if isinstance(error, KernelError) else user_traceback(error)
        record.stopped, record.reason = "crashed", f"while {step}: {cause}"
        raise Retired(record) from error
    finally:
        board.post("", "checking outputs")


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
    estimate_us: float = math.inf  # of one launch
    turns_s: float = 0  # on a CPU: how long its timed turns took,
    waited_s: float = 0  # and how long its threads waited for a core in them
    next_variants: list[str] = field(default_factory=list)  # should this one prove wrong
    timed_checksums: set[int] = field(default_factory=set)
    sequences: dict[object, Step] = field(default_factory=dict)  # recorded graphs
    _plan: Plan | None = None
    _workspace: int = 0
    _launches: dict[int, Launch] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.record.stopped is None

    @property
    def plan(self) -> Plan:
        assert self._plan is not None
        return self._plan

    @contextmanager
    def attempt(self, step: str, launches: int = 1) -> Iterator[None]:
        if self.record.variant and (self.record.candidates or self.next_variants):
            step += f" ({self.record.variant})"
        with attempt(self.board, self.record, step, self.limit_s(step, launches)):
            yield

    def limit_s(self, step: str, launches: int) -> float:
        if step.startswith("planning") and not self.is_users:
            return BUILT_IN_PLANNING_S
        expected_s = launches * self.estimate_us / 1e6 if launches > 1 else 0
        return self.timeout_s + (2 * expected_s if math.isfinite(expected_s) else 0)

    def use(self, variant: str) -> None:
        """Raises Unsupported."""
        self.release()
        device, record = self.loaded.buffers.device, self.record
        record.variant, self.estimate_us = variant, math.inf
        with self.attempt("planning"):
            plan = self.backend.plan(self.loaded.case.problem, variant)
        self._plan = plan = replace(plan, precision=plan.precision.lowered(self.declared))
        record.precision, record.workspace_bytes = plan.precision, plan.workspace_bytes
        if plan.workspace_bytes:
            try:
                self._workspace = device.allocate(plan.workspace_bytes)
            except MemoryError as error:
                raise Unsupported(f"no room for {plan.workspace_bytes} workspace bytes") from error
            device.fill(self._workspace, 0, plan.workspace_bytes)

    def release(self) -> None:
        self.sequences.clear()
        self._launches.clear()
        self._plan = None
        if self._workspace:
            self.loaded.buffers.device.free(self._workspace)
            self._workspace = 0

    @property
    def has_launched(self) -> bool:
        return bool(self._launches)

    def arguments(self, slot: int) -> Arguments:
        return self.loaded.buffers.arguments(slot, self._workspace)

    def launch(self, slot: int) -> Launch:
        if slot not in self._launches:
            self._launches[slot] = self.plan.bind(self.arguments(slot))
        return self._launches[slot]

    def refuse(self, error: Unsupported) -> None:
        self.record.stopped, self.record.reason = "unsupported", str(error)

    def fail(self, finding: Finding) -> None:
        record = self.record
        record.stopped, record.reason, record.finding = "wrong", finding.reason, finding
        # A stray thread or write of its could be blamed on the next kernel.
        if self.is_users and (self.loaded.buffers.device.info.kind == "cpu" or not finding.failure):
            raise Retired(record)
