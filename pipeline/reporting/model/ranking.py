"""Which backend to use for each shape, and what a workload costs with each."""

from dataclasses import dataclass
from statistics import geometric_mean

from pipeline.reporting.model.labels import NamedResult, grouped, shape

# Results that differ in these are never parts of one workload.
CONDITIONS = ("device", "timing", "method", "init", "seed")
# A workload may mix these, and a sweep may repeat every shape in each of their values.
CHOICES = ("dtype", "formats", "layout", "out_layout", "epilogue", "alpha", "beta")


@dataclass(frozen=True)
class Choice:
    """The backends that timed one case, fastest first."""

    label: str
    ranked: list[NamedResult]

    @property
    def best(self) -> NamedResult:
        return self.ranked[0]

    @property
    def cost_us(self) -> float:
        return cost_us(self.best)


@dataclass(frozen=True)
class Total:
    """One way to run a workload, over the cases that it timed."""

    backend: str
    cases: int
    cost_us: float
    speedup: float | None  # the baseline's total on the same cases over this one
    mean_speedup: float | None  # geometric, each case counting once
    wins: int
    stand_in: bool  # the baseline ran another dtype
    file_cost_us: float | None = None  # by the workload file's own times, if it has them all


@dataclass(frozen=True)
class Ranking:
    label: str
    choices: list[Choice]  # the costliest first
    untimed: int  # cases that no backend timed
    totals: list[Total]  # those that cover most first, and then the fastest
    best_of_each: Total

    @property
    def unexplained_share(self) -> float | None:
        """Of the trace's GEMM time, which these totals leave out."""
        return max(choice.best.row.unexplained_share or 0 for choice in self.choices) or None


def cost_us(entry: NamedResult) -> float:
    return (entry.row.time_us or 0) * entry.row.calls


def rankings(entries: list[NamedResult]) -> list[Ranking]:
    """One ranking for each way in which the sweep ran its shapes."""
    if not entries:
        return []
    varying = entries[0].facets
    axes = [key for key in varying if key in CONDITIONS or _is_swept(entries, key)]
    ways = grouped(entries, lambda entry: " ".join(filter(None, map(entry.facets.get, axes))))
    found = (_ranking(label, members, axes) for label, members in ways.items())
    return [ranking for ranking in found if ranking.choices]


def _is_swept(entries: list[NamedResult], key: str) -> bool:
    if key not in CHOICES:
        return False
    by_value = grouped(entries, lambda entry: entry.facets[key]).values()
    return len({frozenset(shape(entry.row) for entry in each) for each in by_value}) == 1


def _ranking(label: str, entries: list[NamedResult], axes: list[str]) -> Ranking:
    cases = grouped(entries, lambda entry: entry.label("unit", "repeat", *axes))
    ranked = (Choice(name or shape(case[0].row), _rank(case)) for name, case in cases.items())
    choices = sorted((each for each in ranked if each.ranked), key=lambda each: -each.cost_us)
    winners = [choice.best for choice in choices]
    by_backend = grouped((e for choice in choices for e in choice.ranked), lambda e: e.backend)
    totals = [
        _total(backend, timed, sum(winner.backend == backend for winner in winners))
        for backend, timed in by_backend.items()
    ]
    totals.sort(key=lambda total: (-total.cases, total.cost_us))
    best = _total("best of each", winners, len(winners))
    return Ranking(label, choices, len(cases) - len(choices), totals, best)


def _rank(case: list[NamedResult]) -> list[NamedResult]:
    """A backend that ran the case more than once counts with its middle time."""
    timed = sorted((entry for entry in case if entry.row.time_us), key=cost_us)
    by_backend = grouped(timed, lambda entry: entry.backend).values()
    return sorted((runs[(len(runs) - 1) // 2] for runs in by_backend), key=cost_us)


def _total(backend: str, timed: list[NamedResult], wins: int) -> Total:
    total_us = sum(map(cost_us, timed))
    ratios = [entry.row.speedup for entry in timed if entry.row.speedup]
    speedup = mean = None
    if ratios and len(ratios) == len(timed):
        speedup = sum(cost_us(e) * ratio for e, ratio in zip(timed, ratios, strict=True)) / total_us
        mean = geometric_mean(ratios)
    stand_in = any(entry.row.baseline_dtype for entry in timed)
    file_costs = [(entry.row.file_time_us or 0) * entry.row.calls for entry in timed]
    file_cost_us = sum(file_costs) if all(file_costs) else None
    return Total(backend, len(timed), total_us, speedup, mean, wins, stand_in, file_cost_us)
