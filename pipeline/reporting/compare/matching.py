"""Which result of one run stands for which of another."""

from collections.abc import Hashable
from dataclasses import dataclass, fields

from pipeline.errors import UsageError
from pipeline.records.results import CaseRow, ProbeResult, Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.labels import describe, grouped, problem_facets

DEVICE = ("host", "device_id")
LABELS = ("seed", "name", "repeat")
# What partners must agree in, from the closest match down. A row that failed has no method.
CLOSENESS = (
    ("timing_method", "options", *DEVICE, *LABELS, "variant"),
    ("timing_method", "options", *DEVICE, *LABELS),
    ("timing_method", "options", *DEVICE),
    ("timing_method", "options", *LABELS, "variant"),
    ("timing_method", "options"),
    ("options", *DEVICE),
    ("options",),
    ("timing_method", *DEVICE),
    (),
)


@dataclass(frozen=True)
class Pair:
    """One side may be absent, and never both."""

    base: Row | None
    new: Row | None

    @property
    def row(self) -> Row:
        row = self.new or self.base
        assert row
        return row


def match(base: list[Row], new: list[Row]) -> list[Pair]:
    """Raise UsageError where the runs measured in ways that cannot be compared."""
    _require_common_conditions(base, new)
    olds, news = grouped(base, subject), grouped(new, subject)
    return [pair for key in olds | news for pair in _pair_up(olds.get(key, []), news.get(key, []))]


def subject(row: Row) -> Hashable:
    """Seeds, names, call counts and hardware may differ between runs."""
    if isinstance(row, ProbeResult):
        return (row.backend, row.probe, row.instruction)
    point, formats = (tuple(sorted(each.items())) for each in (row.grid, row.formats))
    return (row.backend, point, formats, *problem_facets(row).values())


def subject_fields(row: Row) -> dict[str, object]:
    """What a record in JSON says of the result that it is about."""
    case = [field.name for field in fields(CaseRow) if field.name != "schema"]
    own = [*case, "timing", "grid"] if isinstance(row, Result) else ["probe", "instruction"]
    return {key: getattr(row, key) for key in ("kind", "backend", *own)}


def _pair_up(olds: list[Row], news: list[Row]) -> list[Pair]:
    """A subject has several results where a sweep repeats it, or a fleet does."""
    pairs = []
    for traits in CLOSENESS:
        found, olds, news = _take_pairs(olds, news, traits)
        pairs += found
    if olds and news:
        _require_comparable(olds[0], news[0])
    # One reference device may stand for a whole fleet.
    references = {_setting(pair.base): pair.base for pair in pairs if pair.base}
    pairs += [Pair(references.get(_setting(row)), row) for row in news]
    for pair in pairs:
        _require_comparable(pair.base, pair.new)
    return pairs + [Pair(row, None) for row in olds]


def _take_pairs(
    olds: list[Row], news: list[Row], traits: tuple[str, ...]
) -> tuple[list[Pair], list[Row], list[Row]]:
    """The pairs that agree in these traits, and what is left of each side."""

    def key(row: Row) -> Hashable:
        return tuple(str(getattr(row, name, None)) for name in ("init", "timing", *traits))

    waiting = grouped(news, key)
    pairs, unpaired = [], []
    for row in olds:
        if partners := waiting.get(key(row)):
            pairs.append(Pair(row, partners.pop(0)))
        else:
            unpaired.append(row)
    return pairs, unpaired, [row for partners in waiting.values() for row in partners]


def _conditions(row: Row | None) -> tuple[str | None, ...]:
    return (row.init, row.timing, row.timing_method) if isinstance(row, Result) else ()


def _setting(row: Row) -> Hashable:
    return (row.init, row.timing, *row.options.items()) if isinstance(row, Result) else ()


def _require_comparable(base: Row | None, new: Row | None) -> None:
    names = ("input distributions", "timing modes", "timing methods")
    for name, before, after in zip(names, _conditions(base), _conditions(new), strict=False):
        if before and after and before != after and isinstance(base, Result):
            raise _refusal(name, [before], [after], f" for {base.backend} on {describe(base)}")


def _require_common_conditions(base: list[Row], new: list[Row]) -> None:
    for name, field in ("timing modes", "timing"), ("input distributions", "init"):
        before, after = (
            sorted({getattr(row, field) for row in rows if isinstance(row, Result)})
            for rows in (base, new)
        )
        if before and after and set(before).isdisjoint(after):
            raise _refusal(name, before, after)


def _refusal(name: str, before: list[str], after: list[str], where: str = "") -> UsageError:
    return UsageError(
        wording.one_line(
            f"Cannot compare different {name}{where}: base has '{wording.some(before)}' and out "
            f"has '{wording.some(after)}'. That alone moves the figures, so measure again with "
            "the same timing and init options."
        )
    )
