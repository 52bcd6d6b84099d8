"""The validated outputs that a backend's launches are compared with."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.allocation import Allocation
from pipeline.engine.execution.batch import Batch, run_batch
from pipeline.engine.execution.blame import Retired
from pipeline.engine.execution.buffers import Buffers, SlotLayout
from pipeline.engine.execution.contender import Contender
from pipeline.engine.execution.disguise import varies_product
from pipeline.numerics.input_set import InputSet
from pipeline.numerics.timed_set import UNROUNDED_INITS, timed_set
from pipeline.problem import Case

PRODUCTS = 3
MOST_TRIES, MAJORITY = 5, 3  # so that a rare fault cannot become the expected output
SIGN_TRIES = 3


@dataclass(frozen=True)
class Expected:
    """One backend's output slot on one set of inputs, guard bytes included."""

    on_device: Allocation
    on_host: np.ndarray
    repeats: bool  # most launches give these very bits
    ignores_signs: bool  # and still do when columns of A and those rows of B are negated
    first_output: Allocation | None  # what the slot must hold before a launch that updates it


def products_for(case: Case, timed: InputSet) -> list[InputSet]:
    """Their outputs must differ, so that a launch that writes nothing is seen."""
    is_drawn = case.inputs_digest is None and case.init not in UNROUNDED_INITS
    init = case.init if is_drawn else "normal"
    seeds = range(case.seed + 1, case.seed + PRODUCTS)
    return [timed, *(timed_set(Case(case.problem, init, seed)) for seed in seeds)]


def expect(contender: Contender, inputs: InputSet, judge: Judge) -> Expected:
    """Raises Retired if the output is wrong."""
    buffers, record = contender.loaded.buffers, contender.record
    plain, disguised = replace(contender, is_users=False), replace(contender, is_users=True)
    buffers.load(inputs, everywhere=False)
    seen: Counter[int] = Counter()
    while seen.total() < MOST_TRIES and max(seen.values(), default=0) < MAJORITY:
        last = run_batch(plain, Batch())
        seen[last.checksums[0]] += 1
    if finding := judge.find_fault(plain, inputs, last):
        record.stopped, record.reason, record.finding = "wrong", finding.reason, finding
        raise Retired(record)
    on_device = _copy_of_output(buffers)
    on_host = buffers.device.download(on_device.address, _output_bytes(buffers))
    repeats = max(seen.values()) == MAJORITY
    ignores_signs = repeats and inputs.can_negate and not varies_product(disguised)
    if ignores_signs:
        tries = [run_batch(disguised, Batch()).checksums for _ in range(SIGN_TRIES)]
        ignores_signs = 2 * tries.count(last.checksums) > SIGN_TRIES
    first_output = None
    if fillers := contender.planned.output_fillers(range(1)):
        buffers.poison(range(1))
        for fill in fillers:
            fill()
        first_output = _copy_of_output(buffers)
    return Expected(on_device, on_host, repeats, ignores_signs, first_output)


def output_slot(buffers: Buffers) -> int:
    """The address of the first."""
    role, offset = next(iter(SlotLayout.of(buffers.problem.outputs).offsets.items()))
    return buffers.address(role, 0) - offset


def _output_bytes(buffers: Buffers) -> int:
    return SlotLayout.of(buffers.problem.outputs).size_bytes


def _copy_of_output(buffers: Buffers) -> Allocation:
    copy = Allocation(buffers.device, _output_bytes(buffers))
    buffers.device.copy(copy.address, output_slot(buffers), _output_bytes(buffers))
    return copy
