"""Which backend to use for each shape, and what a workload costs with each."""

import math
from dataclasses import dataclass
from statistics import geometric_mean

from pipeline.records.results import Result
from pipeline.reporting.model.disturbance import is_unsteady
from pipeline.reporting.model.labels import NamedResult, grouped, shape, unit

# Results that differ in these are never parts of one workload.
CONDITIONS = ("device", "timing", "method", "init", "seed")
# A workload may mix these, and a sweep may repeat every shape in each of their values.
CHOICES = ("dtype", "formats", "layout", "out_layout", "epilogue", "alpha", "beta")
BEST_OF_EACH = "best of each"
LEAST_LEAD = 0.01  # the same kernel differs by as much between two places in memory
WIDEST_TIE = 0.4  # beyond this, noise makes a time doubtful, and not level with another
ERROR_PER_SPREAD = 1.96 * 0.93  # half the 95% interval of a median, times the root of the samples


@dataclass(frozen=True)
class Choice:
    """The backends that timed one case, fastest first."""

    label: str
    ranked: list[NamedResult]
    runs_apart: float  # how far merged runs of one backend on one device differ

    @property
    def best(self) -> NamedResult:
        return self.ranked[0]

    @property
    def cost_us(self) -> float:
        return cost_us(self.best)

    @property
    def tied(self) -> list[NamedResult]:
        """The others that cannot be told from the fastest."""
        return [entry for entry in self.ranked[1:] if _is_tie(self.best.row, entry.row)]

    @property
    def baseline(self) -> NamedResult | None:
        found = [entry for entry in self.ranked if entry.row.backend == entry.row.baseline]
        return found[0] if len(found) == 1 and not found[0].row.baseline_dtype else None

    @property
    def is_steady(self) -> bool:
        """Whether the two times behind its speed-up can be believed."""
        return not any(is_unsteady(entry.row) for entry in (self.best, self.baseline) if entry)


Timed = tuple[Choice, NamedResult]  # a case, and one backend on it


@dataclass(frozen=True)
class Total:
    """One way to run a workload, over the cases that it timed."""

    backend: str
    cases: int
    cost_us: float
    speedup: float | None  # the baseline's total on the same cases over this one
    mean_speedup: float | None  # geometric, each case counting once
    wins: int  # clear ones
    ties: int
    stand_in: bool  # the baseline ran another dtype
    unsteady: bool  # on some case, its time or the baseline's was
    file_cost_us: float | None = None  # by the workload file's own times, if it has them all


@dataclass(frozen=True)
class Ranking:
    label: str
    choices: list[Choice]  # the costliest first
    untimed: int  # cases that no backend timed
    totals: list[Total]  # those that cover most first, and then the fastest
    best_of_each: Total
    steady: Total | None  # the best of each on the cases timed steadily
    # For each set of cases that some backend was limited to: it and its rivals on those alone.
    parts: dict[str, list[Total]]

    @property
    def leaders(self) -> list[str]:
        """The backends that no other beats on any case."""
        return [each.backend for each in self.totals if each.wins + each.ties == len(self.choices)]

    @property
    def baseline(self) -> str:
        return self.choices[0].best.row.baseline or "the baseline"

    @property
    def claim(self) -> Total | None:
        """The speed-up over the baseline that a headline may give."""
        steady = (choice for choice in self.choices if choice.is_steady)
        is_level = all(
            any(each is choice.baseline for each in (choice.best, *choice.tied))
            for choice in steady
        )
        return self.steady if self.steady and self.steady.speedup and not is_level else None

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
    timed = {label: own for label, own in ways.items() if any(e.row.time_us for e in own)}
    return [_ranking(label, members, axes) for label, members in timed.items()]


def _is_swept(entries: list[NamedResult], key: str) -> bool:
    if key not in CHOICES:
        return False
    by_value = grouped(entries, lambda entry: entry.facets[key]).values()
    return len({frozenset(shape(entry.row) for entry in each) for each in by_value}) == 1


