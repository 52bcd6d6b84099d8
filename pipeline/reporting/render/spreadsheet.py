"""results.csv: a line for each result, safe to open in a spreadsheet."""

import csv
import io
from dataclasses import fields

from pipeline.records.results import Row
from pipeline.records.soak import BurnIn
from pipeline.reporting import wording

FIRST_COLUMNS = (
    *("name", "m", "n", "k", "batch", "dtype", "layout", "epilogue", "calls", "hw", "backend"),
    *("variant", "status", "time_us", "tflops", "gbps", "roofline_share", "speedup"),
    *("speedup_low", "speedup_high", "reason"),
)
FORMULA_STARTS = ("=", "+", "-", "@")


def flatten(row: Row) -> dict[str, object]:
    """The single values of a row. A mapping's entries become `field.key`."""
    flat: dict[str, object] = {}
    for field in fields(row):
        value = getattr(row, field.name)
        if isinstance(value, dict):
            flat |= {f"{field.name}.{key}": each for key, each in value.items()}
        elif isinstance(value, tuple):
            flat[field.name] = " ".join(map(str, value))
        elif isinstance(value, BurnIn):
            single = {k: v for k, v in vars(value).items() if not isinstance(v, list | dict)}
            flat |= {f"soak.{key}": each for key, each in single.items()}
        elif not isinstance(value, list) and field.name not in ("failure", "soak"):
            flat[field.name] = value
    return flat


def results_csv(rows: list[Row]) -> str:
    lines = [flatten(row) for row in rows]
    columns = dict.fromkeys(key for line in lines for key in line)
    axes = [column for column in columns if column.startswith("grid.")]
    first = [*FIRST_COLUMNS, *axes, *(["rank"] if axes else [])]
    rest = sorted(columns, key=lambda column: "." in column)
    return to_csv(list(dict.fromkeys([*first, *rest])), lines)


def to_csv(columns: list[str], lines: list[dict[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(line.get(column)) for column in columns] for line in lines)
    return text.getvalue()


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = wording.printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
