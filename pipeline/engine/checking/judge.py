"""Judging the launches of a batch. Outputs with the same hash are checked once."""

import time
from pathlib import Path

from pipeline.engine.execution.batch import Observation
from pipeline.engine.execution.contender import Contender
from pipeline.engine.execution.disguise import with_changed_a
from pipeline.identity import short_hash
from pipeline.numerics.bounds import needs_squares
from pipeline.numerics.check import check
from pipeline.numerics.input_set import TIMED, InputSet
from pipeline.numerics.reference import Reference
from pipeline.numerics.storage import Stored
from pipeline.numerics.tensor_files import save_tensors
from pipeline.problem import Role
from pipeline.records.runs import Finding, Measurement

# Where the bits differ on every launch, one output a batch is checked, and this much more.
EXTRA_CHECKING_S = 0.05
LATE_WRITER_WAIT_S = 0.05

OUTLIVED = Finding(
    "its output went on changing after the call returned: "
    "work on another stream or thread outlives the call"
)


def tensors_name(record: Measurement) -> str:
    """A folder name for a backend's tensors, whatever its own name holds."""
    return short_hash(record.key)[:8]


class Judge:
    late_writer_wait_s = LATE_WRITER_WAIT_S  # only names a fault better, and finds none

    def __init__(
        self, reference: Reference, folder: Path | None, keep_outputs: Path | None
    ) -> None:
        """Failing tensors are kept under `folder`; `keep_outputs` gets a passing one for each."""
        self._reference, self._folder, self._keep_outputs = reference, folder, keep_outputs
        self._passed: dict[object, Finding] = {}

    def find_fault(
        self, contender: Contender, inputs: InputSet, seen: Observation
    ) -> Finding | None:
        """What was wrong, if anything."""
        if seen.inputs_changed:
            return Finding("it changed its inputs, or wrote to the memory around them")
        record, standard, deadline = contender.record, _standard(contender, inputs), None
        for slot, checksum in reversed(seen.checksums.items()):
            mask = seen.changed_a.get(slot)
            key = (standard, mask, checksum)
            must_save = self._keep_outputs and inputs.name == TIMED and not record.finding
            if key not in self._passed or must_save:
                if deadline and time.monotonic() > deadline:
                    continue
                given = with_changed_a(inputs, mask) if mask else inputs
                finding = self._examine(contender, given, slot, checksum)
                if finding.reason:
                    return finding
                self._passed[key] = finding
                deadline = deadline or time.monotonic() + EXTRA_CHECKING_S
            if inputs.name == TIMED:
                record.finding = record.finding or self._passed[key]
        return None

    def count_passed(self, contender: Contender, seen: Observation, slots: list[int]) -> int:
        """Of these outputs on the timed inputs."""
        standard = _standard(contender, contender.loaded.timed)
        keys = ((standard, seen.changed_a.get(slot), seen.checksums[slot]) for slot in slots)
        return sum(key in self._passed for key in keys)

    def _examine(self, contender: Contender, inputs: InputSet, slot: int, checksum: int) -> Finding:
        buffers, record = contender.loaded.buffers, contender.record

        def has_changed(waits: bool = True) -> bool:
            if waits:
                with contender.attempt("finishing its launches"):
                    buffers.device.synchronize()
            buffers.checksum_outputs(range(slot, slot + 1))
            return buffers.device.checksums(1) != [checksum]

        outputs, stray = buffers.read_outputs(slot)
        # On a CPU, waiting means outlasting idle thread pools, which spin for many milliseconds.
        if has_changed(waits=buffers.device.info.kind != "cpu"):
            return OUTLIVED
        if stray:
            return Finding(f"it wrote outside its output, {stray}")
        finding = check(inputs, contender.plan.precision, outputs, self._reference)
        if finding.reason:
            time.sleep(self.late_writer_wait_s)
            if self.late_writer_wait_s and has_changed():
                return OUTLIVED
            self._keep_failure(record, inputs, outputs)
        elif self._keep_outputs and inputs.name == TIMED and not record.finding:
            save_tensors(self._keep_outputs / tensors_name(record), outputs)
        return finding

    def _keep_failure(
        self, record: Measurement, inputs: InputSet, outputs: dict[Role, Stored]
    ) -> None:
        if self._folder is None:
            return
        name = f"failed-{short_hash([record.key, record.variant])[:8]}"
        save_tensors(self._folder / name, inputs.stored | outputs)
        record.kept_tensors = name


def _standard(contender: Contender, inputs: InputSet) -> object:
    """What an output is held to. Precision plays no part where the answer is exact."""
    smooth = inputs.problem.activation.is_smooth
    has_sums = bool({Role.SUM_A, Role.SUM_B, Role.SUM_D} & inputs.problem.tensors.keys())
    precision = contender.plan.precision
    allowances = (
        *(precision.epilogue_bits, precision.flush_inputs, precision.flush_outputs),
        *(precision.saturate, precision.overflow, precision.mask_bits),
    )
    has_slack = needs_squares(inputs) or smooth or has_sums or any(allowances)
    return inputs.serial, precision if has_slack else None
