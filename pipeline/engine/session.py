"""What a worker keeps from one case to the next: its device and the kernels it has loaded."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property

from pipeline.backends.base import Backend
from pipeline.backends.loading import BuiltBackend
from pipeline.backends.user_code.scope import Scope
from pipeline.devices.base import Device
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.devices.gpu import Gpu
from pipeline.engine.checking.gpu_reference import GpuReference
from pipeline.engine.process.activity import ActivityBoard
from pipeline.errors import UsageError
from pipeline.identity import short_hash
from pipeline.numerics.reference import Reference, cpu_reference
from pipeline.records.device import DeviceInfo
from pipeline.settings import Target


class Session:
    def __init__(self, request: DeviceRequest, board: ActivityBoard) -> None:
        self._request, self.board = request, board
        self.leftovers = ExitStack()  # the memory of cases that a failed kernel cut short
        self._backends: dict[str, tuple[Backend, Scope]] = {}

    @cached_property
    def device(self) -> Device:
        return open_device(self._request)

    @cached_property
    def _gpu_reference(self) -> Reference | None:
        return GpuReference(self.device) if isinstance(self.device, Gpu) else None

    def reference(self, place: str) -> Reference:
        if place == "cpu":
            return cpu_reference
        if place == "gpu" and self._gpu_reference is None:
            raise UsageError("reference=gpu needs a GPU, and this runs on the CPU. Leave it out.")
        return self._gpu_reference or cpu_reference

    def backend(self, built: BuiltBackend, options: Mapping[str, object]) -> tuple[Backend, Scope]:
        """All its code must run inside the scope."""
        key = short_hash([built.spec.name, built.digest, options, _calling(built.target)])
        if key not in self._backends:
            scope = Scope(built, self.board.post_file if self.board.is_watched else None)
            self._backends[key] = scope.load(self.device, options), scope
        self._backends[key][1].tell_files()
        return self._backends[key]


def _calling(target: Target) -> object:
    return [target.function, target.signature, target.arrays]


def describe(session: Session) -> DeviceInfo:
    return session.device.info


def free_bytes(session: Session) -> int:
    return session.device.free_bytes()
