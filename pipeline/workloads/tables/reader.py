"""Finds a table's header and rows among the titles, comments and other output around them."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

from pipeline.workloads.gemm import Found
from pipeline.workloads.source import CUT_OFF, BadValue, Source
from pipeline.workloads.tables import cutlass, rows
from pipeline.workloads.tables.cells import TIME_UNITS_US, Numbers, plain_cell, plain_title
from pipeline.workloads.tally import Tally

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_SIZES = frozenset("mnk")
_BENCH_RESULTS = frozenset({"hipblasltgflops", "rocblasgflops"})
_SUMMARY = re.compile(r"\s*((sub|grand )?totals?|sum|average|(geo)?mean)\W*", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|##+$)|```")  # but not a spreadsheet's error
_NUMBER = re.compile(r"[-+#\s]*\d[\d\s.,'’_e+]*|#(N/A|[A-Z/0]+[!?]|##+)", re.IGNORECASE)


def recognises(head: str) -> bool:
    return any(_separator(line) for line in _first_lines(head))


def missing_size(head: str) -> tuple[int, str] | None:
    """The line of a header that has only two of M, N and K, and the third."""
    for number, line in enumerate(_first_lines(head), 1):
        for separator in _SEPARATORS.strip(" "):
            if len(missing := _SIZES - set(_titles(line, separator))) == 1:
                return number, min(missing).upper()
    return None


def read(source: Source, tally: Tally) -> None:
    for header in source.lines():
        if separator := _separator(header):
            break
        if len(_NUMBER.findall(header)) > 2 and not re.search("[a-z]{2}.* [a-z]{2}", header):
            tally.skip_line("it stands above the header")
    assert separator, "only a file that was recognised as a table is read as one"
    titles = _titles(header, separator)
    table: _Table | None = _Table(titles, separator, source, tally)
    tables = {tuple(titles): table}
    header_line = source.line
    for row, has_newline in _rows(source, separator):
        if table and table.has_sizes(row):
            table.add(row, has_newline)
            continue
        # Joined files repeat the header, and a bench tool prints one for each kind of call.
        titles = [plain_title(cell) for cell in row]
        if set(titles) >= _SIZES:
            if tuple(titles) not in tables:
                tables[tuple(titles)] = _Table(titles, separator, source, tally)
            table = tables[tuple(titles)]
        elif len(_SIZES & set(titles)) == 2 or _BENCH_RESULTS & set(titles):
            table = None
        elif any(titles) and not _COMMENT.match(row[0]):
            tally.skip_line("it has no sizes" if table else "its header lacks M, N or K")
    if source.line == header_line:
        tally.left_out("There is no row below its header.")


class _Table:
    """The rows under one header."""

    def __init__(self, titles: list[str], separator: str, source: Source, tally: Tally) -> None:
        self._titles, self._source, self._tally = titles, source, tally
        self._numbers = Numbers(separator)
        self._is_cutlass = cutlass.recognises(titles)
        known = cutlass.COLUMNS if self._is_cutlass else rows.COLUMNS
        self._columns = _columns(titles, known)
        self._sizes = [self._columns[key] for key in "mnk"]
        self._time = next((key for key in self._columns if key in TIME_UNITS_US), None)
        self._keys = [
            key for key in self._columns if key not in ("calls", "name", *TIME_UNITS_US.keys())
        ]
        self._pick = itemgetter(*map(self._columns.get, self._keys))
        lists_trials = self._is_cutlass or bool(_BENCH_RESULTS & set(titles))
        once = lists_trials and "calls" not in self._columns
        self._add = tally.adder(self._parse, once=once)

        if unread := [title for title in titles if title and title not in known]:
            tally.note(f"Columns that were not read: {', '.join(unread)[:300]}.")
        if rows.is_column_major(set(self._columns)):
            tally.note("The transpose columns mark a column-major table, so M and N were swapped.")
        if self._is_cutlass:
            tally.note("Where D is column-major, M and N were swapped.")
        if once:
            tally.note("These rows are a benchmark's trials, so each distinct GEMM is one call.")

    def has_sizes(self, row: list[str]) -> bool:
        """One number is enough, so that a row with a fault in another size gets a message."""
        return any(at < len(row) and _NUMBER.fullmatch(row[at]) for at in self._sizes)

    def add(self, row: list[str], has_newline: bool) -> None:
        missing = len(self._titles) - len(row)
        row += [""] * missing
        name = self._cell(row, "name")
        is_numbered = row[0][1:2].isdigit() and 0 not in self._sizes  # "#1 qkv" is a name
        if _COMMENT.match(row[0]) and not is_numbered:
            self._tally.skip_line("a line that starts with # is a comment")
        elif _SUMMARY.fullmatch(row[0]) or _SUMMARY.fullmatch(name):
            self._tally.skip_line("it sums up the table, so it is not a GEMM")
        elif missing > 0 and not has_newline and self._titles[-1]:
            raise BadValue(CUT_OFF)
        elif missing < 0 and "".join(row[missing:]).strip():
            raise BadValue(f"it has {len(row)} cells, but the header has {len(self._titles)}")
        elif calls := self._numbers.size("calls", self._cell(row, "calls") or "1"):
            self._add(self._pick(row), calls, name, self._time_us(row))
        else:
            self._tally.skip_line("its count of calls is 0")

    def _cell(self, row: list[str], key: str) -> str:
        return row[self._columns[key]].strip() if key in self._columns else ""

    def _cells(self, picked: tuple[str, ...]) -> dict[str, str]:
        pairs = zip(self._keys, picked, strict=True)
        return {key: plain_cell(text) for key, text in pairs if text.strip()}

    def _time_us(self, row: list[str]) -> float | None:
        if not self._time or (self._is_cutlass and cutlass.failed(self._cells(self._pick(row)))):
            return None
        text = self._cell(row, self._time)
        time_us = self._numbers.time_us(text, TIME_UNITS_US[self._time])
        if text and not time_us:
            self._tally.ignore_time()
        return time_us

    def _parse(self, picked: tuple[str, ...]) -> Found:
        if self._is_cutlass:
            return cutlass.parse(self._cells(picked), self._numbers)
        file_name = self._source.path.name.lower()
        return rows.parse(self._cells(picked), set(self._columns), self._numbers, file_name)


def _rows(source: Source, separator: str) -> Iterator[tuple[list[str], bool]]:
    """The cells of each remaining row, and whether it ends in a newline."""
    reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        for line in source.lines():
            spanned.append(line.strip(" ") if separator == " " else line)
            yield spanned[-1]

    try:
        for row in reader(lines()):
            if len(spanned) > 1:  # a quotation mark left open would swallow the rows below it
                next(reader(spanned, strict=True))
            yield row, spanned[-1].endswith("\n")
            spanned.clear()
    except csv.Error as error:
        source.line -= len(spanned) - 1
        raise BadValue(f"{error}. Check its quotation marks.") from None


def _first_lines(head: str) -> list[str]:
    return head.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]


def _titles(line: str, separator: str) -> list[str]:
    if len(line) > 10_000 or "\0" in line:
        return []
    cells = next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True), [])
    return [plain_title(cell) for cell in cells]


def _separator(line: str) -> str | None:
    """What parts the cells, if this line is a header."""
    for separator in _SEPARATORS:
        titles = set(_titles(line, separator))
        # A sentence may well mention M, N and K, so with spaces every word must be a column.
        if titles >= _SIZES and (separator != " " or titles <= {"", *rows.COLUMNS}):
            return separator
    return None


def _columns(titles: list[str], known: dict[str, str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, title in enumerate(titles):
        is_repeat = title in known and columns.setdefault(known[title], index) != index
        if is_repeat and known[title] not in TIME_UNITS_US:
            raise BadValue(f"two columns give {known[title]}. Rename or remove one.")
    return columns
