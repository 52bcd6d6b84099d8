"""One variant's plan on a case's buffers: its workspace, prepared weights and bound launches."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.backends.base import PREPARED_ROLES, Arguments, Launch, Plan
from pipeline.devices.base import Step
from pipeline.engine.execution.allocation import Allocation
from pipeline.engine.execution.buffers import Buffers
from pipeline.errors import Unsupported
from pipeline.numerics.codec import encode
from pipeline.numerics.storage import POISON, Stored
from pipeline.problem import Role

# In D, for a kernel that multiplies it by a beta of 0. The poison, being NaN, would survive that.
FINITE_FILLER = 77.0


class PlannedVariant:
    def __init__(self, plan: Plan, buffers: Buffers) -> None:
        """Raises Unsupported."""
        self.plan, self._buffers = plan, buffers
        self.estimate_us = math.inf  # of one launch
        self.has_launched = False
        self.graphs: dict[object, Step] = {}
        self._launches: dict[int, Launch] = {}
        self._made_for: int | None = None  # the serial number of the input set behind these two:
        self._prepared: dict[int, object] = {}  # by input slot
        self._first_output: Allocation | None = None
        self._prepared_memory: dict[int, Allocation] = {}
        self._workspace = self._allocate(plan.workspace_bytes, "workspace")
        if self._workspace:
            buffers.device.fill(self._workspace.address, 0, plan.workspace_bytes)

    def unprepared(self, slots: range) -> list[int]:
        """The input slots whose weights `prepare` has yet to see."""
        loaded = self._buffers.loaded
        if loaded and loaded.serial != self._made_for:
            self._made_for, self._first_output = loaded.serial, None
            if self.plan.prepare:
                self._prepared.clear()
                self.unbind()
        wanted = {slot % self._buffers.input_slots for slot in slots}
        return sorted(wanted - self._prepared.keys()) if self.plan.prepare else []

    def prepare(self, slot: int) -> None:
        assert self.plan.prepare
        if slot not in self._prepared_memory and (
            memory := self._allocate(self.plan.prepared_bytes, "prepared")
        ):
            self._prepared_memory[slot] = memory
        memory, whole = self._prepared_memory.get(slot), self.arguments(slot)
        weights = {role: at for role, at in whole.data.items() if role in PREPARED_ROLES}
        shown = replace(whole, data=weights, prepared=memory.address if memory else None)
        self._prepared[slot] = self.plan.prepare(shown)

    def arguments(self, slot: int) -> Arguments:
        whole = self._buffers.arguments(slot, self._workspace.address if self._workspace else 0)
        return replace(whole, prepared=self._prepared.get(slot % self._buffers.input_slots))

    def launch(self, slot: int) -> Launch:
        if slot not in self._launches:
            self._launches[slot] = self.plan.bind(self.arguments(slot))
        return self._launches[slot]

    def unbind(self) -> None:
        self.graphs.clear()
        self._launches.clear()

    def output_fillers(self, slots: range) -> list[Step]:
        """Steps that put C into D, for a plan that updates its output."""
        if not self.plan.updates_output:
            return []
        buffers, tensor = self._buffers, self._buffers.problem.tensors[Role.D]
        if self._first_output is None:
            assert buffers.loaded
            first = Stored.of_bytes(tensor, np.full(tensor.stored_bytes, POISON, np.uint8))
            c = buffers.loaded.stored.get(Role.C)
            first.codes[...] = c.codes if c else encode(np.array([FINITE_FILLER]), tensor.format)
            self.graphs.clear()
            self._first_output = Allocation(buffers.device, tensor.stored_bytes)
            buffers.device.upload(self._first_output.address, first.packed)
        source = (self._first_output.address, tensor.stored_bytes)
        return [partial(buffers.device.copy, buffers.address(Role.D, s), *source) for s in slots]

    def _allocate(self, size_bytes: int, purpose: str) -> Allocation | None:
        try:
            return Allocation(self._buffers.device, size_bytes) if size_bytes else None
        except MemoryError as error:
            raise Unsupported(f"no room for {size_bytes} {purpose} bytes") from error
