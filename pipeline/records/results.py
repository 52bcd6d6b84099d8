"""The lines of results.jsonl. A new field needs a default, so that older files still load."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pipeline.errors import UsageError
from pipeline.files import write_text
from pipeline.records.soak import BurnIn

SCHEMA = 1
RESULTS_FILE = "results.jsonl"

Status = Literal[
    "ok", "unchecked", "unsupported", "build_failed", "wrong", "crashed", "timeout", "degraded"
]
FAILED: frozenset[Status] = frozenset({"build_failed", "wrong", "crashed", "timeout", "degraded"})


@dataclass(frozen=True)
class Mismatch:
    batch: int
    row: int
    col: int
    expected: str  # text, because JSON has no NaN
    actual: str


@dataclass(frozen=True)
class Failure:
    """Where one output was wrong."""

    input_set: str
    tensor: str
    count: int
    total: int
    examples: list[Mismatch]
    hint: str | None
    map: list[list[float]]  # the share of wrong elements in each cell of a grid over the output
    cell: tuple[int, int]  # rows and columns of the output in a cell; batches are overlaid


@dataclass(frozen=True)
class Reading:
    """The device's state at the end of a timed turn."""

    at_s: float  # since the case's timing began
    clock_mhz: int
    power_w: float
    throttle: list[str]


@dataclass(frozen=True)
class Candidate:
    """One variant that the tuner tried."""

    variant: str
    outcome: str  # "chosen", "slower", or why it was dropped
    workspace_bytes: int | None = None
    time_us: float | None = None
    tflops: float | None = None


@dataclass(frozen=True, kw_only=True)
class CaseRow:
    """A line of cases.jsonl."""

    schema: int = SCHEMA
    case: str  # the same for the same problem and inputs, in any run on any machine
    name: str = ""  # the layer, where a workload names it
    m: int
    n: int
    k: int
    batch: int = 1
    groups: tuple[int, ...] = ()
    layout: str = "nt"
    out_layout: str = "n"
    dtype: str
    formats: dict[str, str] = field(default_factory=dict)  # the fields of Dtype, less its name
    epilogue: str = "none"
    alpha: float = 1.0
    beta: float = 0.0
    lda: int
    ldb: int
    ldc: int
    ldd: int
    batch_strides: dict[str, int] = field(default_factory=dict)  # only those that are padded
    init: str = "normal"  # "file:<digest>" for the user's own operands
    seed: int = 0
    calls: int = 1
    file_time_us: float | None = None  # of one call, as the workload's own file recorded it
    unexplained_share: float | None = None  # of its trace's GEMM time, which no case stands for
    flops: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What GEMM and probe rows share."""

    id: str  # of this measurement: a resumed run keeps it, and a new measurement gets another
    hw: str
    host: str = ""
    device: str = ""  # its model
    device_id: str = ""  # tells the GPUs of one host apart
    backend: str
    status: Status
    reason: str | None = None
    simulated: bool = False  # a GPU's code ran on a CPU, so the row carries no speed
    measured_at: str = ""  # ISO 8601
    environment: dict[str, str] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)  # paths relative to the run folder


@dataclass(frozen=True, kw_only=True)
class Result(Outcome, CaseRow):
    kind: Literal["gemm"] = "gemm"
    variant: str | None = None
    options: dict[str, bool | int | float | str | None] = field(default_factory=dict)
    grid: dict[str, bool | int | float | str] = field(default_factory=dict)  # its point of grid=
    rank: int | None = None  # among its kernel's timed points on this case; 1 is the fastest
    repeat: int = 0
    route: str | None = None
    precision: str | None = None  # where the variant declares less than full precision
    workspace_bytes: int | None = None
    prepared: bool = False  # its weights went through an untimed `prepare` step
    build: str | None = None

    timing: str  # the mode
    timing_method: str | None = None  # launch, clock, cache and statistic; equal if comparable
    statistic: str = "median"  # how time_us comes from the samples; also "mean" or "best"
    time_us: float | None = None
    spread: float | None = None  # the samples' interquartile range over their median
    samples_us: list[float] = field(default_factory=list)  # a launch's time in each turn
    # On a CPU, for each sample: the share of it spent waiting for a core, where that can be told,
    samples_waited: list[float | None] = field(default_factory=list)
    samples_pace_us: list[float] = field(default_factory=list)  # and what fixed work took then
    # Where its threads stalled: what further launches took that did not, over the median sample.
    unhindered: list[float] = field(default_factory=list)
    unhindered_pace_us: list[float] = field(default_factory=list)
    rotation_bytes: int | None = None
    cpu_threads: int | None = None  # that it was seen to use
    cpu_wait: float | None = None  # its threads' time waiting for a core, over its turns' time
    tflops: float | None = None
    gbps: float | None = None
    peak_tflops: float | None = None
    peak_gbps: float | None = None
    roofline_share: float | None = None
    baseline: str | None = None
    baseline_dtype: str | None = None  # set where the baseline ran another dtype in its place
    baseline_time_us: float | None = None
    speedup: float | None = None
    speedup_low: float | None = None  # 95% interval
    speedup_high: float | None = None
    telemetry: list[Reading] = field(default_factory=list)
    tflop_per_joule: float | None = None

    max_error: float | None = None  # the largest |output - reference| on the timed inputs
    relative_error: float | None = None  # ‖output - reference‖ / ‖reference‖ on them
    bound_used: float | None = None  # the largest share of the error bound; above 1 is wrong
    quantization_error: float | None = None  # the same norm, stored against unrounded operands
    deterministic: bool | None = None
    launches_checked: int | None = None  # of the timed launches
    launches_timed: int | None = None
    soak_s: float | None = None  # the length of the burn-in that was asked for
    mismatches: int | None = None  # its launches with a wrong output; None if none was compared
    soak: BurnIn | None = None
    failure: Failure | None = None
    kept_tensors: str | None = None  # the folder with the inputs and outputs that failed
    reproduce: str | None = None

    candidates: list[Candidate] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)  # from profile=
    metric_names: list[str] = field(default_factory=list)  # other tools' names for `tflops`


@dataclass(frozen=True, kw_only=True)
class ProbeResult(Outcome):
    schema: int = SCHEMA
    kind: Literal["probe"] = "probe"
    probe: str
    instruction: str
    elements: int | None = None
    differing: int | None = None
    model: str | None = None
    properties: dict[str, str] = field(default_factory=dict)  # shown as further table columns
    differences: list[str] = field(default_factory=list)  # the first few, a line each


Row = Result | ProbeResult
_ROW: TypeAdapter[Row] = TypeAdapter(Annotated[Row, Field(discriminator="kind")])


def as_json(row: Row) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(_ROW.dump_json(row))
    return fields


def write_results(folder: Path, rows: Iterable[Row]) -> None:
    write_text(folder / RESULTS_FILE, "".join(_ROW.dump_json(row).decode() + "\n" for row in rows))


def read_results(folder: Path) -> list[Row]:
    path = folder / RESULTS_FILE
    if not path.is_file():
        raise UsageError(f"{folder} holds no {RESULTS_FILE}. Name the folder of a reported run.")
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            require_schema(fields.get("schema"), path)
            rows.append(_ROW.validate_python(fields))
        except (ValueError, ValidationError, AttributeError) as error:
            raise UsageError(
                f"{path}, line {number}, is not a result. Run stage=report there to rewrite it."
            ) from error
    return rows


def require_schema(found: object, path: Path) -> None:
    if isinstance(found, int) and found > SCHEMA:
        raise UsageError(
            f"{path} has format {found}, and this release reads up to {SCHEMA}. "
            "Upgrade gemm-pipeline."
        )
