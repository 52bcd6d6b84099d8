"""What runs the engine's functions on one device: a worker, or the caller's own process."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from pipeline.devices.discovery import DeviceRequest
from pipeline.engine.session import Session
from pipeline.records.device import DeviceInfo
from pipeline.records.results import Status

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


class WorkerLost(Exception):
    def __init__(
        self, status: Status, backend: str, reason: str, may_be_machines: bool = False
    ) -> None:
        super().__init__(reason)
        self.may_be_machines = may_be_machines
        self.status, self.backend, self.reason = status, backend, reason


class Stopped(Exception):
    """The run was interrupted, so no worker is started any more."""


class Runner(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    def call(
        self,
        function: Callable[Concatenate[Session, Arguments], Answer],
        *arguments: Arguments.args,
        **no_keywords: Arguments.kwargs,
    ) -> Answer:
        """Raises WorkerLost, or the UsageError or OSError that the function raised."""

    def take_output(self) -> str:
        """What the kernels have printed, where that did not reach the user."""

    def stop(self) -> None:
        """Discard what a failed kernel may have damaged."""


class Runners(Protocol):
    def get(self, request: DeviceRequest) -> Runner: ...
