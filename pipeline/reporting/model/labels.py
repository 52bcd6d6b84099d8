"""Names for results that hold only what tells them apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pipeline.identity import short_hash
from pipeline.problem import EPILOGUES, Epilogue
from pipeline.records.results import CaseRow, Outcome, ProbeResult, Result
from pipeline.settings import grid_suffix

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups and their members keep the order they came in."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class NamedResult:
    """A result and its names among the others of a report."""

    row: Result
    facets: dict[str, str]  # only those that differ within the report
    backend: str  # with the options or variants that the sweep varied

    @property
    def case(self) -> str:
        return self.label()

    @property
    def full_case(self) -> str:
        """With the whole problem, for tools that show it apart from its report."""
        return f"{describe(self.row)} {self.label('name', *problem_facets(self.row))}".rstrip()

    @property
    def title(self) -> str:
        return f"{self.backend} on {self.case or shape(self.row)}"

    def label(self, *without: str) -> str:
        return " ".join(text for key, text in self.facets.items() if text and key not in without)


def shape(row: CaseRow) -> str:
    return f"{row.m}x{row.n}x{row.k}"


def unit(row: Outcome) -> str:
    """Which GPU of a fleet."""
    return ":".join(part for part in (row.host, row.device_id) if part)


def environment_of(row: Outcome) -> dict[str, str]:
    where = {"hw": row.hw, "device": row.device, "host": row.host, "device_id": row.device_id}
    return {key: value for key, value in (where | row.environment).items() if value}


def output_columns(row: CaseRow) -> int:
    epilogue = EPILOGUES.get(row.epilogue, Epilogue())  # a later release may have written the row
    return epilogue.activation.output_columns(row.n)


def leading_dimensions(row: CaseRow) -> dict[str, tuple[int, int]]:
    """Each as it is, and as it would be without padding."""
    c, d = (row.n, output_columns(row)) if row.out_layout == "n" else (row.m, row.m)
    a, b = row.k if row.layout[0] == "n" else row.m, row.n if row.layout[1] == "n" else row.k
    # Two 4-bit values share a byte, and a row starts on a new one.
    return {
        "lda": (row.lda, a + a % 2 * (row.formats.get("a") == "e2m1")),
        "ldb": (row.ldb, b + b % 2 * (row.formats.get("b") in ("e2m1", "int4", "uint4"))),
        "ldc": (row.ldc, c),
        "ldd": (row.ldd, d),
    }


def problem_facets(row: CaseRow) -> dict[str, str]:
    """The problem in words. A field at its default is empty."""
    padded = [f"{key}={ld}" for key, (ld, tight) in leading_dimensions(row).items() if ld != tight]
    padded += [f"stride_{key}={size}" for key, size in sorted(row.batch_strides.items())]
    groups = "+".join(map(str, row.groups))
    if len(groups) > 24:
        groups = f"{len(row.groups)}#{short_hash(row.groups)[:6]}"
    return {
        "shape": shape(row),
        "batch": f"batch={row.batch}" if row.batch != 1 else "",
        "groups": f"groups={groups}" if groups else "",
        "dtype": row.dtype,
        "layout": row.layout,
        "out_layout": f"out_layout={row.out_layout}" if row.out_layout != "n" else "",
        "epilogue": row.epilogue if row.epilogue != "none" else "",
        "alpha": f"alpha={row.alpha:.12g}" if row.alpha != 1 else "",
        "beta": f"beta={row.beta:.12g}" if row.beta else "",
        "padding": " ".join(padded),
    }


def describe(row: CaseRow) -> str:
    """The whole problem on one line, whatever stands beside it."""
    return " ".join(text for text in (row.name, *problem_facets(row).values()) if text)


def name_results(rows: list[Result]) -> tuple[list[NamedResult], dict[str, str]]:
    """The entries, with those of a case side by side, and the facets that all of them share."""
    formats = _differing(rows, lambda row: row.dtype, lambda row: row.formats)
    runs = grouped(rows, lambda row: (row.case, row.backend, row.timing, unit(row))).values()
    methods_differ = any(len({row.timing_method for row in run} - {None}) > 1 for run in runs)
    facets = [
        {"name": row.name}
        | problem_facets(row)
        | {
            "formats": " ".join(f"{key}={row.formats.get(key)}" for key in formats[row.dtype]),
            "init": row.init,
            "seed": f"seed={row.seed}" if row.seed else "",
            "timing": row.timing,
            "method": (row.timing_method or "") if methods_differ else "",
            "device": row.device or row.hw,
            "unit": unit(row),
            "repeat": f"repeat={row.repeat}" if row.repeat else "",
        }
        for row in rows
    ]
    first = facets[0] if facets else {}
    shared = {key: text for key, text in first.items() if all(f[key] == text for f in facets)}
    entries = [
        NamedResult(row, {key: text for key, text in found.items() if key not in shared}, backend)
        for row, found, backend in zip(rows, facets, _backend_names(rows), strict=True)
    ]
    cases = grouped(entries, lambda entry: entry.case).values()
    return [entry for case in cases for entry in case], shared


def name_probes(rows: list[ProbeResult]) -> list[tuple[str, ProbeResult]]:
    """Each by its instruction, and by its device too where there are several."""
    several = len(set(map(unit, rows))) > 1
    return [(f"{row.instruction} {unit(row)}" if several else row.instruction, row) for row in rows]


def _backend_names(rows: list[Result]) -> list[str]:
    options = _differing(rows, lambda row: row.backend, lambda row: row.options)
    named = [(_with_settings(row, options[row.backend]), row) for row in rows]
    # The tuner's choice differs from case to case, and a sweep runs the same variants on each.
    swept = set()
    for name, own in grouped(named, lambda pair: pair[0]).items():
        runs = grouped(
            (row for _, row in own), lambda row: (row.case, row.timing, row.repeat, unit(row))
        )
        tried = {frozenset(row.variant for row in run if row.variant) for run in runs.values()}
        if len(wanted := max(tried, key=len)) > 1 and all(each <= wanted for each in tried):
            swept.add(name)
    return [
        f"{name} {row.variant}" if name in swept and row.variant else name for name, row in named
    ]


def point_name(row: Result) -> str:
    """Its backend, with its point of a grid."""
    return row.backend + grid_suffix(row.grid)


def _with_settings(row: Result, keys: list[str]) -> str:
    return " ".join([point_name(row), *(f"{k}={row.options[k]}" for k in keys if k in row.options)])


def _differing(
    rows: list[Result],
    owner: Callable[[Result], str],
    values: Callable[[Result], Mapping[str, object]],
) -> dict[str, list[str]]:
    """For each owner, the keys whose values its rows disagree on."""
    return {
        name: [
            key
            for key in dict.fromkeys(key for row in own for key in values(row))
            if len({values(row).get(key) for row in own}) > 1
        ]
        for name, own in grouped(rows, owner).items()
    }
