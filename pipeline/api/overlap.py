"""Whether writing a call's output would change one of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from pipeline.formats import FORMATS
from pipeline.problem import Tensor

OUT = 2  # its place among a call's arrays
MOST_STEPS: Any = 100_000  # of numpy's search for a shared element, which can take exponential time


@dataclass(frozen=True, slots=True)
class Extent:
    """Where an array's elements lie, from its first byte on."""

    name: str
    tensor: Tensor
    size_bytes: int

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Extent":
        if FORMATS[tensor.format].bits < 8:
            tensor = Tensor.dense("uint8", (1, 1, tensor.stored_bytes))
        steps = zip(tensor.shape, tensor.strides, strict=True)
        last = sum((size - 1) * step for size, step in steps)
        return cls(name, tensor, (last + 1) * FORMATS[tensor.format].bits // 8)

    def at(self, address: int) -> np.ndarray:
        """Never read, so the address may be a GPU's."""
        width = FORMATS[self.tensor.format].bits // 8
        strides = tuple(step * width for step in self.tensor.strides)
        layout = {"shape": self.tensor.shape, "strides": strides, "typestr": f"|V{width}"}
        interface = {"version": 3, "data": (address, True), **layout}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def refuse_overlap(extents: Sequence[Extent], addresses: Sequence[int]) -> None:
    """Raises ValueError. Only c may share memory with out, and then element for element."""
    out, start = extents[OUT], addresses[OUT]
    for extent, address in zip(extents, addresses):  # noqa: B905, a keyword doubles zip's time
        if extent is out or not -out.size_bytes < start - address < extent.size_bytes:
            continue
        if extent.name == "c" and address == start and extent.tensor == out.tensor:
            continue
        try:
            shared = np.shares_memory(extent.at(address), out.at(start), MOST_STEPS)
        except np.exceptions.TooHardError:
            shared = True
        if shared:
            advice = ": it may be c itself, or lie apart from it" if extent.name == "c" else ""
            raise ValueError(f"out overlaps {extent.name}{advice}")
