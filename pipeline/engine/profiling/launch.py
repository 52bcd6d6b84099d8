"""The process that a profiler watches: it launches one kernel, and none of the harness's own."""

import os
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.backends.base import Arguments, Backend
from pipeline.backends.loading import BuiltBackend
from pipeline.backends.user_code.scope import Scope
from pipeline.devices.base import Device
from pipeline.devices.discovery import DeviceRequest, open_device
from pipeline.engine.process.worker import die_with_parent
from pipeline.numerics.case_inputs import timed_inputs
from pipeline.problem import Case


@dataclass(frozen=True)
class ProfiledLaunch:
    device: DeviceRequest
    backend: BuiltBackend
    options: dict[str, object]
    variant: str | None
    case: Case
    inputs_file: str | None
    warmup: int
    timeline: Path | None  # where the kernel's own phase markers go


def main() -> None:
    die_with_parent(os.getppid())
    request: ProfiledLaunch = pickle.loads(Path(sys.argv[1]).read_bytes())
    device, scope = open_device(request.device), Scope(request.backend)
    backend = scope.load(device, request.options)
    with scope.entered():
        _launch(request, device, backend)


def _launch(request: ProfiledLaunch, device: Device, backend: Backend) -> None:
    problem = request.case.problem
    plan = backend.plan(problem, request.variant or backend.variants(problem)[0])

    # Each tensor by itself and of its exact size, so that memcheck sees any step outside it.
    data = {role: device.allocate(tensor.stored_bytes) for role, tensor in problem.tensors.items()}
    for role, stored in timed_inputs(request.case, request.inputs_file).stored.items():
        device.upload(data[role], stored.packed)
    workspace = device.allocate(plan.workspace_bytes) if plan.workspace_bytes else 0
    if workspace:
        device.fill(workspace, 0, plan.workspace_bytes)
    arguments = Arguments(data, workspace, device.stream)
    if plan.prepare:
        memory = device.allocate(plan.prepared_bytes) if plan.prepared_bytes else None
        arguments = replace(arguments, prepared=plan.prepare(replace(arguments, prepared=memory)))
    launch = plan.bind(arguments)

    for _ in range(request.warmup):
        launch()
    device.synchronize()
    with device.profiled(), device.range(request.backend.spec.name):
        launch()
        device.synchronize()
    if request.timeline and (phases := plan.timeline(arguments)):
        request.timeline.write_text(phases)
