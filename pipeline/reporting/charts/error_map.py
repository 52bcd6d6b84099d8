"""A picture of where an output was wrong."""

import math
from itertools import groupby

from pipeline.records.results import Failure
from pipeline.reporting.charts import svg

SIDE = 220
SHADES = ("#f2a08f", "#e4705c", "#cb3f2f", "#9c1710")  # by quarters of a cell's elements


def error_map(failure: Failure) -> svg.Picture | None:
    if not failure.map or not failure.map[0]:
        return None
    height, width = SIDE / len(failure.map), SIDE / len(failure.map[0])
    parts = [svg.box(0, 0, SIDE, SIDE, "#eef1f5")]
    for row, shares in enumerate(failure.map):
        column = 0
        for quarters, run in groupby(math.ceil(min(share, 1) * len(SHADES)) for share in shares):
            cells = len(list(run))
            if quarters:
                shade = SHADES[quarters - 1]
                parts.append(svg.box(column * width, row * height, cells * width, height, shade))
            column += cells
    rows, columns = failure.cell
    title = (
        f"Map of errors in {failure.tensor.upper()}, row 0 on top. "
        f"A cell is {rows}×{columns} elements; darker means more of them are wrong."
    )
    return svg.Picture(title, svg.frame(SIDE, SIDE, title, parts))
