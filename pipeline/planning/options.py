"""The composed configuration, typed and checked."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, ValidationError

from pipeline.durations import seconds
from pipeline.errors import UsageError
from pipeline.problem.gemm import Init
from pipeline.records.folder import adapter
from pipeline.settings import Arrays, Positive, Profile, Scalar, Share, Timing, Tuning, strict

Typed = TypeVar("Typed")
Stage = Literal["all", "plan", "generate", "run", "validate", "report", "compare", "history"]


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _text(value: object) -> object:
    return str(value) if isinstance(value, int | float) else value


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it takes a number")
    return value


Text = Annotated[str, BeforeValidator(_text)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
Whole = Annotated[int, BeforeValidator(_not_a_flag)]


@strict
@dataclass(frozen=True)
class Shape:
    sizes: Texts | None


@strict
@dataclass(frozen=True)
class Compile:
    flags: Texts
    include: Texts


@strict
@dataclass(frozen=True)
class Options:
    """The keys of conf/config.yaml, which explains them."""

    hw: dict[str, Any]
    dtype: dict[str, Any]
    backend: dict[str, dict[str, Any]]
    timing: Timing
    shape: Shape
    layout: str
    out_layout: str
    batch: Text
    groups: Annotated[list[NonNegativeInt], BeforeValidator(_listed)] | None
    epilogue: str
    alpha: float
    beta: float
    lda: Whole | None
    ldb: Whole | None
    ldc: Whole | None
    ldd: Whole | None
    stride_a: Whole | None
    stride_b: Whole | None
    stride_c: Whole | None
    stride_d: Whole | None
    init: Init
    seed: NonNegativeInt
    draw: NonNegativeInt
    inputs: Text | None
    workload: Text | None
    model: Text | None
    prompt: Text | None
    tokens: Annotated[list[PositiveInt], BeforeValidator(_listed)] | None
    tp: PositiveInt | None
    backends: Texts | None
    kernel: Texts | None
    baseline: Text | None
    variant: Text | None
    precision: Texts | None
    signature: Texts | None
    grid: dict[str, Annotated[list[Scalar], BeforeValidator(_listed)]] | None
    arrays: Arrays
    compile: Compile
    device: Annotated[list[NonNegativeInt], BeforeValidator(_listed)] | Literal["all"]
    split: bool
    driver: Text | None
    repeat: int
    tune: Tuning
    validate: bool
    reference: Literal["auto", "gpu", "cpu"]
    strict: bool
    timeout_s: Positive
    soak: Annotated[float, BeforeValidator(seconds)] | None
    soak_memory: Share | None
    profile: Profile | None
    recording: Text | None
    metric_names: Literal["superbench"] | None
    stage: Stage
    out: Text | None
    merge: Texts | None
    base: Texts | None
    rules: Text | None
    runs: Texts | None
    compare: dict[str, Any]
    tracking: Literal["mlflow", "off", False]  # YAML reads a bare `off` as false
    tracking_uri: Text | None
    tracking_experiment: Text
    probe: dict[str, Any] | None = None


def not_a_list(option: str, items: list[Any]) -> UsageError:
    values = ",".join(map(str, items))
    return UsageError(f"{option} takes one value, not a list. To sweep it: -m {option}={values}")


def typed(kind: type[Typed], fields: object, prefix: str = "") -> Typed:
    """Raises UsageError, naming the option as the user would write it."""
    try:
        value: Typed = adapter(kind).validate_python(fields)
    except ValidationError as error:
        first = error.errors()[0]
        names = [part for part in first["loc"] if isinstance(part, str) and part.isidentifier()]
        option = prefix + ".".join(names[:2] if names[:1] == ["grid"] else names)
        if first["type"] == "unexpected_keyword_argument":
            raise UsageError(f"{option} is not an option. --help lists them.") from error
        if first["type"] == "missing":
            raise UsageError(f"{option} is missing. Give it a value.") from error
        if isinstance(first["input"], list) and first["loc"] and first["loc"][-1] in names:
            raise not_a_list(option, first["input"]) from error
        problem = first["msg"].replace("Input should", "it should").removeprefix("Value error, ")
        raise UsageError(f"{option}={first['input']} is not valid: {problem}.") from error
    return value
