"""A kernel's phases over time, from the Chrome trace that `profile=timeline` writes."""

import json
import math
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from pipeline.reporting import wording
from pipeline.reporting.charts import svg
from pipeline.reporting.model.labels import grouped
from pipeline.reporting.model.tables import Table

# None of the backends' colours, which mean the same throughout a page.
PHASE_COLOURS = (
    "#3b3f6b",
    "#c9b458",
    "#8fa8b8",
    "#7d4a57",
    "#b9d3b0",
    "#5d6d4e",
    "#d9b8c4",
    "#222",
)
LANES = 12
DRAWN_EVENTS = 6000
WIDTH, LEFT, RIGHT, PITCH = 1080, 190, 1060, 20


@dataclass(frozen=True)
class Span:
    phase: str
    role: str
    block: int
    thread: str
    start_us: float
    length_us: float


@dataclass(frozen=True)
class Timeline:
    picture: svg.Picture
    shares: Table


def read_timeline(path: Path) -> Timeline | None:
    """None for a file that holds no trace: the rest of the report is still worth having."""
    try:
        trace = json.loads(path.read_bytes())
        events = trace["traceEvents"] if isinstance(trace, dict) else trace
        spans = [_span(event) for event in events if event.get("ph") == "X"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    spans = [s for s in spans if s.length_us > 0 and math.isfinite(s.start_us + s.length_us)]
    return Timeline(_picture(spans), _shares(spans)) if spans else None


def _span(event: dict) -> Span:
    names = str(event["name"]), str(event.get("cat", ""))
    times_us = float(event["ts"]), float(event["dur"])
    return Span(*names, int(event["pid"]), str(event.get("tid", "")), *times_us)


def _shares(spans: list[Span]) -> Table:
    lines = []
    for role, own in grouped(spans, lambda span: span.role).items():
        role_us = sum(span.length_us for span in own)
        for phase, same in grouped(own, lambda span: span.phase).items():
            phase_us = sum(span.length_us for span in same)
            mean = wording.duration(phase_us / len(same))
            lines.append([role, phase, f"{len(same):,}", mean, wording.percent(phase_us / role_us)])
    return Table(["warp role", "phase", "times", "mean", "share of the role"], "<<>>>", lines)


def _picture(spans: list[Span]) -> svg.Picture:
    palette = dict(zip(dict.fromkeys(span.phase for span in spans), cycle(PHASE_COLOURS)))
    lanes = sorted(grouped(spans, lambda span: (span.block, span.role, span.thread)).items())
    drawn, events = [], 0
    for lane in lanes[:LANES]:
        drawn.append(lane)
        if (events := events + len(lane[1])) > DRAWN_EVENTS and len(drawn) >= 3:
            break
    first_us = min(span.start_us for _, own in drawn for span in own)
    ends_us = (span.start_us + span.length_us - first_us for _, own in drawn for span in own)
    axis = svg.Axis.linear("µs", ends_us)
    bottom = PITCH * len(drawn) + 4
    parts = axis.below(LEFT, RIGHT, 0, bottom)
    for index, ((block, role, _), own) in enumerate(drawn):
        top = PITCH * index + 3
        parts.append(svg.text(LEFT - 8, top + 12, f"block {block} {role}", "end"))
        for span in own:
            left = axis.place(span.start_us - first_us, LEFT, RIGHT)
            width = axis.place(span.length_us, 0, RIGHT - LEFT)
            parts.append(svg.box(left, top, width, PITCH - 4, palette[span.phase]))
    title = f"{len(drawn)} of {wording.counted(len(lanes), 'lane')}"
    return svg.Picture(title, svg.frame(WIDTH, bottom + 44, title, parts), palette, wide=True)
