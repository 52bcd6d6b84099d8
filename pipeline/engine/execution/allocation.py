"""Device memory that is freed when its last holder lets go."""

import weakref
from contextlib import suppress

from pipeline.devices.base import Device
from pipeline.errors import KernelError


class Allocation:
    """A Python kernel may keep an array beyond its call, and in a notebook someone will look."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        """Raises MemoryError."""
        self.address = device.allocate(size_bytes)
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with suppress(KernelError):  # a kernel that faulted has taken the context with it
        device.free(address)
