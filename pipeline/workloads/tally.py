"""Merges the calls that a reader finds, and keeps count of what it skips or assumes."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

from pipeline.errors import UsageError
from pipeline.problem import Request, make_problem
from pipeline.workloads.gemm import Found, Unusable
from pipeline.workloads.presets import dtype_of
from pipeline.workloads.source import Source

MOST_GEMMS = 100_000  # distinct ones
_MOST_REMARKS = 50
_MOST_NAMES = 4
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\xa0\u2028-\u202e\ud800-\udfff]")

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Entry:
    request: Request
    calls: int
    name: str = ""
    file_time_us: float | None = None  # of one call, where the file records times


@dataclass(frozen=True)
class Workload:
    kind: str
    entries: list[Entry]
    notes: list[str]
    unexplained_share: float = 0.0  # of a trace's GEMM time on the GPU, which no entry stands for


@dataclass
class _Count:
    first_line: int
    calls: int = 0
    names: dict[str, str] = field(default_factory=dict)  # by the name without instance numbers
    timed_calls: int = 0
    total_us: float = 0.0
    least_us: float | None = None

    def describe(self, unit: str) -> str:
        calls = counted(self.calls, unit)
        return f"{calls}, first at line {self.first_line}" if self.first_line else calls

    def name(self, name: str, general_name: str) -> None:
        if general_name in self.names:
            self.names[general_name] = name if self.names[general_name] == name else general_name
        elif len(self.names) <= _MOST_NAMES:
            self.names[general_name] = name

    def time(self, time_us: float) -> None:
        self.timed_calls += 1
        self.total_us += time_us
        self.least_us = min(time_us, self.least_us or time_us)


class Tally:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._gemms: dict[Request, _Count] = {}
        self._remarks: dict[tuple[str, str, str], _Count] = {}
        self._notes: list[str] = []
        self._causes: list[str] = []
        self.unexplained_share = 0.0
        # Repeats in a trace are calls of one kernel. In a table they are rival kernels.
        self.averages_times = False

    def adder(self, parse: Callable[[Key], Found], *, once: bool = False) -> Callable[..., bool]:
        """A function that counts `parse(key)`, and says whether that gave a GEMM.

        A log repeats a few calls many times, so each key is parsed once and after that costs a
        look-up. `parse` raises Unusable for a GEMM to skip, and BadValue to refuse the file.
        With `once`, a GEMM that comes again is not another call.
        """

        @lru_cache(maxsize=MOST_GEMMS)
        def counts(key: Key) -> tuple[_Count | None, list[_Count]]:
            try:
                found = parse(key)
                gemm = self._gemm(found.request)
            except Unusable as reason:
                return None, [self._remark("Skipped", str(reason))]
            return gemm, [self._remark("Assumed for", each) for each in found.assumptions]

        def add(
            key: Key,
            calls: int = 1,
            name: str = "",
            time_us: float | None = None,
            general_name: str = "",  # shown in place of several names that share it
        ) -> bool:
            gemm, remarks = counts(key) if calls else (None, [])
            if gemm and once and gemm.calls:
                calls = 0
            for remark in remarks:
                remark.calls += calls
            if gemm:
                gemm.calls += calls
                if name:
                    gemm.name(name, general_name or name)
                if time_us:
                    gemm.time(time_us)
            return gemm is not None

        return add

    def skip_line(self, reason: str) -> None:
        self._remark("Skipped", reason, "line").calls += 1

    def ignore_time(self) -> None:
        self._remark("Ignored the time on", "it is no positive number", "line").calls += 1

    def note(self, text: str) -> None:
        text = _printable(text)
        if text not in self._notes and len(self._notes) < _MOST_REMARKS:
            self._notes.append(text)

    def left_out(self, text: str) -> None:
        """A note on work that has no entry. If there is no entry at all, it is the error."""
        self._causes.append(_printable(text))
        self.note(text)

    def workload(self, kind: str) -> Workload:
        remarks = [
            f"{verb} {count.describe(unit)}: {reason}."
            for (verb, reason, unit), count in self._remarks.items()
            if count.calls
        ]
        if not self._gemms:
            why = " ".join(remarks[:3] + self._causes[:3])
            raise UsageError(
                f"{self._source.path} is a {kind} with no usable GEMM. "
                + (why or "Record a step that multiplies matrices.")
            )
        entries = [
            Entry(request, count.calls, _join([*count.names.values()]), self._time_us(count))
            for request, count in self._gemms.items()
        ]
        return Workload(kind, entries, self._notes + remarks, self.unexplained_share)

    def _time_us(self, count: _Count) -> float | None:
        if self.averages_times and count.timed_calls:
            return count.total_us / count.timed_calls
        return count.least_us

    def _gemm(self, request: Request) -> _Count:
        if request not in self._gemms:
            if 0 in (request.m, request.n, request.k, request.batch):
                raise Unusable("a size is 0, so there is nothing to multiply")
            try:
                make_problem(request, dtype_of(request))
            except UsageError as error:
                raise Unusable(str(error)) from None
            if len(self._gemms) == MOST_GEMMS:
                raise self._source.error(
                    f"this passes the limit of {MOST_GEMMS:,} distinct GEMMs. Split the file."
                )
            self._gemms[request] = _Count(self._source.line)
        return self._gemms[request]

    def _remark(self, verb: str, reason: str, unit: str = "call") -> _Count:
        key = verb, _printable(reason[:300].rstrip(".")), unit
        if key not in self._remarks and len(self._remarks) >= _MOST_REMARKS:
            key = verb, "further reasons, too many to list", unit
        return self._remarks.setdefault(key, _Count(self._source.line))


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def _join(names: list[str]) -> str:
    shown = [*names[:_MOST_NAMES], "…"] if len(names) > _MOST_NAMES else names
    return _printable(", ".join(shown))


def _printable(text: str) -> str:
    """Control characters would reach the terminal, and a lone surrogate cannot be saved."""
    return _UNPRINTABLE.sub(" ", _COLOUR.sub("", text))
