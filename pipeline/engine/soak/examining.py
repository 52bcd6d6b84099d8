"""What differs in a wrong output: which elements, which bits, and which SM made them."""

import numpy as np

from pipeline.backends.base import TileLog
from pipeline.devices.base import Device
from pipeline.engine.execution.allocation import Allocation
from pipeline.engine.execution.buffers import SlotLayout
from pipeline.formats import FORMATS
from pipeline.numerics.storage import Stored
from pipeline.problem import Problem, Role
from pipeline.records.soak import WrongLaunch

TILE_FIELDS = 6  # of gemm_tile in kernels/tile_log.h, each an int32
MOST_TILES = 1 << 16
LOCATED_ELEMENTS = 64


class TileLogs:
    """One for each output slot."""

    def __init__(self, device: Device, slots: int) -> None:
        self._device, self._slots = device, slots
        self._counts = Allocation(device, 4 * slots)
        self._tiles = Allocation(device, 4 * TILE_FIELDS * MOST_TILES * slots)

    def of(self, slot: int) -> TileLog:
        slot %= self._slots
        tiles = self._tiles.address + 4 * TILE_FIELDS * MOST_TILES * slot
        return TileLog(self._counts.address + 4 * slot, tiles, MOST_TILES)

    def clear(self, slots: range) -> None:
        self._device.fill(self.of(slots.start).count, 0, 4 * len(slots))

    def read(self, slot: int) -> np.ndarray | None:
        """None if the log is empty, or overflowed."""
        log = self.of(slot)
        count = int(self._device.download(log.count, 4).view(np.uint32)[0])
        if not 0 < count <= log.capacity:
            return None
        content = self._device.download(log.tiles, 4 * TILE_FIELDS * count)
        return content.view(np.int32).reshape(count, TILE_FIELDS)


def examine(
    problem: Problem, found: np.ndarray, expected: np.ndarray, tiles: np.ndarray | None, at_s: float
) -> WrongLaunch:
    """From the bytes of two output slots. Of several wrong tensors it describes the first."""
    for role, start in SlotLayout.of(problem.outputs).offsets.items():
        tensor = problem.outputs[role]
        ours, theirs = (
            Stored.of_bytes(tensor, content[start : start + tensor.stored_bytes]).codes
            for content in (expected, found)
        )
        flipped = ours ^ theirs
        if not (wrong := np.flatnonzero(flipped)).size:
            continue
        some = wrong[np.linspace(0, wrong.size - 1, min(wrong.size, LOCATED_ELEMENTS), dtype=int)]
        places = np.column_stack(np.unravel_index(some, tensor.shape))
        first, width = tuple(places[0].tolist()), FORMATS[tensor.format].bits
        index = ", ".join(map(str, first if tensor.batch > 1 else first[1:]))
        good, bad = (f"0x{int(codes[first]):0{width // 4}x}" for codes in (ours, theirs))
        mask = int(np.bitwise_or.reduce(flipped, axis=None))
        return WrongLaunch(
            at_s,
            f"{role.name}[{index}] was {bad}, not {good}",
            elements=wrong.size,
            bits=[bit for bit in range(width) if mask >> bit & 1],
            sms=_sms(tiles, places) if tiles is not None and role is Role.D else [],
        )
    if np.array_equal(found, expected):
        return WrongLaunch(at_s, "the expected output had changed in memory, or was misread")
    return WrongLaunch(at_s, "the padding or the memory around the output had changed")


def _sms(tiles: np.ndarray, places: np.ndarray) -> list[int]:
    """Those that worked on every one of the places, or failing that on any."""
    sm, batch, top, left, rows, cols = tiles.T
    makers = []
    for b, row, col in places:
        inside = (batch == b) & (top <= row) & (row < top + rows) & (left <= col)
        makers.append(set(sm[inside & (col < left + cols)].tolist()))
    return sorted(set.intersection(*makers) or set.union(*makers))
