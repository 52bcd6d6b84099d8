"""A picture of where an output was wrong."""

import math
from itertools import groupby

from pipeline.records.results import Failure, Result
from pipeline.reporting.charts import svg
from pipeline.reporting.model.labels import output_columns

SIDE, LEFT, TOP, MARGIN = 220, 62, 36, 8
SHADES = ("#f2a08f", "#e4705c", "#cb3f2f", "#9c1710")  # by quarters of a cell's elements


def error_map(row: Result) -> svg.Picture | None:
    if not ((failure := row.failure) and failure.map and failure.map[0]):
        return None
    height, width = SIDE / len(failure.map), SIDE / len(failure.map[0])
    parts = [svg.box(LEFT, TOP, SIDE, SIDE, "#eef1f5")]
    for line, shares in enumerate(failure.map):
        column = 0
        for quarters, run in groupby(math.ceil(min(share, 1) * len(SHADES)) for share in shares):
            cells = len(list(run))
            if quarters:
                shade = SHADES[quarters - 1]
                x, y = LEFT + column * width, TOP + line * height
                parts.append(svg.box(x, y, cells * width, height, shade))
            column += cells
    rows, columns = failure.cell
    title = (
        f"Map of errors in {failure.tensor.upper()}. "
        f"A cell is {rows}×{columns} elements; darker means more of them are wrong."
    )
    parts += _axes(failure, row)
    return svg.Picture(title, svg.frame(LEFT + SIDE + MARGIN, TOP + SIDE + MARGIN, title, parts))


def _axes(failure: Failure, row: Result) -> list[str]:
    middle = TOP + SIDE / 2
    parts = [
        svg.text(LEFT + SIDE / 2, 11, "column", more='class="axis"'),
        svg.text(12, middle, "row", more=f'class="axis" transform="rotate(-90 12 {middle})"'),
    ]
    for share, index in _ticks(len(failure.map[0]), failure.cell[1], output_columns(row)):
        x = LEFT + share * SIDE
        parts.append(svg.line([(x, TOP - 4), (x, TOP)], 'class="edge"'))
        parts.append(svg.text(x, TOP - 8, str(index), "end" if share == 1 else "middle"))
    for share, index in _ticks(len(failure.map), failure.cell[0], row.m):
        y = TOP + share * SIDE
        parts.append(svg.line([(LEFT - 4, y), (LEFT, y)], 'class="edge"'))
        parts.append(svg.text(LEFT - 6, y + 4, str(index), "end"))
    return parts


def _ticks(cells: int, cell_size: int, size: int) -> list[tuple[float, int]]:
    """At the edges of cells, each as its share of the side and the elements before it."""
    edges = sorted({round(cells * quarter / 4) for quarter in range(4)} - {cells})
    whole = cells * cell_size
    # A last cell may be short, and a tensor other than D has sizes of its own.
    end = size if whole - cell_size < size <= whole else whole
    return [*((edge / cells, edge * cell_size) for edge in edges), (1, end)]