def _ranking(label: str, entries: list[NamedResult], axes: list[str]) -> Ranking:
    cases = grouped(entries, lambda entry: entry.label("unit", "repeat", *axes))
    ranked = (
        Choice(name or shape(c[0].row), _rank(c), _runs_apart(c)) for name, c in cases.items()
    )
    choices = sorted((each for each in ranked if each.ranked), key=lambda each: -each.cost_us)
    level = [(choice, choice.tied) for choice in choices]
    standings = {id(c.best): "tie" if tied else "win" for c, tied in level}
    standings |= {id(entry): "tie" for _, tied in level for entry in tied}

    def total(backend: str, timed: list[Timed]) -> Total:
        return _total(backend, timed, [standings.get(id(entry)) for _, entry in timed])

    by_backend = grouped(((c, e) for c in choices for e in c.ranked), lambda pair: pair[1].backend)
    totals = [total(backend, timed) for backend, timed in by_backend.items()]
    totals.sort(key=lambda each: (-each.cases, each.cost_us))
    best = total(BEST_OF_EACH, [(choice, choice.best) for choice in choices])
    steady = [(choice, choice.best) for choice in choices if choice.is_steady]

    rivals = [each.backend for each in totals if each.cases == len(choices)][:1]
    rivals += [choice.baseline.backend for choice in choices if choice.baseline]
    partial = (each.backend for each in totals if each.cases < len(choices))
    parts = {}
    for timed, names in grouped(partial, lambda name: _cases_of(by_backend[name])).items():
        shown = {
            name: [pair for pair in by_backend[name] if id(pair[0]) in timed]
            for name in dict.fromkeys([*names, *rivals])
        }
        alike = [total(name, own) for name, own in shown.items() if len(own) == len(timed)]
        parts[names[0]] = sorted(alike, key=lambda each: each.cost_us)
    untimed = len(cases) - len(choices)
    believed = total(BEST_OF_EACH, steady) if steady else None
    return Ranking(label, choices, untimed, totals, best, believed, parts)


def _cases_of(timed: list[Timed]) -> frozenset[int]:
    return frozenset(id(choice) for choice, _ in timed)


def _is_tie(best: Result, other: Result) -> bool:
    gap = math.log((other.time_us or math.nan) / (best.time_us or math.nan))
    if gap > WIDEST_TIE:
        return False
    for row, rival in (best, other), (other, best):
        # Its interval comes from the turns that the two took together, and so is the finer one.
        if row.speedup_low and row.speedup_high and row.baseline_time_us == rival.time_us:
            return gap < LEAST_LEAD or row.speedup_low <= 1 <= row.speedup_high
    errors = ((row.spread or 0) / math.sqrt(len(row.samples_us) or 1) for row in (best, other))
    return gap < max(LEAST_LEAD, ERROR_PER_SPREAD * math.hypot(*errors))


def _rank(case: list[NamedResult]) -> list[NamedResult]:
    """A backend that ran the case more than once counts with its middle time."""
    timed = sorted((entry for entry in case if entry.row.time_us), key=cost_us)
    by_backend = grouped(timed, lambda entry: entry.backend).values()
    return sorted((runs[(len(runs) - 1) // 2] for runs in by_backend), key=cost_us)


def _runs_apart(case: list[NamedResult]) -> float:
    timed = (entry for entry in case if entry.row.time_us)
    runs = grouped(timed, lambda e: (e.backend, unit(e.row), e.row.repeat)).values()
    return max((max(map(cost_us, own)) / min(map(cost_us, own)) - 1 for own in runs), default=0)


def _total(backend: str, pairs: list[Timed], standings: list[str | None]) -> Total:
    timed = [entry for _, entry in pairs]
    total_us = sum(map(cost_us, timed))
    # Over the baseline's own line of the table, so that the totals give the speed-up.
    found = (cost_us(c.baseline) / cost_us(e) if c.baseline else e.row.speedup for c, e in pairs)
    ratios = [ratio for ratio in found if ratio]
    speedup = mean = None
    if ratios and len(ratios) == len(timed):
        speedup = sum(cost_us(e) * ratio for e, ratio in zip(timed, ratios, strict=True)) / total_us
        mean = geometric_mean(ratios)
    stand_in = any(entry.row.baseline_dtype for entry in timed)
    file_costs = [(entry.row.file_time_us or 0) * entry.row.calls for entry in timed]
    file_cost_us = sum(file_costs) if all(file_costs) else None
    wins, ties = standings.count("win"), standings.count("tie")
    unsteady = any(is_unsteady(e.row) for c, own in pairs for e in (own, c.baseline) if e)
    figures = total_us, speedup, mean
    return Total(backend, len(timed), *figures, wins, ties, stand_in, unsteady, file_cost_us)
