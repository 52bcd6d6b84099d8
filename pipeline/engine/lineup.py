"""Building a job's backends, side by side."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from pipeline import DATA_ROOT
from pipeline.backends.loading import BuiltBackend, build
from pipeline.compiler.toolchain import NoCompiler
from pipeline.engine.environment import fingerprint
from pipeline.errors import BuildFailed, Unsupported
from pipeline.records.device import DeviceInfo
from pipeline.records.runs import Measurement
from pipeline.settings import BackendSpec, Settings


@dataclass(frozen=True)
class Lineup:
    device: DeviceInfo
    outcomes: list[BuiltBackend | Measurement]  # a measurement for each that could not be built
    lacking: dict[str, str]  # by backend, the compiler that this machine lacks for it

    @property
    def ready(self) -> list[BuiltBackend]:
        return [each for each in self.outcomes if isinstance(each, BuiltBackend)]

    @property
    def stopped(self) -> list[Measurement]:
        return [each for each in self.outcomes if isinstance(each, Measurement)]

    @cached_property
    def fingerprint(self) -> str:
        states = [e.digest if isinstance(e, BuiltBackend) else e.reason for e in self.outcomes]
        if any(each.target.file and not each.library for each in self.ready):
            # It decides which helpers are found. A launcher adds our own folder to it.
            folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            states += [each for each in folders if each not in ("", str(DATA_ROOT))]
        return fingerprint(self.device, states)


def build_lineup(
    settings: Settings,
    device: DeviceInfo,
    on_built: Callable[[BuiltBackend], None] = lambda built: None,
) -> Lineup:
    lacking = {}

    def try_build(spec: BackendSpec) -> BuiltBackend | Measurement:
        try:
            built = build(spec, device)
        except Unsupported as error:
            if isinstance(error, NoCompiler):
                lacking[spec.name] = str(error)
            return Measurement(backend=spec.name, stopped="unsupported", reason=str(error))
        except BuildFailed as error:
            return Measurement(backend=spec.name, stopped="build_failed", reason=str(error))
        on_built(built)
        return built

    with ThreadPoolExecutor() as pool:
        return Lineup(device, list(pool.map(try_build, settings.backends)), lacking)
