"""Whether other work on the machine spoilt a time."""

from pipeline.records.results import Result

DISTURBING_WAIT = 0.25  # the share of its turns that a kernel's threads waited for a core


def is_disturbed(row: Result) -> bool:
    return (row.cpu_wait or 0) > DISTURBING_WAIT
