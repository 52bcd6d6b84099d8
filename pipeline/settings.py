"""The typed form of the configuration. conf/ explains each key and holds its default."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, with_config

from pipeline.identity import added, incidental
from pipeline.problem import Case

Search = Literal["first", "heuristic", "exhaustive"]
Profile = Literal["ncu", "sanitizer", "timeline", "rocprof", "thread_trace"]
Arrays = Literal["auto", "numpy", "torch"]
Scalar = bool | int | float | str
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=0.95)]

USUAL_FUNCTION = "gemm"  # of a kernel file, unless FILE:name picks another
OTHER_USUAL_FUNCTION = "matmul"
AS_A_MODULE = ("python", "-m", "pipeline")

strict = with_config(ConfigDict(extra="forbid"))


@strict
@dataclass(frozen=True)
class Hardware:
    name: str
    kind: Literal["cpu", "cuda", "hip"]
    match: str | None
    baseline: str
    backends: list[str]
    default_shape: str
    peak_gbps: Positive | None
    peak_clock_mhz: Positive | None
    peak_tflops: dict[str, Positive]


@strict
@dataclass(frozen=True)
class Timing:
    """Each mode's file sets the fields that it uses."""

    mode: Literal["burst", "sustained", "single"]
    statistic: Literal["median", "mean", "best"] = "median"
    launch: Literal["auto", "graph", "gate", "direct"] = "auto"
    turns: PositiveInt = 25
    turn_ms: Positive = 2
    rest: NonNegative = 3
    budget_s: Positive = 2
    warmup_s: NonNegative = 0
    warmup: NonNegativeInt = 0
    repeats: PositiveInt = 1
    clock: Literal["device", "host"] = "device"
    cache: Literal["hot", "flush", "rotate", "rotate_flush"] = "rotate"


@strict
@dataclass(frozen=True)
class Tuning:
    search: Search
    candidates: PositiveInt
    budget_s: Positive
    warmup: NonNegativeInt
    repeats: PositiveInt
    cache: bool


@strict
@dataclass(frozen=True)
class Target:
    """A backend on one kind of device: a Python module, sources to compile, or a user's file."""

    module: str | None = None
    sources: list[str] = field(default_factory=list)  # globs under kernels/
    file: str | None = None
    function: str = USUAL_FUNCTION
    precision: str = ""  # declared for it on the command line
    archs: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    simulated: bool = False
    entry_point: str | None = added(lambda: None)  # an installed package's, in place of `module`
    packages: list[str] = added(list)  # imported by `module`; a new version means measuring again
    signature: list[str] = added(list)  # the order of a plain C function's arguments
    arrays: Arrays = added(lambda: "auto")
    in_memory: Annotated[Any, Field(exclude=True)] = added(lambda: None)  # a caller's own function

    @property
    def is_users(self) -> bool:
        return bool(self.file or self.in_memory)


@strict
@dataclass(frozen=True)
class BackendSpec:
    name: str
    targets: dict[str, Target]
    variant: str | None = None
    search: Search | None = None
    options: dict[str, Scalar | None] = field(default_factory=dict)
    grid: dict[str, Scalar] = added(dict)  # this point's values, which `name` ends with
    is_named: bool = incidental(bool)  # the user asked for it, and not just its hardware

    @property
    def is_users(self) -> bool:
        return any(target.is_users for target in self.targets.values())

    @property
    def kernel_name(self) -> str:
        """What all the points of its grid share."""
        return self.name.removesuffix(grid_suffix(self.grid))


def grid_suffix(point: dict[str, Scalar]) -> str:
    return "".join(f" {axis}={value}" for axis, value in point.items())


@dataclass(frozen=True)
class Settings:
    """Everything about a job but its cases."""

    hw: Hardware
    device: NonNegativeInt
    driver: str | None
    backends: list[BackendSpec]  # the baseline first
    timing: Timing
    tune: Tuning
    validate: bool
    reference: Literal["auto", "gpu", "cpu"]
    timeout_s: Positive
    profile: Profile | None
    repeat: int
    inputs: str | None
    metric_names: Literal["superbench"] | None
    probe: dict[str, Any] | None
    soak: Positive | None = added(lambda: None)  # in seconds
    soak_memory: Share | None = added(lambda: None)

    @property
    def baseline(self) -> str:
        return self.backends[0].name


@dataclass(frozen=True)
class Layer:
    """One of a model's layers that a case is timed for."""

    name: str
    tokens: int
    error: float | None  # its own quantization_error


@dataclass(frozen=True)
class PlannedCase:
    id: str  # stored, so that a release whose cases hash differently still finds the records
    case: Case
    calls: int = 1
    name: str = ""
    file_time_us: float | None = None  # as in CaseRow
    unexplained_share: float | None = None
    model: str = added(str)
    layers: list[Layer] = added(list)
    inputs: str = added(str)  # the file that holds the first of those layers


@dataclass(frozen=True)
class Job:
    key: str  # names the folder of its records, and is stored for the same reason
    settings: Settings
    cases: list[PlannedCase]
    overrides: list[str]  # those that a command to reproduce one of its cases must repeat
    program: list[str] = incidental(lambda: [*AS_A_MODULE])  # with --config-dir, if it had one
