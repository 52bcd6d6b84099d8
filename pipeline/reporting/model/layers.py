"""Which format to ship: each layer of a model in each format, with its error and its time."""

from collections import Counter
from dataclasses import dataclass, replace
from statistics import fmean

from pipeline.records.results import Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.disturbance import is_unsteady
from pipeline.reporting.model.labels import grouped, name_results
from pipeline.reporting.model.tables import Table
from pipeline.reporting.wording import BLANK
from pipeline.settings import Job

WORST_LAYERS = 10


@dataclass(frozen=True)
class LayerResult:
    """A line of layers.csv. The time is that of the fastest backend that passed, on its shape."""

    model: str
    tokens: int
    layer: str
    format: str
    m: int
    n: int
    k: int
    error: float | None
    time_us: float | None
    backend: str | None
    device: str
    unsteady: bool  # other work on the machine spoilt the time


@dataclass(frozen=True)
class FormatTotal:
    format: str
    layers: int
    mean_error: float | None
    worst_error: float | None
    time_us: float | None  # of all its layers; None if one has no time
    weight_bits: float
    backends: str
    unsteady: bool


@dataclass(frozen=True)
class FormatChoice:
    """One model on one device, at one number of tokens."""

    title: str
    results: list[LayerResult]
    totals: list[FormatTotal]

    def totals_table(self) -> Table:
        first = self.totals[0]
        lines = [
            [
                each.format,
                f"{each.layers:,}",
                f"{each.weight_bits:.2f}",
                _error(each.mean_error),
                _error(each.worst_error),
                _time(each),
                f"{wording.factor(first.time_us / each.time_us)}×{_doubt(first, each)}"
                if first.time_us and each.time_us and each.layers == first.layers
                else BLANK,
                each.backends or "none ran",
            ]
            for each in self.totals
        ]
        headers = ["format", "layers", "bits", "mean error", "worst error", "time"]
        return Table([*headers, f"over {first.format}", "fastest"], "<>>>>>><", lines)

    def layers_table(self) -> Table:
        return self._table(list(grouped(self.results, lambda each: each.layer).values()))

    def worst_table(self) -> Table:
        """The layers with the largest error in any format."""

        def worst(results: list[LayerResult]) -> float:
            return max(each.error or 0 for each in results)

        layers = filter(worst, grouped(self.results, lambda each: each.layer).values())
        return self._table(sorted(layers, key=worst, reverse=True)[:WORST_LAYERS])

    def _table(self, layers: list[list[LayerResult]]) -> Table:
        formats, lines = [each.format for each in self.totals], []
        for results in layers:
            cells = {each.format: f"{_error(each.error)}, {_time(each)}" for each in results}
            first = results[0]
            shape = f"{first.n}x{first.k}"
            lines.append([first.layer, shape, *(cells.get(name, BLANK) for name in formats)])
        return Table(["layer", "N×K", *formats], "<<" + ">" * len(formats), lines)


def _doubt(*timed: LayerResult | FormatTotal) -> str:
    return "?" if any(each.unsteady for each in timed) else ""


def _time(timed: LayerResult | FormatTotal) -> str:
    return wording.duration(timed.time_us) + _doubt(timed)


def _error(share: float | None) -> str:
    return BLANK if share is None else f"{share:.2%}"


def format_choices(jobs: list[Job], rows: list[Row]) -> list[FormatChoice]:
    planned = {each.id: each for job in jobs for each in job.cases if each.layers}
    own = [row for row in rows if isinstance(row, Result) and row.case in planned]
    # What tells formats apart, and nothing that tells layers apart.
    entries, _ = name_results([replace(row, name="") for row in own])
    results: list[LayerResult] = []
    bits: dict[LayerResult, float] = {}
    for same in grouped(entries, lambda entry: (entry.row.case, entry.case)).values():
        row, case = same[0].row, planned[same[0].row.case]
        timed = [
            each for each in same if each.row.status in ("ok", "unchecked") and each.row.time_us
        ]
        best = min(timed, key=lambda each: each.row.time_us or 0, default=None)
        details = same[0].label("shape", "dtype", "init", "device", "unit", "padding")
        device = " ".join(filter(None, [row.device or row.hw, same[0].facets.get("unit")]))
        time_us, backend = (best.row.time_us, best.backend) if best else (None, None)
        timing = (time_us, backend, device, bool(best and is_unsteady(best.row)))
        for layer in case.layers:
            names = (case.model, layer.tokens, layer.name, f"{row.dtype} {details}".rstrip())
            result = LayerResult(*names, row.m, row.n, row.k, layer.error, *timing)
            results.append(result)
            bits[result] = case.case.problem.weight_bits
    return [
        FormatChoice(
            f"{model}, {wording.counted(tokens, 'token')}, on {device}",
            sorted(same, key=lambda each: _in_order(each.layer)),
            [_total(layers, bits) for layers in grouped(same, lambda each: each.format).values()],
        )
        for (model, tokens, device), same in grouped(
            results, lambda each: (each.model, each.tokens, each.device)
        ).items()
    ]


def _in_order(name: str) -> list[str]:
    """So that layer 2 comes before layer 10."""
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]


def _total(layers: list[LayerResult], bits: dict[LayerResult, float]) -> FormatTotal:
    errors = [each.error for each in layers if each.error is not None]
    times = [each.time_us for each in layers if each.time_us]
    winners = Counter(each.backend for each in layers if each.backend)
    return FormatTotal(
        layers[0].format,
        len(layers),
        fmean(errors) if errors else None,
        max(errors, default=None),
        sum(times) if len(times) == len(layers) else None,
        fmean([bits[each] for each in layers], [each.n * each.k for each in layers]),
        ", ".join(name for name, _ in winners.most_common()),
        any(each.unsteady for each in layers),
    )
