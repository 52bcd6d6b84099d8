"""A ranking's tables as text cells, and the doubts that belong beside its figures."""

from collections.abc import Callable

from pipeline.reporting import wording
from pipeline.reporting.model.labels import NamedResult, grouped
from pipeline.reporting.model.ranking import BEST_OF_EACH, Choice, Ranking, Total, cost_us
from pipeline.reporting.model.tables import Table, with_file_times
from pipeline.reporting.wording import BLANK

LOSSES_OF_A_BACKEND = 200
NIGHTS_APART = 0.1  # between the fastest and slowest of a result's measurements


def ways_to_run(ranking: Ranking) -> list[Total]:
    """Those that cover every case that was timed."""
    whole = [total for total in ranking.totals if total.cases == len(ranking.choices)]
    return whole if ranking.leaders else [ranking.best_of_each, *whole]


def are_alike(rankings: list[Ranking]) -> bool:
    """Whether there are several, and their totals are over the same cases."""
    cases = {frozenset(choice.label for choice in ranking.choices) for ranking in rankings}
    return len(rankings) > 1 and len(cases) == 1


def total_speedup(total: Total, ratio: float | None) -> str:
    marks = ("*" if total.stand_in else "") + ("?" if total.unsteady and ratio != 1 else "")
    return f"{wording.factor(ratio)}×{marks}" if ratio else BLANK


def totals_table(rankings: list[Ranking]) -> Table:
    """The lines under one label are over the same cases."""
    totals = []
    for ranking in rankings:
        totals += [(ranking.label, ranking, total) for total in ways_to_run(ranking)]
        for backend, alike in ranking.parts.items():
            label = ", ".join(filter(None, (ranking.label, f"only what {backend} timed")))
            totals += [(label, ranking, total) for total in alike]
    is_split = any(ranking.parts for ranking in rankings)
    lines = [
        [
            label or ("all cases" if is_split else ""),
            total.backend,
            wording.duration(total.cost_us),
            total_speedup(total, total.speedup),
            total_speedup(total, total.mean_speedup),
            f"{total.cases:,} of {len(ranking.choices) + ranking.untimed:,}",
            BLANK if total.backend == BEST_OF_EACH else f"{total.wins:,}",
        ]
        for label, ranking, total in totals
    ]
    headers = ["", "backend", "time × calls", "speed-up", "geomean", "cases", "fastest on"]
    ties = [f"{t.ties:,}" if t.ties and t.backend != BEST_OF_EACH else BLANK for *_, t in totals]
    file_costs = [wording.duration(total.file_cost_us) for *_, total in totals]
    shares = [wording.percent(ranking.unexplained_share) for _, ranking, _ in totals]
    return (
        Table(headers, "<<>>>>>", lines)
        .with_column("fastest on", "tied on", ties)
        .with_column("time × calls", "file's total", file_costs)
        .with_column("time × calls", "GEMM time left out", shares)
    )


def choices_table(ranking: Ranking) -> Table:
    lines = [
        [
            choice.label,
            f"{choice.best.row.calls:,}",
            choice.best.backend,
            wording.duration(choice.best.row.time_us),
            wording.figure(choice.best.row.tflops),
            wording.speedup(choice.best.row),
            wording.duration(choice.cost_us),
            wording.percent(choice.cost_us / ranking.best_of_each.cost_us),
            _lead(choice),
            "" if choice.is_steady else "unsteady",
        ]
        for choice in ranking.choices
    ]
    headers = ["case", "calls", "best backend", "time", "TFLOP/s", "speed-up", "× calls", "share"]
    table = Table([*headers, "lead", "timing"], "<><>><>><<", lines).without_blank_columns()
    return with_file_times(table, [choice.best for choice in ranking.choices])


def _lead(choice: Choice) -> str:
    if tied := choice.tied:
        return f"tie with {wording.listed([entry.backend for entry in tied], 2)}"
    if len(choice.ranked) == 1:
        return BLANK
    second = choice.ranked[1]
    return f"{wording.factor(cost_us(second) / choice.cost_us)}× over {second.backend}"


