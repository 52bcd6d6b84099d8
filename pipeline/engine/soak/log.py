"""soak.jsonl: a burn-in's whole record, a line at a time. The verdict is drawn from it alone."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from pipeline.records.results import SCHEMA, Status, require_schema
from pipeline.records.runs import Finding, Run
from pipeline.records.soak import Health, WrongLaunch


@dataclass(frozen=True, kw_only=True)
class Start:
    kind: Literal["start"] = "start"
    schema: int = SCHEMA
    length_s: float
    flops: int  # of one launch
    backends: list[str]
    run: Run  # as measured before the burn-in


@dataclass(frozen=True, kw_only=True)
class Ready:
    """A backend has its validated outputs, and its inputs are in memory."""

    kind: Literal["ready"] = "ready"
    backend: str
    compared: bool
    host_paced: bool  # its time depends on the host's cores, which other work may share
    slots: int
    slot_bytes: int


@dataclass(frozen=True, kw_only=True)
class Turn:
    kind: Literal["turn"] = "turn"
    at_s: float  # at its end
    backend: str
    taken_s: float
    launches: int
    time_us: float  # of one launch
    threads: float = 0  # on a CPU: how many wanted a core, on average,
    waited: float = 0  # and for what share of the turn they had none
    mismatches: int = 0
    examined: list[WrongLaunch] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Sensed:
    kind: Literal["health"] = "health"
    health: Health


@dataclass(frozen=True, kw_only=True)
class Stop:
    """A backend cannot go on."""

    kind: Literal["stop"] = "stop"
    backend: str
    status: Status
    reason: str
    finding: Finding | None = None
    at_s: float = 0


@dataclass(frozen=True, kw_only=True)
class End:
    kind: Literal["end"] = "end"


Line = Start | Ready | Turn | Sensed | Stop | End
_LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="kind")])


def read_log(path: Path) -> Iterator[Line]:
    """Nothing if it is absent. A line that a kill cut in two is passed over."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for text in file:
            try:
                line = _LINE.validate_json(text)
            except ValidationError:
                continue
            if isinstance(line, Start):
                require_schema(line.schema, path)
            yield line


class LogWriter:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab+")
        if (size := self._file.tell()) and os.pread(self._file.fileno(), 1, size - 1) != b"\n":
            self._file.write(b"\n")

    def write(self, line: Line) -> None:
        self._file.write(_LINE.dump_json(line) + b"\n")
        self._file.flush()

    def sync(self) -> None:
        """A burn-in may well take the whole machine down."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
