"""Walks the events of a Chrome trace one at a time, as a trace can be larger than memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pipeline.workloads.source import BadValue, Source

EVENTS = re.compile(r'"traceEvents"\s*:\s*\[|\A\s*\[(?=\s*\{\s*")')
_LARGEST_EVENT = 2**21
_GAP = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # the profiler leaves control characters in names


def events(source: Source) -> Iterator[dict[str, Any]]:
    """`source.line` follows the first line of each event."""
    text = source.read(2 * _LARGEST_EVENT)
    opening = EVENTS.search(text)
    assert opening, "only a file that was recognised as a trace is read as one"
    source.line, counted, position, ended = 1, 0, opening.end(), False
    while True:
        gap = _GAP.match(text, position)
        position = gap.end() if gap else position
        source.line += text.count("\n", counted, position)
        counted = position
        if not ended and len(text) - position < _LARGEST_EVENT:
            more = source.read(_LARGEST_EVENT)
            text, counted, position, ended = text[position:] + more, 0, 0, not more
            continue
        if text.startswith("]", position):
            return
        try:
            event, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            source.line += text.count("\n", counted, getattr(error, "pos", counted))
            raise BadValue("the trace is cut off or is not JSON here. Export it again.") from None
        if isinstance(event, dict):
            yield event
