"""Tables and text on a terminal of any width. Nothing is cut short or read as markup."""

from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.text import Text

from pipeline.reporting import wording
from pipeline.reporting.model.labels import grouped
from pipeline.reporting.model.tables import VERDICT, Table, tone

STYLES = {"good": "green", "bad": "bold red", "doubtful": "yellow", "quiet": "dim"}
GAP = 2


def print_line(console: Console, text: str, style: str = "", indent: int = 0) -> None:
    """Wrapped on a terminal, and whole in a pipe, where grep reads it."""
    line = Text(wording.printable(text), style)
    if console.is_terminal:
        console.print(Padding(line, (0, 0, 0, indent), expand=False))
    else:
        console.print(Text(" " * indent) + line, soft_wrap=True)


def print_verbatim(console: Console, text: str) -> None:
    """For what must survive copying: a compiler's output, or a command."""
    console.print(Segments([Segment(wording.printable(text).rstrip("\n") + "\n")]), crop=False)


def print_topic(console: Console, topic: str, lines: list[str], limit: int, rest_in: str) -> None:
    console.print()
    print_line(console, topic, "bold")
    for line in lines[:limit]:
        print_line(console, line, indent=2)
    if len(lines) > limit:
        print_line(console, f"and {len(lines) - limit:,} more in {rest_in}", "dim", indent=2)


def print_table(console: Console, table: Table) -> None:
    """Where the lines are too wide, the first column becomes headings above the others."""
    headers, *lines = (list(map(wording.one_line, line)) for line in (table.headers, *table.lines))
    widths = [max(map(cell_len, column)) for column in zip(headers, *lines, strict=True)]
    labelled = any(line[0] for line in lines)
    subjects = grouped(lines, lambda line: line[0])
    too_wide = labelled and _span(widths[1:], 1) > console.width
    if too_wide and console.is_terminal and len(subjects) == len(lines):
        _print_records(console, headers, lines)
        return
    # Long lines do no harm in a pipe, so a table that cannot be made to fit stays whole there.
    whole = _span(widths, GAP) <= console.width or (too_wide and not console.is_terminal)
    inline = labelled and whole
    first = 0 if inline else 1
    gap = GAP if inline or _span(widths[1:], GAP) <= console.width else 1

    def laid_out(line: list[str]) -> Text:
        cells = []
        for column in range(first, len(line)):
            cell = Text()
            cell.append(line[column], _style(headers[column], line[column], line is headers))
            cell.align("left" if table.align[column] == "<" else "right", widths[column])
            cells.append(cell)
        text = Text(" " * gap).join(cells)
        text.rstrip()
        return text

    output = [laid_out(headers), Text("─" * _span(widths[first:], gap), "dim")]
    for label, own in ({"": lines} if inline else subjects).items():
        if label:
            output.append(Text(label, "bold cyan"))
        output += map(laid_out, own)
    console.print(Text("\n").join(output), soft_wrap=True)


def _span(widths: list[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _style(header: str, cell: str, is_header: bool) -> str:
    return "bold" if is_header else STYLES[tone(cell)] if header == VERDICT else ""


def _print_records(console: Console, headers: list[str], lines: list[list[str]]) -> None:
    for label, *cells in lines:
        print_line(console, label, "bold cyan")
        pairs = [f"{header}: {cell}" for header, cell in zip(headers[1:], cells, strict=True)]
        packed = pairs[:1]
        for pair in pairs[1:]:
            if cell_len(f"  {packed[-1]} · {pair}") <= console.width:
                packed[-1] += f" · {pair}"
            else:
                packed.append(pair)
        for text in packed:
            print_line(console, text, indent=2)
