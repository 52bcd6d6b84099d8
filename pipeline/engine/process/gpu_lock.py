"""Two runs on one GPU take turns case by case, so that neither times the other's work."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.engine.process.runner import Stopped
from pipeline.errors import UsageError
from pipeline.records.device import DeviceInfo


@contextmanager
def taking_turns(device: DeviceInfo, is_stopped: Callable[[], bool]) -> Iterator[None]:
    if device.kind == "cpu":
        yield
        return
    path = Path(tempfile.gettempdir()) / f"gemm-pipeline-{device.id}.lock"
    lock = FileLock(path, mode=0o666)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1, poll_interval=0.01)
        except Timeout:
            if is_stopped():
                raise Stopped from None
        except PermissionError as error:
            raise UsageError(f"The GPU's lock {path} is another user's. Delete it.") from error
    try:
        yield
    finally:
        lock.release()
