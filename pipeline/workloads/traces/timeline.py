"""A trace's events in order of time, with each GPU kernel at the place where it was launched.

A trace lists operators, modules and kernels far apart, and can be larger than memory. So they are
joined and sorted in a temporary database on disk.
"""

import json
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from pipeline.errors import UsageError
from pipeline.workloads.source import Source, real
from pipeline.workloads.traces import operators
from pipeline.workloads.traces.events import events
from pipeline.workloads.traces.kernels import is_gemm_kernel, multiplies


class Kind(IntEnum):
    SCOPE = 0  # a module, or a range that the user named
    COMPILING = 1  # torch.compile runs operators on tensors without data
    BACKWARD = 2  # one node of the backward pass
    OPERATOR = 3  # any other that may launch GEMM kernels
    GEMM = 4
    LAUNCH = 5
    GRAPH_LAUNCH = 6


class Span(NamedTuple):
    thread: str
    start: float
    end: float
    kind: int
    name: str
    arguments: str  # of a GEMM, as JSON
    sequence: int | None  # ties a backward node to its forward operator
    line: int
    # Of a launch:
    kernels_us: float
    gemm_kernels: int
    gemm_kernels_us: float


_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE spans (thread, start, end, kind, name, arguments, sequence, line, external);
CREATE TABLE launches (correlation PRIMARY KEY, thread, start, kind) WITHOUT ROWID;
CREATE TABLE kernels (correlation, external, us, is_gemm, kind);
CREATE TABLE layers (sequence PRIMARY KEY, name, general_name) WITHOUT ROWID;
"""
# Some tools record no launch for a kernel. Its external id may still name its operator.
_IN_ORDER = """
SELECT thread, start, end, kind, name, arguments, sequence, line, 0, 0, 0 FROM spans
UNION ALL
SELECT coalesce(l.thread, s.thread, ''), coalesce(l.start, s.start, 0),
    coalesce(l.start, s.start, 0), max(coalesce(l.kind, 0), k.kind), '', '', NULL, 0,
    k.us, k.gemms, k.gemm_us
FROM (
    SELECT correlation, external, max(kind) AS kind, sum(us) AS us, sum(is_gemm) AS gemms,
        sum(us * is_gemm) AS gemm_us
    FROM kernels GROUP BY correlation, iif(correlation IS NULL, external, 0)
) AS k
LEFT JOIN launches AS l ON l.correlation = k.correlation
LEFT JOIN spans AS s ON l.correlation IS NULL
    AND s.rowid = (SELECT rowid FROM spans WHERE external = k.external)
