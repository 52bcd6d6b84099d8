"""Putting each contender's variant through every input set, before it may be timed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.batch import Batch, run_batch
from pipeline.engine.execution.contender import Contender
from pipeline.errors import Unsupported
from pipeline.numerics.exact_sets import TWIN_SETS, exact_set, room_for, set_names
from pipeline.numerics.input_set import InputSet
from pipeline.records.runs import Finding


def screen(contenders: list[Contender], judge: Judge) -> None:
    """A variant that fails gives way to the next fastest, until one passes or none is left."""
    pending = [each for each in contenders if each.is_running]
    while pending:
        failed: dict[Contender, Finding] = {}
        for inputs, takers in _input_sets(pending):
            for contender in takers:
                if contender.is_running and contender not in failed:
                    if finding := _try(contender, inputs, judge):
                        failed[contender] = finding
                    if finding and not contender.next_variants:
                        _mark_dropped(contender, finding)
                        contender.fail(finding)
        pending = [each for each, finding in failed.items() if _take_next(each, finding)]


def _input_sets(contenders: list[Contender]) -> Iterator[tuple[InputSet, list[Contender]]]:
    """Each set is made once for all who share it, and only one is held at a time."""
    groups: dict[object, list[Contender]] = {}
    for each in contenders:
        room = room_for(each.loaded.case.problem, each.plan.precision)
        groups.setdefault((each.loaded.case.id, room), []).append(each)
    for group in groups.values():
        case = group[0].loaded.case
        room = room_for(case.problem, group[0].plan.precision)
        for name in set_names(case.problem, room):
            takers = [each for each in group if each.is_users or name not in TWIN_SETS]
            if any(each.is_running for each in takers):
                yield exact_set(name, case, room), takers
    for each in contenders:
        yield each.loaded.timed, [each]


def _try(contender: Contender, inputs: InputSet, judge: Judge) -> Finding | None:
    contender.loaded.buffers.load(inputs, everywhere=False)
    try:
        return judge.find_fault(contender, inputs, run_batch(contender, Batch()))
    except Unsupported as error:
        contender.refuse(error)
        return None


def _mark_dropped(contender: Contender, finding: Finding) -> None:
    record = contender.record
    record.candidates = [
        replace(each, outcome=f"wrong: {finding.reason}", time_us=None, tflops=None)
        if each.variant == record.variant
        else each
        for each in record.candidates
    ]


def _take_next(contender: Contender, finding: Finding) -> bool:
    if not contender.is_running:
        return False
    _mark_dropped(contender, finding)
    record = contender.record
    dropped = f"variant {record.variant} was dropped: {finding.reason}"
    while contender.next_variants:
        with suppress(Unsupported):
            contender.use(contender.next_variants.pop(0))
            record.reason, record.finding = record.reason or dropped, None
            return True
    contender.fail(finding)
    return False
