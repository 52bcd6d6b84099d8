"""A model's layers in each format: on the terminal, as a page, in Markdown and as CSV."""

from dataclasses import asdict, fields
from pathlib import Path

from rich.console import Console

from pipeline.files import write_text
from pipeline.records.sweep import Sweep
from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.charts.svg import Axis, Chart, Picture, Point
from pipeline.reporting.model.layers import FormatChoice, LayerResult
from pipeline.reporting.render import markdown
from pipeline.reporting.render.page import render
from pipeline.reporting.render.printing import print_line, print_table
from pipeline.reporting.render.spreadsheet import to_csv

PAGE, MARKDOWN, CSV = "layers.html", "layers.md", "layers.csv"
MEANING = (
    "Bits are those of a weight, scales included. "
    "A layer's error is how far the format moves its output, as a share of that output's norm. "
    "Its time is that of the fastest backend on its shape, and has a ? where it was erratic or "
    "waited for cores."
)
WORST = "The layers that suffer most (error, time)"


def write_layers(folder: Path, choices: list[FormatChoice], sweep: Sweep) -> None:
    lines = [asdict(result) for choice in choices for result in choice.results]
    write_text(folder / CSV, to_csv([each.name for each in fields(LayerResult)], lines))
    write_text(folder / MARKDOWN, _markdown(choices, sweep))
    shown = {"choices": choices, "sweep": sweep, "meaning": MEANING, "worst": WORST}
    write_text(folder / PAGE, render("layers.html.j2", plots=_plots, **shown))


def show_layers(folder: Path, choices: list[FormatChoice], console: Console) -> None:
    for choice in choices:
        for title, table in ((choice.title, choice.totals_table()), (WORST, choice.worst_table())):
            if table.lines:
                console.print()
                print_line(console, wording.one_line(title), "bold")
                print_table(console, table)
    print_line(console, f"\n{MEANING}", "dim")
    console.print(f"Every layer: {folder / PAGE}", markup=False, soft_wrap=True)


def _markdown(choices: list[FormatChoice], sweep: Sweep) -> str:
    blocks = ["# Layers and formats", MEANING, markdown.bullets(sweep.notes)]
    for choice in choices:
        blocks += [f"## {markdown.escape(choice.title)}", markdown.table(choice.totals_table())]
        if (worst := choice.worst_table()).lines:
            blocks += [f"### {WORST}", markdown.table(worst)]
        blocks += ["### Every layer", markdown.table(choice.layers_table())]
    return "\n\n".join(blocks) + "\n"


def _plots(choice: FormatChoice) -> list[Picture]:
    totals = [
        Point(1e6 / each.time_us, 100 * each.mean_error, each.format, each.format)
        for each in choice.totals
        if each.time_us and each.mean_error is not None
    ]
    layers = [
        Point(2e-6 * e.m * e.n * e.k / e.time_us, 100 * e.error, e.format, f"{e.layer}, {e.format}")
        for e in choice.results
        if e.time_us and e.error is not None
    ]
    palette, pictures = svg.colours(each.format for each in choice.totals), []
    for title, speed, error, points in (
        ("Each format", "passes through all layers a second", "mean error, %", totals),
        ("Each layer", "TFLOP/s", "error, %", layers),
    ):
        if points:
            x, y = (
                Axis.linear(speed, (p.x for p in points)),
                Axis.linear(error, (p.y for p in points)),
            )
            chart = Chart(f"{title}: lower and further right is better", x, y, palette)
            chart.scatter(points)
            pictures.append(chart.picture())
    return pictures