ORDER BY 2, 3 DESC, 4, 8
"""
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime")
_MODULE = "nn.Module: "
_BACKWARD = "autograd::engine::evaluate_function"
_COMPILING = re.compile(r"(?i).*(compile|aot_|benchmark|_backward_impl).*\(dynamo_timed\)")
# Ranges that frameworks add, which name a step and not a layer.
_NO_LAYER = re.compile(
    r"ProfilerStep|##|Torch-Compiled|execute_|DistributedDataParallel|\[param\||.*dynamo_timed"
    r"|\w+ccl:|gloo:"
)


class Timeline:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.kernels = self.graph_launches = self.fused_attention = 0
        self.has_device = False

    def spans(self) -> Iterator[Span]:
        """By their start, and an outer one before those inside it."""
        self._database.execute("CREATE INDEX ids ON spans (external) WHERE external NOT NULL")
        return map(Span._make, self._database.execute(_IN_ORDER))

    def remember_layer(self, sequence: int, names: tuple[str, str]) -> None:
        self._database.execute("REPLACE INTO layers VALUES (?, ?, ?)", (sequence, *names))

    def forward_layer(self, sequence: int | None) -> tuple[str, str] | None:
        query = "SELECT name, general_name FROM layers WHERE sequence = ?"
        return self._database.execute(query, (sequence,)).fetchone()

    def add(self, event: dict[str, Any], line: int) -> None:
        category, name = str(event.get("cat")).lower(), str(event.get("name"))
        self.has_device |= category == "kernel" or category.endswith(("runtime", "driver"))
        if category == "kernel":
            self._add_kernel(event, name)
        elif category in _LAUNCHES:
            self._add_launch(event, name)
        elif category == "python_function":
            if name.startswith(_MODULE):
                self._add_span(event, Kind.SCOPE, name, line)
        else:
            if name.startswith("aten::_scaled_dot_product") and "math" not in name:
                self.fused_attention += 1
            if (kind := _kind(category, name)) is not None:
                self._add_span(event, kind, name, line)

    def _add_kernel(self, event: dict[str, Any], name: str) -> None:
        self.kernels += 1
        kind = Kind.GRAPH_LAUNCH if _number(event, "graph id") else Kind.LAUNCH
        correlation, external = _number(event, "correlation"), _number(event, "External id")
        if external == correlation:  # in old traces it is a copy, and names no operator
            external = None
        row = correlation, external, _time(event, "dur"), is_gemm_kernel(name), int(kind)
        self._database.execute("INSERT INTO kernels VALUES (?, ?, ?, ?, ?)", row)

    def _add_launch(self, event: dict[str, Any], name: str) -> None:
        correlation = _number(event, "correlation")
        if correlation is None or not re.search("Launch|Enqueue", name):
            return
        kind = Kind.GRAPH_LAUNCH if "GraphLaunch" in name else Kind.LAUNCH
        self.graph_launches += kind == Kind.GRAPH_LAUNCH
        row = correlation, _thread(event), _time(event, "ts"), int(kind)
        self._database.execute("INSERT OR IGNORE INTO launches VALUES (?, ?, ?, ?)", row)

    def _add_span(self, event: dict[str, Any], kind: Kind, name: str, line: int) -> None:
        start, arguments = _time(event, "ts"), ""
        if kind == Kind.GEMM:
            arguments = json.dumps([_args(event).get(key) for key in operators.RECORDED])
        is_forward = not _number(event, "Fwd thread id")
        sequence = _number(event, "Sequence number")
        row = (
            *(_thread(event), start, start + _time(event, "dur"), int(kind)),
            name.removeprefix(_MODULE)[:200].encode(errors="replace").decode(),
            arguments,
            sequence if is_forward or kind == Kind.BACKWARD else None,
            line,
            _number(event, "External id") if kind >= Kind.OPERATOR else None,
        )
        self._database.execute("INSERT INTO spans VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)


@contextmanager
def read_timeline(source: Source) -> Iterator[Timeline]:
    try:
        with closing(sqlite3.connect("")) as database:  # a file that is deleted on closing
            database.executescript(_TABLES)
            timeline = Timeline(database)
            for event in events(source):
                timeline.add(event, source.line)
            yield timeline
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"{source.path} could not be sorted in the temporary folder: {error}. "
            "Set TMPDIR to a folder with room."
        ) from None


@lru_cache(maxsize=1024)
def _kind(category: str, name: str) -> Kind | None:
    if category not in ("cpu_op", "operator", "user_annotation"):
        return None
    if _COMPILING.match(name):
        return Kind.COMPILING
    if category == "user_annotation":
        return None if _NO_LAYER.match(name) else Kind.SCOPE
    if name in operators.NAMES:
        return Kind.GEMM
    if name.startswith(_BACKWARD):
        return Kind.BACKWARD
    if name.startswith(("PythonSubclass", "PythonDispatchMode")):
        return None
    return Kind.OPERATOR if multiplies(name) or not name.startswith("aten::") else None


def _args(event: dict[str, Any]) -> dict[str, Any]:
    args = event.get("args")
    return args if isinstance(args, dict) else {}


def _number(event: dict[str, Any], key: str) -> int | None:
    value = _args(event).get(key)
    return value if isinstance(value, int) and abs(value) < 2**63 else None


def _time(event: dict[str, Any], key: str) -> float:
    return real(key, str(event.get(key, 0)))


def _thread(event: dict[str, Any]) -> str:
    return ascii(f"{event.get('pid')} {event.get('tid')}")
