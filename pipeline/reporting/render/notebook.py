"""A sweep's results as a fragment of HTML, for a notebook to show."""

from pipeline.reporting.model import tables
from pipeline.reporting.model.labels import grouped
from pipeline.reporting.model.summary import Summary
from pipeline.reporting.render.page import render

MOST_ROWS = 150
MOST_LINES = 10  # of failures, and of each topic


def notebook_html(summary: Summary) -> str:
    shown = summary.entries
    if len(shown) > MOST_ROWS:
        shown = tables.costliest(shown, MOST_ROWS)
    best = {
        case: max(each.row.tflops or 0 for each in own)
        for case, own in grouped(shown, lambda each: each.case).items()
    }
    return render(
        "notebook.html.j2",
        summary=summary,
        results=tables.results_table(shown).without_blank_columns(),
        shares=[(each.row.tflops or 0) / (best[each.case] or 1) for each in shown],
        probes=tables.probe_tables(summary.probes[:MOST_ROWS]).values(),
        left_out=len(summary.entries) - len(shown),
        most_lines=MOST_LINES,
    )
