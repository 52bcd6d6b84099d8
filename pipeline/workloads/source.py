"""A workload file as text: bounded in size, read once, and aware of the line that it is at."""

import gzip
import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO, TypeVar

from pipeline.errors import UsageError
from pipeline.problem.request import LARGEST_SIZE

LARGEST_FILE_BYTES = 2 * 2**30  # after unpacking
LONGEST_LINE = 2**20
HEAD_LENGTH = 2**20  # what a format is recognised by
CUT_OFF = "the line is cut off. Complete it or remove it."
SAVE_AS_UTF8 = (
    'Save it as UTF-8: choose "CSV UTF-8" in a spreadsheet, or use Out-File -Encoding utf8 '
    "in PowerShell."
)
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_DEFLATE_BEST_RATIO = 1032
_DAMAGED = (EOFError, zlib.error, gzip.BadGzipFile)

T = TypeVar("T")


class BadValue(Exception):
    """The line being read is cut off or holds nonsense, so the file is refused."""


class Source:
    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self.line = 0  # readers that do not go line by line keep this up themselves
        self._stream = stream
        self.head = ""
        self.undecoded_line: int | None = None  # the latest that held bytes which are not UTF-8

    def peek(self) -> None:
        try:
            self.head = self._stream.read(HEAD_LENGTH)
        except EOFError:
            # Meet the end of a cut-off archive again line by line, to say where it is.
            self._stream.seek(0)
            for _ in self.lines():
                pass
        self._stream.seek(0)

    def lines(self) -> Iterator[str]:
        """Each ends in a newline, except perhaps the last."""
        while line := self._stream.readline(LONGEST_LINE):
            self.line += 1
            if len(line) == LONGEST_LINE:
                raise self.error("it is longer than the limit of 1 MiB a line")
            if _UNDECODED in line:
                self.undecoded_line = self.line
            yield line

    def read(self, length: int) -> str:
        text = self._stream.read(length)
        if _UNDECODED in text:
            self.undecoded_line = 0
        return text

    def error(self, message: str) -> UsageError:
        where = f", line {self.line}" if self.line else ""
        if self.line and self.line == self.undecoded_line:
            message = f"{message.rstrip('.')}. This line is not UTF-8. {SAVE_AS_UTF8}"
        return UsageError(f"{self.path}{where}: {message}")


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    try:
        if not path.is_file():
            raise UsageError(f"workload={path} is not a file. Check the path.")
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        size = path.stat().st_size
        if size > LARGEST_FILE_BYTES or (packed and _unpacks_past_limit(path, size)):
            raise UsageError(
                f"{path} holds more than the limit of {LARGEST_FILE_BYTES / 2**30:g} GiB of text. "
                "Record fewer steps, or split the file."
            )
        opener = gzip.open if packed else open
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as stream:
            source = Source(path, stream)
            try:
                source.peek()
                yield source
            except _DAMAGED:
                source.line += 1
                raise source.error("the gzip data is cut off or damaged. Copy it again.") from None
    except OSError as error:
        raise UsageError(f"workload={path} cannot be read: {error.strerror}") from None


def _unpacks_past_limit(path: Path, size: int) -> bool:
    """Unpacking alone is many times quicker than parsing up to the limit."""
    if size * _DEFLATE_BEST_RATIO <= LARGEST_FILE_BYTES:
        return False
    unpacked = 0
    with gzip.open(path) as file, suppress(*_DAMAGED):  # reading says where the damage is
        while unpacked <= LARGEST_FILE_BYTES and (block := file.read(2**20)):
            unpacked += len(block)
    return unpacked > LARGEST_FILE_BYTES


def whole(name: str, value: object) -> int:
    """A size, stride or count."""
    text = str(value)
    if not (text.isascii() and text.isdigit()):
        raise BadValue(f"{name} is {text[:40]!r}, but must be a whole number, such as 4096")
    if len(text) > 40 or int(text) > LARGEST_SIZE:
        raise BadValue(f"{name} is {text[:40]}, which is beyond the limit of 2^40")
    return int(text)


def real(name: str, value: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadValue(f"{name} is {value[:40]!r}, but must be a number, such as 0.5")
    return number


def duration_us(text: str, unit_us: float = 1.0) -> float | None:
    """Tools mark a run that failed with inf, -1, 0 or a word, and none of those is a time."""
    with suppress(ValueError):
        if 0 < (time_us := float(text) * unit_us) < math.inf:
            return time_us
    return None


def choice(name: str, value: str, meanings: Mapping[str, T]) -> T:
    if value not in meanings:
        known = ", ".join(filter(None, meanings))
        raise BadValue(f"{name} is {value[:40]!r}, but must be one of {known}")
    return meanings[value]


def flag(name: str, value: str) -> bool:
    yes, no = ("1", "true", "yes", "y"), ("0", "false", "no", "none", "")
    return choice(name, value, dict.fromkeys(yes, True) | dict.fromkeys(no, False))
