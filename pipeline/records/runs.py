"""What the stages hand to one another. A new field needs a default, so that older files load."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from pipeline.problem import Precision
from pipeline.records.device import DeviceInfo
from pipeline.records.results import SCHEMA, Candidate, Failure, Reading, Status
from pipeline.records.soak import BurnIn
from pipeline.settings import Job

STAND_IN_SUFFIX = " (bf16)"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """Written by `plan`; the later stages take their settings from it."""

    schema: int = SCHEMA
    id: str
    created: str
    overrides: list[str]
    multirun: bool
    jobs: list[Job]
    notes: list[str] = field(default_factory=list)
    call: str = ""  # of Python, where that and no command made the results


@dataclass(frozen=True)
class Finding:
    """What the check made of one launch's outputs."""

    reason: str | None = None  # None if all is right
    failure: Failure | None = None
    max_error: float | None = None
    relative_error: float | None = None
    bound_used: float | None = None


@dataclass(kw_only=True)
class Measurement:
    """One backend on one case, filled in as the run goes."""

    backend: str
    stopped: Status | None = None  # why it did not finish, if it did not
    reason: str | None = None
    may_be_machines: bool = False  # the fault that stopped it, so that resuming tries again
    remarks: list[str] = field(default_factory=list)  # further lines of its row's reason
    stand_in: bool = False  # the baseline's bf16 run, in place of a dtype that it refused
    simulated: bool = False
    build: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    variant: str | None = None
    route: str | None = None
    precision: Precision | None = None
    workspace_bytes: int | None = None
    prepared: bool = False
    candidates: list[Candidate] = field(default_factory=list)
    finding: Finding | None = None  # the first failure, or else the timed set's errors
    kept_tensors: str | None = None  # the folder with the inputs and outputs that failed
    timing_method: str | None = None
    rotation_bytes: int | None = None
    cpu_threads: int | None = None
    cpu_wait: float | None = None
    samples_us: list[float] = field(default_factory=list)
    samples_waited: list[float | None] = field(default_factory=list)
    samples_pace_us: list[float] = field(default_factory=list)
    unhindered: list[float] = field(default_factory=list)
    unhindered_pace_us: list[float] = field(default_factory=list)
    telemetry: list[Reading] = field(default_factory=list)
    deterministic: bool | None = None
    launches_timed: int = 0
    launches_checked: int = 0
    soak: BurnIn | None = None
    counters: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)  # relative to the record's folder

    @property
    def key(self) -> str:
        return self.backend + STAND_IN_SUFFIX if self.stand_in else self.backend


@dataclass(frozen=True, kw_only=True)
class Run:
    """Written by `run`, for one case under one job's settings."""

    schema: int = SCHEMA
    id: str
    measured_at: str
    fingerprint: str  # of the code, libraries and device; another one means measuring again
    device: DeviceInfo | None
    environment: dict[str, str]
    measurements: list[Measurement] = field(default_factory=list)
    quantization_error: float | None = None
    loaded_files: dict[str, str] = field(default_factory=dict)  # by users' kernels, and their state


@dataclass(frozen=True, kw_only=True)
class Verdicts:
    """Written by `validate`."""

    schema: int = SCHEMA
    run: str  # the id of the run that they judge
    findings: list[Finding | None]  # in the order of its measurements
