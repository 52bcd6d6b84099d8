"""Following each result through many runs. Only what a trend needs is kept of a run."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from pipeline.records.results import Result, Status
from pipeline.reporting.compare.matching import subject
from pipeline.reporting.compare.own_time import own_level, pace_kind
from pipeline.reporting.compare.recorded import RecordedRun
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import environment_of, grouped, unit

# These tell series apart only where one run has the same result in several of their values.
TRAITS = ("unit", "options", "timing_method", "name", "seed", "variant")
FEWEST_RUNS_ON_A_HOST = 3

Facts = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Point:
    run: RecordedRun  # without its rows
    status: Status
    time_us: float | None
    is_disturbed: bool
    own_level: float | None
    pace_kind: Hashable
    traits: tuple[str, ...]
    facts: Facts  # what it was measured with


@dataclass(frozen=True)
class Series:
    row: Result  # one of its results, to name it by
    points: list[Point]  # one for each run that has it, oldest first


def collect(runs: Iterable[RecordedRun]) -> tuple[list[RecordedRun], list[Series]]:
    """The runs, oldest first and without their rows, and a series for each result."""
    kept = []
    points: defaultdict[Hashable, list[Point]] = defaultdict(list)
    examples: dict[Hashable, Result] = {}
    shared: dict[tuple, tuple] = {}  # most points repeat the facts and traits of another
    for whole in runs:
        kept.append(run := whole.without_rows())
        for row in whole.rows:
            if not isinstance(row, Result) or row.status == "unsupported":
                continue
            key: Hashable = subject(row), row.init, row.timing, row.device or row.hw
            traits, facts = (shared.setdefault(each, each) for each in (_traits(row), _facts(row)))
            load = is_disturbed(row), own_level(row) if row.time_us else None, pace_kind(row)
            points[key].append(Point(run, row.status, row.time_us, *load, traits, facts))
            examples[key, traits] = row
    kept.sort(key=lambda run: run.order)
    places = {id(run): place for place, run in enumerate(kept)}
    series = []
    for key, found in points.items():
        for own in _split(sorted(found, key=lambda point: places[id(point.run)])):
            series.append(Series(examples[key, own[-1].traits], _one_a_run(own)))
    return kept, series


def _traits(row: Result) -> tuple[str, ...]:
    return unit(row), *(str(getattr(row, name) or "") for name in TRAITS[1:])


def _facts(row: Result) -> Facts:
    own = {name: getattr(row, name) for name in ("build", "variant", "precision", "timing_method")}
    own |= {f"backend.{row.backend}.{key}": value for key, value in row.options.items()}
    told = {key: str(value) for key, value in own.items() if value is not None}
    return tuple((environment_of(row) | told).items())


def _split(points: list[Point]) -> list[list[Point]]:
    """A fleet, or a sweep over an option, is several series. A new host each night is one."""
    telling: list[int] = []

    def key(point: Point) -> tuple[str, ...]:
        return tuple(point.traits[trait] for trait in telling)

    for trait in range(len(TRAITS)):
        together = grouped(points, lambda point: (id(point.run), key(point))).values()
        if any(len({point.traits[trait] for point in same} - {""}) > 1 for same in together) or (
            TRAITS[trait] == "unit" and _take_turns([point.traits[trait] for point in points])
        ):
            telling.append(trait)
    return list(grouped(points, key).values())


def _take_turns(units: list[str]) -> bool:
    """Whether a few devices share the runs, so that one series would jump between them."""
    counts = Counter(units)
    switches = sum(one != other for one, other in pairwise(units))
    return switches > len(counts) and len(units) >= FEWEST_RUNS_ON_A_HOST * len(counts)


def _one_a_run(points: list[Point]) -> list[Point]:
    """Of repeats, a failure, or else the one with the middle time."""
    chosen = []
    for same in grouped(points, lambda point: id(point.run)).values():
        ranked = sorted(same, key=lambda point: point.time_us or 0)
        chosen.append(ranked[(len(ranked) - 1) // 2] if ranked[0].time_us else ranked[0])
    return chosen