def losses_table(rankings: list[Ranking], each: int = LOSSES_OF_A_BACKEND) -> Table:
    """For each backend, its costliest lost cases. Baselines, which nobody here tunes, come last."""
    lines = []
    for ranking in rankings if any(len(r.choices) > 1 for r in rankings) else []:
        lost = [
            (choice, entry)
            for choice in ranking.choices
            for tied in [set(map(id, choice.tied))]
            for entry in choice.ranked[1:]
            if id(entry) not in tied
        ]
        lost.sort(key=lambda pair: (pair[1] is pair[0].baseline, -_lost_us(*pair)))
        for backend, own in grouped(lost, lambda pair: pair[1].backend).items():
            whole_us = sum(_lost_us(*pair) for pair in own)
            lines += [
                [
                    f"{backend} {ranking.label}".rstrip(),
                    choice.label,
                    wording.duration(entry.row.time_us),
                    choice.best.backend,
                    f"{wording.factor(cost_us(entry) / choice.cost_us)}×",
                    wording.duration(_lost_us(choice, entry)),
                    wording.percent(_lost_us(choice, entry) / whole_us),
                ]
                for choice, entry in own[:each]
            ]
    headers = ["backend", "case", "time", "loses to", "by", "lost × calls", "share"]
    return Table(headers, "<<><>>>", lines)


def _lost_us(choice: Choice, entry: NamedResult) -> float:
    return cost_us(entry) - choice.cost_us


def doubts(ranking: Ranking) -> list[str]:
    """Why the ranking's figures may mislead."""
    cases, best, lines = len(ranking.choices), ranking.best_of_each, []
    if unsteady := cases - (ranking.steady.cases if ranking.steady else 0):
        which = f"{unsteady:,} of {cases:,} cases" if cases > 1 else "this case"
        line = f"In {which}, the fastest backend or the baseline waited for cores or was erratic."
        if best.speedup and ranking.steady and ranking.steady.speedup:
            with_them, without = map(wording.factor, (best.speedup, ranking.steady.speedup))
            line += f" The best of each is {without}× without them, and {with_them}× with them."
        lines.append(line if ranking.steady else f"{line} Measure again on an idle machine.")
    if any(total.unsteady and total.speedup not in (None, 1) for total in ranking.totals):
        mark = "A speed-up marked ? rests on times that were disturbed or erratic."
        lines = [f"{lines[0]} {mark}"] if lines else [mark]
    caveats: dict[str, Callable[[Choice], object]] = {
        "its output was not checked": lambda choice: choice.best.row.status == "unchecked",
        "it declares a lower precision": lambda choice: _has_alone(choice, "precision"),
        "its weights were prepared untimed": lambda choice: _has_alone(choice, "prepared"),
        "the baseline ran another dtype (*)": lambda choice: choice.best.row.baseline_dtype,
    }
    for caveat, applies in caveats.items():
        winners = [choice.best for choice in ranking.choices if applies(choice)]
        for backend, won in grouped(winners, lambda entry: entry.backend).items():
            lines.append(f"{backend} leads on {wording.counted(len(won), 'case')}, where {caveat}.")
    if apart := [choice for choice in ranking.choices if choice.runs_apart > NIGHTS_APART]:
        lines.append(
            f"{wording.counted(len(apart), 'case')} came from several runs on one device, whose "
            f"times differ by up to {max(choice.runs_apart for choice in apart):.0%}. The middle "
            "one counts here; stage=history shows when they changed."
        )
    return lines


def _has_alone(choice: Choice, advantage: str) -> bool:
    """Whether the fastest has it, and its rival not. That is the baseline, or else the next."""
    best, *others = choice.ranked
    rival = choice.baseline if choice.baseline and choice.baseline is not best else None
    rivals = [rival] if rival else others[:1]
    own = getattr(best.row, advantage)
    return bool(own) and any(getattr(each.row, advantage) != own for each in rivals)


def labelled_doubts(rankings: list[Ranking]) -> list[str]:
    return [
        f"{ranking.label}: {line}" if ranking.label else line
        for ranking in rankings
        for line in doubts(ranking)
    ]
