"""Floors from a rules file: figures that results must reach, whatever earlier runs did."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pipeline.errors import UsageError
from pipeline.records.results import FAILED, Result, Row, require_schema
from pipeline.reporting import wording
from pipeline.reporting.compare.own_time import least_own_us, waits_are_known
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import point_name, shape
from pipeline.settings import Positive

WORST_STALL = 100  # how much slower a pool of threads may be in all of its samples
MACHINE = ("hw", "device", "host")
FLOORS = ("min_tflops", "min_roofline_share", "min_speedup")
WRITTEN: dict[str, Callable[[float], str]] = {
    "tflops": lambda value: f"{wording.figure(value)} TFLOP/s",
    "roofline_share": lambda value: f"{value:.1%} of the roofline",
    "speedup": lambda value: f"{wording.figure(value)}× the baseline",
}
UNKNOWN = {
    "tflops": "it has no speed",
    "roofline_share": "the device's peak is not known; conf/hw/ says how to give it",
    "speedup": "the baseline has no time",
}


def _patterns(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    return [str(item).replace("×", "x") if isinstance(item, str | int) else item for item in items]


Patterns = Annotated[list[str], BeforeValidator(_patterns), Field(min_length=1)] | None


class Rule(BaseModel):
    """The floors hold for the results that fit all of its patterns."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    backend: Patterns = None
    shape: Patterns = None
    name: Patterns = None
    dtype: Patterns = None
    layout: Patterns = None
    epilogue: Patterns = None
    batch: Patterns = None
    timing: Patterns = None
    hw: Patterns = None
    device: Patterns = None
    host: Patterns = None
    min_tflops: Positive | None = None
    min_roofline_share: Annotated[float, Field(gt=0, le=1)] | None = None
    min_speedup: Positive | None = None

    @property
    def patterns(self) -> dict[str, list[str]]:
        return self.model_dump(exclude_none=True, exclude=set(FLOORS))

    @property
    def floors(self) -> dict[str, float]:
        given = self.model_dump(exclude_none=True, include=set(FLOORS))
        return {key.removeprefix("min_"): floor for key, floor in given.items()}

    def fits(self, row: Result, only: tuple[str, ...] | None = None) -> bool:
        return all(
            any(
                text == each or fnmatchcase(text, each)
                for each in patterns
                for text in _of(row, key)
            )
            for key, patterns in self.patterns.items()
            if only is None or key in only
        )


@dataclass(frozen=True)
class Floor:
    """One floor of one rule, on one result."""

    rule: int  # counted from 1
    figure: str
    least: float
    row: Result | None  # None where the rule fits no result
    verdict: Literal["below", "missing", "unclear", "met", "skipped"]
    note: str = ""

    @property
    def value(self) -> float | None:
        return getattr(self.row, self.figure, None)


def read_rules(path: Path) -> list[Rule]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read rules={path}: {wording.one_line(str(error))}") from error
    if isinstance(content, dict) and content.keys() <= {"schema", "rules"}:
        require_schema(content.get("schema"), path)
        content = content.get("rules")
    if not (isinstance(content, list) and content):
        raise UsageError(f"{path} must list rules, such as: - {{backend: mine, min_speedup: 0.9}}")
    return [_rule(fields, f"{path}, rule {number}") for number, fields in enumerate(content, 1)]


def _rule(fields: object, where: str) -> Rule:
    try:
        rule = Rule.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0] if first["loc"] else "it"
        if first["type"] == "extra_forbidden":
            problem = f"{key} is not a key. Choose from {', '.join(Rule.model_fields)}"
        else:
            problem = f"{key} is {first['input']}. {first['msg']}"
        raise UsageError(wording.one_line(f"{where}: {problem}.")) from error
    if not rule.floors:
        raise UsageError(f"{where} sets no floor. Give it one of {', '.join(FLOORS)}.")
    return rule


def check_floors(rules: list[Rule], rows: list[Row]) -> list[Floor]:
    results = [row for row in rows if isinstance(row, Result)]
    found = []
    for number, rule in enumerate(rules, 1):
        for figure, least in rule.floors.items():
            held = [row for row in results if _holds_for(rule, figure, row)]
            found += [_floor(number, figure, least, row) for row in held]
            if held:
                continue
            # One file may serve several machines, but a mistyped pattern must not pass.
            is_here = not results or any(rule.fits(row, MACHINE) for row in results)
            which = " ".join(f"{key}={','.join(each)}" for key, each in rule.patterns.items())
            note = f"no result fits {which or 'it'}"
            found.append(
                Floor(number, figure, least, None, "missing" if is_here else "skipped", note)
            )
    if found and all(floor.verdict == "skipped" for floor in found):
        return [replace(floor, verdict="missing") for floor in found]
    return found


def _holds_for(rule: Rule, figure: str, row: Result) -> bool:
    if figure == "speedup" and row.backend == row.baseline:
        return False
    # A grid is there to try poor points too, so its kernel is judged by its best.
    is_named = row.backend not in (rule.backend or []) and point_name(row) in (rule.backend or [])
    if row.grid and row.rank not in (1, None) and not is_named:
        return False
    return rule.fits(row) and (row.status != "unsupported" or (bool(rule.backend) and not row.grid))


def _floor(number: int, figure: str, least: float, row: Result) -> Floor:
    rule = number, figure, least, row
    if row.status in FAILED or row.status == "unsupported":
        return Floor(*rule, "missing", f"it is {row.status}")
    if (value := getattr(row, figure)) is None:
        return Floor(*rule, "unclear", UNKNOWN[figure])
    if value >= least:
        return Floor(*rule, "met")
    if figure == "speedup" and (row.speedup_high or 0) >= least:
        return Floor(*rule, "unclear", "the floor lies within its 95% interval")
    if is_disturbed(row) and value * (row.time_us or 0) >= least * _unhindered_us(row):
        return Floor(*rule, "unclear", "its threads waited for cores")
    return Floor(*rule, "below")


def _unhindered_us(row: Result) -> float:
    """What a result that waited for cores might take on an idle machine, at best."""
    if not waits_are_known(row):
        return min(row.samples_us, default=0) / WORST_STALL
    return least_own_us(row)


def _of(row: Result, key: str) -> list[str]:
    if key == "backend":
        return [row.backend, point_name(row)]
    return [shape(row) if key == "shape" else str(getattr(row, key))]
