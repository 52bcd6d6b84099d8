"""Whether other work on the machine spoilt a time."""

from pipeline.records.results import Result

DISTURBING_WAIT = 0.25  # the share of its turns that a kernel's threads waited for a core
UNSTEADY_SPREAD = 0.5


def is_disturbed(row: Result) -> bool:
    return (row.cpu_wait or 0) > DISTURBING_WAIT


def is_unsteady(row: Result) -> bool:
    return is_disturbed(row) or (row.spread or 0) > UNSTEADY_SPREAD
