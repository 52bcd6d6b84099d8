"""Refusing, before anything is allocated, a job that this machine cannot run."""

import re

from pipeline.devices.cpu import free_host_bytes
from pipeline.devices.discovery import DeviceRequest
from pipeline.engine import session
from pipeline.engine.execution.buffers import slot_bytes
from pipeline.engine.process.runner import Runner
from pipeline.engine.profiling.profilers import require_profiler
from pipeline.errors import UsageError
from pipeline.numerics.codec import code_type
from pipeline.problem import OPERAND_ROLES, Problem
from pipeline.records.cases import describe_case
from pipeline.settings import Job, Settings


def device_request(settings: Settings) -> DeviceRequest:
    return DeviceRequest(settings.hw.kind, settings.device, settings.driver)


def check_device(job: Job, runner: Runner) -> None:
    """Raises UsageError."""
    settings, hw, device = job.settings, job.settings.hw, runner.info
    # Another card of the family, or a slice of one, runs the same backends with its own peaks.
    family = rf"\b{re.escape(hw.name.upper())}\b"
    if hw.kind != device.kind or not re.search(f"{hw.match or ''}|{family}", device.name):
        raise UsageError(
            f"hw={hw.name} was asked for, but device {settings.device} is {device.name}. "
            "Use hw=auto, or pick another GPU with device=N."
        )
    if settings.reference == "gpu" and device.kind == "cpu":
        raise UsageError("reference=gpu needs a GPU, and this job runs on the CPU. Leave it out.")
    if settings.profile:
        require_profiler(settings.profile, device)
    if device.kind != "cpu" and job.cases:
        free = runner.call(session.free_bytes)
        for planned in job.cases:
            problem = planned.case.problem
            needed = sum(slot_bytes(problem))
            if settings.validate and settings.reference != "cpu":
                needed += slot_bytes(problem)[0] + 8 * problem.n * problem.k
            _require(describe_case(planned), needed, free, device.name)
    check_host_memory(job, running=True)


def check_host_memory(job: Job, running: bool) -> None:
    free = free_host_bytes()
    for planned in job.cases:
        needed = _host_bytes(planned.case.problem, job.settings, running)
        _require(describe_case(planned), needed, free, "the host")


def _host_bytes(problem: Problem, settings: Settings, running: bool) -> int:
    inputs, outputs = (
        sum(each.stored_elements * code_type(each.format).itemsize for each in tensors.values())
        for tensors in (problem.inputs, problem.outputs)
    )
    # Inputs are drawn in float32, 128 rows at a time, with a few temporaries.
    needed = inputs + 16 * problem.k * min(128, max(problem.m, problem.n))
    if not running:
        return needed
    on_cpu = settings.hw.kind == "cpu"
    if settings.validate:
        needed += inputs + outputs  # an exact set beside the timed one, and an output to check
        needed += 16 * problem.n * problem.k * (on_cpu or settings.reference == "cpu")
    if on_cpu:
        needed += sum(slot_bytes(problem))
    if on_cpu and {"numpy", "numba"} & {spec.name for spec in settings.backends}:
        wide = 4 if problem.accumulator.startswith("fp32") else 8
        operands = (problem.tensors[role] for role in OPERAND_ROLES)
        needed += sum(wide * t.elements for t in operands if code_type(t.format).itemsize != wide)
    return needed


def _require(case: str, needed: int, free: int, place: str) -> None:
    if needed > free:
        raise UsageError(
            f"{case} needs {needed:,} bytes ({needed / 2**30:,.1f} GiB) of memory, and {place} has "
            f"{free:,} ({free / 2**30:.1f} GiB) free. Choose a smaller shape or batch."
        )
