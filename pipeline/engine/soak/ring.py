"""The burn-in's memory: a long ring of input slots, and a few output slots.

The ring is cut into groups with as many slots as there are outputs. All the slots of a group have
one product, so one pass compares their outputs. The next group has another product, so an output
that was not written is wrong, and none has to be poisoned between launches.
"""

import random
from dataclasses import replace

from pipeline.devices.base import Device
from pipeline.engine.execution.allocation import Allocation
from pipeline.engine.execution.buffers import Buffers, SlotLayout, slot_bytes
from pipeline.engine.soak.expected import PRODUCTS
from pipeline.numerics.input_set import InputSet
from pipeline.numerics.storage import POISON
from pipeline.problem import Problem, Role

GPU_MEMORY_SHARE = 0.8  # the rest is for what libraries allocate as they go
# A host's memory is shared with everything else on it, so most of it is taken only when asked for.
CPU_MEMORY_SHARE, USUAL_CPU_BYTES, USUAL_CPU_SLOTS = 0.25, 256 << 20, 192
MOST_SLOTS = 8192  # each has a launch bound to it for every backend


def ring_size(
    device: Device, problem: Problem, share: float | None, group: int, prepared_bytes: int
) -> tuple[int, int]:
    """The slots in all, and in a group: `group`, a power of two, or a smaller one that fits."""
    room_bytes, most = int((share or GPU_MEMORY_SHARE) * device.free_bytes()), MOST_SLOTS
    if device.info.kind == "cpu" and share is None:
        room_bytes = min(int(CPU_MEMORY_SHARE * device.free_bytes()), USUAL_CPU_BYTES)
        most = USUAL_CPU_SLOTS
    input_bytes, output_bytes = slot_bytes(problem)
    input_bytes += prepared_bytes
    while group > 1 and 3 * group * (output_bytes + PRODUCTS * input_bytes) > room_bytes:
        group //= 2
    slots = min(most, (room_bytes - group * output_bytes) // input_bytes)
    return max(1, slots // (PRODUCTS * group)) * PRODUCTS * group, group


class Ring:
    def __init__(
        self, staging: Buffers, products: list[InputSet], slots: int, group: int, signs: bool
    ) -> None:
        """With `signs`, each slot has other columns of A and rows of B negated."""
        self.device, self.problem = staging.device, staging.problem
        self.staging, self.products, self.slots, self.group = staging, products, slots, group
        self.inputs = SlotLayout.of(self.problem.inputs)
        self.outputs = SlotLayout.of(self.problem.outputs)
        self._signs = signs
        self._input_memory = Allocation(self.device, slots * self.inputs.size_bytes)
        self._output_memory = Allocation(self.device, group * self.outputs.size_bytes)
        for slot in sorted(range(slots), key=self.product):
            self._write(slot)

    @property
    def owner(self) -> object:
        return self._input_memory, self._output_memory

    def product(self, slot: int) -> int:
        return slot // self.group % PRODUCTS

    def output(self, slot: int) -> int:
        return self._output_memory.address + slot % self.group * self.outputs.size_bytes

    def addresses(self, slot: int) -> dict[Role, int]:
        inputs = {role: self._input(slot) + at for role, at in self.inputs.offsets.items()}
        return inputs | {role: self.output(slot) + at for role, at in self.outputs.offsets.items()}

    def poison(self, slots: range) -> None:
        self.device.fill(self.output(slots.start), POISON, len(slots) * self.outputs.size_bytes)

    def restore(self, slot: int) -> bool:
        """Writes a slot's inputs again. Returns whether they had changed."""
        self.device.checksum(self._input(slot), self.inputs.size_bytes, 1, 0)
        before = self.device.checksums(1)
        self._write(slot)
        self.device.checksum(self._input(slot), self.inputs.size_bytes, 1, 0)
        return self.device.checksums(1) != before

    def _input(self, slot: int) -> int:
        return self._input_memory.address + slot * self.inputs.size_bytes

    def _write(self, slot: int) -> None:
        self.staging.load(self.products[self.product(slot)], everywhere=False)
        source = self.staging.address(Role.A, 0) - self.inputs.offsets[Role.A]
        self.device.copy(self._input(slot), source, self.inputs.size_bytes)
        if self._signs:
            a, b, at = self.problem.tensors[Role.A], self.problem.tensors[Role.B], self.addresses
            b_transposed = replace(b, rows=b.cols, cols=b.rows, column_major=not b.column_major)
            mask = random.Random(slot).getrandbits(min(a.cols, 32))
            self.device.negate_columns(at(slot)[Role.A], a, mask)
            self.device.negate_columns(at(slot)[Role.B], b_transposed, mask)
