"""A problem's buffers on the device.

Inputs and outputs each lie in an arena of equal slots. A slot holds one copy of every tensor,
between guard bytes. Launches rotate over the slots, and each launch of a batch has an output slot
of its own, so that every one of them can be checked afterwards.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pipeline.backends.base import Arguments
from pipeline.devices.base import ALIGNMENT, Device
from pipeline.engine.execution.allocation import Allocation
from pipeline.formats import FORMATS
from pipeline.numerics.input_set import InputSet
from pipeline.numerics.storage import POISON, Stored, padding_bytes
from pipeline.problem import Problem, Role, Tensor
from pipeline.problem.tensors import round_up

SMALLEST_GUARD_BYTES, LARGEST_GUARD_BYTES = 4096, 1 << 18
WIDEST_ELEMENT_BYTES = 8  # a stray element may hold bytes that look like the poison


@dataclass(frozen=True)
class SlotLayout:
    offsets: dict[Role, int]
    size_bytes: int

    @classmethod
    def of(cls, tensors: Mapping[Role, Tensor], spare_bytes: int = 0) -> "SlotLayout":
        offsets, end = {}, SMALLEST_GUARD_BYTES
        for role, tensor in tensors.items():
            line_bytes = tensor.ld * FORMATS[tensor.format].bits // 8
            guard = min(max(SMALLEST_GUARD_BYTES, 2 * line_bytes), LARGEST_GUARD_BYTES)
            offsets[role] = end
            end = round_up(end + tensor.stored_bytes + guard, ALIGNMENT)
        return cls(offsets, round_up(end + spare_bytes, ALIGNMENT))

    @classmethod
    def of_outputs(cls, problem: Problem) -> "SlotLayout":
        """A function that overlooks SwiGLU writes twice as much, which must do no harm."""
        is_narrowed = problem.output_columns < problem.n
        return cls.of(problem.outputs, problem.tensors[Role.D].stored_bytes if is_narrowed else 0)


def slot_bytes(problem: Problem) -> tuple[int, int]:
    """Of the inputs, and of the outputs."""
    return SlotLayout.of(problem.inputs).size_bytes, SlotLayout.of_outputs(problem).size_bytes


class Buffers:
    def __init__(self, device: Device, problem: Problem, slots: int, input_slots: int) -> None:
        self.device, self.problem = device, problem
        self.slots, self.input_slots = slots, input_slots
        self._in, self._out = SlotLayout.of(problem.inputs), SlotLayout.of_outputs(problem)
        sizes_bytes = input_slots * self._in.size_bytes, slots * self._out.size_bytes
        self._memory = [Allocation(device, size) for size in sizes_bytes]
        self._inputs, self._outputs = (each.address for each in self._memory)
        self.loaded: InputSet | None = None
        self._loaded_slots = self._cursor = 0
        self.pristine = 0  # the checksum of an input slot as it was loaded

    def close(self) -> None:
        self._memory = []

    @property
    def rotation_bytes(self) -> int:
        return self.input_slots * self._in.size_bytes + self.slots * self._out.size_bytes

    def load(self, inputs: InputSet, everywhere: bool) -> None:
        """Into the first slot, or into all."""
        device, size = self.device, self._in.size_bytes
        if self.loaded is not inputs:
            if self.loaded is None:  # at first, or after a kernel has written among its inputs
                self._write_guards()
            for role, offset in self._in.offsets.items():
                device.upload(self._inputs + offset, inputs.stored[role].packed)
            device.checksum(self._inputs, size, 1, 0)
            (self.pristine,) = device.checksums(1)
            self.loaded, self._loaded_slots = inputs, 1
        while everywhere and (done := self._loaded_slots) < self.input_slots:
            more = min(done, self.input_slots - done)
            device.copy(self._inputs + done * size, self._inputs, more * size)
            self._loaded_slots += more

    def _write_guards(self) -> None:
        """Each half of a gap holds the padding of the input beside it: NaN, where there is one."""
        tensors, starts = list(self.problem.inputs.values()), list(self._in.offsets.values())
        ends = [start + each.stored_bytes for start, each in zip(starts, tensors, strict=True)]
        middles = [
            round_up((end + start) // 2, 8) for end, start in zip(ends, starts[1:], strict=False)
        ]
        bounds = [0, *middles, self._in.size_bytes]
        for index, tensor in enumerate(tensors):
            for first, last in ((bounds[index], starts[index]), (ends[index], bounds[index + 1])):
                self.device.upload(self._inputs + first, padding_bytes(tensor.format, last - first))

    def advance(self, count: int) -> int:
        """The first of the `count` slots that have rested longest."""
        first = self._cursor if self._cursor + count <= self.slots else 0
        self._cursor = first + count
        return first

    def address(self, role: Role, slot: int) -> int:
        if role in self._out.offsets:
            return self._outputs + slot * self._out.size_bytes + self._out.offsets[role]
        return self._inputs + slot % self.input_slots * self._in.size_bytes + self._in.offsets[role]

    def arguments(self, slot: int, workspace: int) -> Arguments:
        data = {role: self.address(role, slot) for role in self.problem.tensors}
        return Arguments(data, workspace, self.device.stream, owner=self._memory)

    def poison(self, slots: range) -> None:
        size = self._out.size_bytes
        self.device.fill(self._outputs + slots.start * size, POISON, len(slots) * size)

    def checksum_outputs(self, slots: range) -> None:
        """They come first among the device's checksums."""
        size = self._out.size_bytes
        self.device.checksum(self._outputs + slots.start * size, size, len(slots), 0)

    def used_inputs(self, slots: range) -> range:
        return slots if slots.stop <= self.input_slots else range(self.input_slots)

    def checksum_inputs(self, slots: range) -> None:
        used, size = self.used_inputs(slots), self._in.size_bytes
        self.device.checksum(self._inputs + used.start * size, size, len(used), len(slots))

    def read_outputs(self, slot: int) -> tuple[dict[Role, Stored], str | None]:
        """The tensors, and where the guards around them were written, if they were."""
        size = self._out.size_bytes
        content = self.device.download(self._outputs + slot * size, size)
        outputs, stray = {}, None
        if (before := np.flatnonzero(content[:SMALLEST_GUARD_BYTES] != POISON)).size:
            stray = f"from {SMALLEST_GUARD_BYTES - before[0]} bytes before the start of D"
        starts = list(self._out.offsets.values())
        for (role, tensor), start, stop in zip(
            self.problem.outputs.items(), starts, [*starts[1:], size], strict=True
        ):
            end = start + tensor.stored_bytes
            outputs[role] = Stored.of_bytes(tensor, content[start:end])
            if (after := np.flatnonzero(content[end:stop] != POISON)).size:
                extent = "at least" if end + after[-1] + WIDEST_ELEMENT_BYTES >= stop else "up to"
                stray = f"{extent} {after[-1] + 1} bytes past the end of {role.name}"
        return outputs, stray
