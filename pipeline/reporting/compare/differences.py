"""What differs between runs besides their results."""

from collections.abc import Iterable

from pipeline.records.results import Result, Row
from pipeline.reporting import wording
from pipeline.reporting.model.labels import environment_of, grouped, point_name

Differences = dict[str, tuple[str, str]]  # before and after
Facts = Iterable[tuple[str, str]]  # a key may have several values, as in a fleet


def environment_changes(base: list[Row], new: list[Row]) -> Differences:
    return differences(_environment(base), _environment(new))


def differences(before: Facts, after: Facts) -> Differences:
    olds, news = _by_key(before), _by_key(after)
    changes = {}
    for key in olds | news:
        old, now = olds.get(key, [wording.BLANK]), news.get(key, [wording.BLANK])
        if old != now:
            # Of a fleet's many values, those that differ come first.
            changes[key] = (
                wording.some(sorted(old, key=now.__contains__)),
                wording.some(sorted(now, key=old.__contains__)),
            )
    return changes


def as_lines(changes: Differences) -> list[str]:
    return [f"{key}: {old} → {new}" for key, (old, new) in changes.items()]


def as_record(changes: Differences) -> dict[str, dict[str, str]]:
    return {key: {"base": old, "new": new} for key, (old, new) in changes.items()}


def _environment(rows: list[Row]) -> Facts:
    built = (row for row in rows if isinstance(row, Result))
    yield from (pair for row in rows for pair in environment_of(row).items())
    yield from ((f"build of {point_name(row)}", row.build) for row in built if row.build)


def _by_key(facts: Facts) -> dict[str, list[str]]:
    by_key = grouped(sorted(set(facts)), lambda pair: pair[0])
    return {key: [value for _, value in same] for key, same in by_key.items()}
