"""Putting each contender's variant through every input set, before it may be timed."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np

from pipeline.devices.cpu import has_bf16_units
from pipeline.engine.checking.guard_pages import find_stray_read
from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.batch import Batch, run_batch
from pipeline.engine.execution.contender import Contender
from pipeline.engine.execution.disguise import varies_product
from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.numerics.edges.reach import Floor, Reach, reach_for
from pipeline.numerics.edges.sets import edge_sets
from pipeline.numerics.exact_sets import TWIN_SETS, exact_set, room_for, set_names
from pipeline.numerics.input_set import InputSet
from pipeline.problem import Case
from pipeline.records.results import Candidate
from pipeline.records.runs import Finding

FEWEST_EDGE_SETS = {"cpu": 3, "gpu": 6}  # however large the problem; a GPU's launch costs little


def screen(contenders: list[Contender], judge: Judge) -> None:
    """A variant that fails gives way to the next fastest, until one passes or none is left."""
    pending = [each for each in contenders if each.is_running]
    while pending:
        failed: dict[Contender, Finding] = {}
        for contender, finding in faults(pending, judge):
            failed[contender] = finding
            if not contender.next_variants:
                _mark_dropped(contender, finding)
                contender.fail(finding)
        pending = [each for each, finding in failed.items() if _take_next(each, finding)]


def screen_variants(contender: Contender, variants: list[str], judge: Judge) -> list[str]:
    """Every variant of a user's kernel is held to the checks, and one that is wrong fails it.

    Returns them with those that refuse the problem last.
    """
    copies = []
    for variant in variants:
        copy = replace(contender, record=replace(contender.record), next_variants=variants)
        try:
            copy.use(variant)
        except Unsupported as error:
            copy.refuse(error)
        copies.append(copy)
    try:
        found = dict(faults([each for each in copies if each.is_running], judge))
    finally:
        for copy in copies:
            copy.release()
    if wrong := [each for each in copies if each in found]:
        record, first = contender.record, wrong[0].record
        record.variant, record.precision = first.variant, first.precision
        record.kept_tensors = first.kept_tensors
        record.candidates = [
            Candidate(str(each.record.variant), f"wrong: {found[each].reason}") for each in wrong
        ]
        if others := [str(each.record.variant) for each in wrong[1:]]:
            record.remarks.append(f"Also wrong: {', '.join(others)}.")
        if len(wrong) < len(variants):
            record.remarks.append("To time one variant by itself, pin it with variant=NAME.")
        finding = found[wrong[0]]
        contender.fail(replace(finding, reason=f"variant {first.variant}: {finding.reason}"))
    refused = {each.record.variant for each in copies if not each.is_running}
    return sorted(variants, key=refused.__contains__)


def faults(contenders: list[Contender], judge: Judge) -> Iterator[tuple[Contender, Finding]]:
    """The first fault of each, as it is found."""
    failed = set()
    for inputs, takers in _input_sets(contenders):
        for contender in takers:
            is_due = contender.is_running and contender not in failed
            if is_due and (finding := _try(contender, inputs, judge)):
                failed.add(contender)
                yield contender, finding
        if all(each in failed or not each.is_running for each in contenders):
            return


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
    yield from _edge_sets(contenders)
    for each in contenders:
        yield each.loaded.timed, [each]


def _edge_sets(contenders: list[Contender]) -> Iterator[tuple[InputSet, list[Contender]]]:
    groups: dict[tuple[Case, Reach], list[Contender]] = {}
    for each in contenders:
        reach = reach_for(each.loaded.case.problem, each.plan.precision, _floor(each))
        groups.setdefault((each.loaded.case, reach), []).append(each)
    for (case, reach), group in groups.items():
        fewest = FEWEST_EDGE_SETS["cpu" if group[0].device.info.kind == "cpu" else "gpu"]
        for index, inputs in enumerate(edge_sets(case, reach, fewest)):
            # An emulator's launch costs as much as a large problem's.
            takers = [each for each in group if index < fewest or not each.record.simulated]
            if not any(each.is_running for each in takers):
                break
            yield inputs, takers


def _floor(contender: Contender) -> Floor:
    """A GPU's fp32 atomics flush subnormals, and so do a processor's bf16 instructions."""
    if contender.device.info.kind != "cpu":
        return Floor(sums=True)
    flushes = has_bf16_units() and FORMATS[contender.loaded.case.problem.a.format].bits <= 16
    return Floor(inputs=flushes, sums=flushes)


def _try(contender: Contender, inputs: InputSet, judge: Judge) -> Finding | None:
    contender.loaded.buffers.load(inputs, everywhere=False)
    try:
        # We ask for overflow, so numpy should not warn of it in a kernel.
        with np.errstate(all="ignore") if inputs.products else nullcontext():
            fault = judge.find_fault(contender, inputs, run_batch(contender, Batch()))
        if fault or inputs is not contender.loaded.timed:
            return fault
        if varies_product(contender):
            # The same prepared weights must serve another A.
            seen = run_batch(contender, Batch(may_change_product=True))
            fault = judge.find_fault(contender, inputs, seen)
        if not fault and contender.is_users and contender.device.info.kind == "cpu":
            fault = find_stray_read(contender)
        return fault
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
