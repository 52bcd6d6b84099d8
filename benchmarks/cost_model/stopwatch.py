"""Times many variants of one problem in milliseconds each, the way `timing=burst` does.

Each is first checked against torch, loosely: enough to keep a broken kernel out of the fit, and no
substitute for the pipeline's validation.
"""

import faulthandler
import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.backends.base import Arguments, Plan
from pipeline.devices.base import Device, Step
from pipeline.numerics.codec import value_table
from pipeline.problem import Problem, Role, Tensor
from pipeline.problem.epilogues import Activation
from pipeline.problem.tensors import round_up

POOL_BYTES = 3 << 30
WORKSPACE_BYTES = 4 << 30
ROTATION_BYTES = 150 << 20
MOST_LAUNCHES = 30
SHORTEST_TURN_US, LONGEST_TURN_US = 300, 1000
ROUNDS, REST = 3, 2
TOLERANCE = 0.01  # of the largest result
HANG_S = 5

TYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "tf32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "int8": torch.int8,
    "int32": torch.int32,
}
NIBBLES = ("int4", "e2m1")
E8M0_CODES = (121, 128)  # too far apart to fold into int8, as in real models


@functools.cache
def _pool(format: str) -> Any:
    """Normal values, of which every input is a view."""
    if format in NIBBLES:
        return torch.randint(256, (POOL_BYTES,), dtype=torch.uint8, device="cuda")
    if format == "e8m0":
        codes = torch.randint(*E8M0_CODES, (POOL_BYTES,), dtype=torch.uint8, device="cuda")
        return codes.view(TYPES[format])
    values = torch.randn(POOL_BYTES // TYPES[format].itemsize // 8, device="cuda")
    if format == "tf32":
        values = (values.view(torch.int32) & -(1 << 13)).view(torch.float32)
    if format in ("e4m3", "int8", "int32"):
        values = (values * 30).clamp(-127, 127)
    return values.to(TYPES[format]).view(torch.uint8).repeat(8).view(TYPES[format])


class Stopwatch:
    def __init__(self, device: Device, note: Path) -> None:
        """`note` always names the kernel that is running."""
        self._device, self._note = device, note
        self._outputs = torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        torch.backends.cuda.matmul.allow_tf32 = True

    def race(self, problem: Problem, plans: Mapping[str, Plan]) -> dict[str, float | None]:
        """Microseconds, or None for a wrong result. A hung kernel ends the process."""
        least_us = max(problem.flops / 8e8, problem.moved_bytes / 3e6) + 3
        turn_us = min(max(10 * least_us, SHORTEST_TURN_US), LONGEST_TURN_US)
        timed = min(math.ceil(turn_us / least_us), MOST_LAUNCHES)
        slots = [self._slot(problem, index) for index in range(timed + math.ceil(timed / 4))]
        expected, output = _reference(problem, slots[0]), slots[0][Role.D]
        allowed = TOLERANCE * float(expected.abs().max())
        device, workspace = self._device, self._workspace.data_ptr()
        arguments = [
            Arguments(
                {role: view.data_ptr() for role, view in slot.items()}, workspace, device.stream
            )
            for slot in slots
        ]
        if (first := next(iter(plans.values()))).prepare:  # one packing serves every variant
            sizes = (min(len(slots), _rotation(problem)), round_up(first.prepared_bytes, 256))
            packed = torch.empty(sizes, dtype=torch.uint8, device="cuda")
            places = zip(arguments, itertools.cycle(packed))
            arguments = [replace(each, prepared=place.data_ptr()) for each, place in places]
            for each in arguments[: len(packed)]:
                first.prepare(each)

        graphs: dict[str, Step] = {}
        for name, plan in plans.items():
            self._watch(name, problem)
            launches = list(map(plan.bind, arguments))
            output.fill_(math.nan if output.is_floating_point() else -(2**30))
            launches[0]()
            if float((output - expected).abs_().max()) <= allowed:
                start, stop = (functools.partial(device.mark, index) for index in (0, 1))
                steps: list[Step] = [device.flush_cache, *launches[timed:]]
                steps += [start, *launches[:timed], stop]
                graphs[name] = device.sequence(steps, "graph")

        samples_us: dict[str, list[float]] = {name: [] for name in graphs}
        for _ in range(ROUNDS):
            for name in random.sample(list(graphs), len(graphs)):
                self._watch(name, problem)
                graphs[name]()
                device.synchronize()
                samples_us[name].append(device.elapsed_us() / timed)
                time.sleep(REST * len(slots) * samples_us[name][-1] / 1e6)
        faulthandler.cancel_dump_traceback_later()
        return {
            name: statistics.median(samples_us[name]) if name in graphs else None for name in plans
        }

    def _watch(self, name: str, problem: Problem) -> None:
        self._note.write_text(f"{name} on {problem.dtype} {problem.m}x{problem.n}x{problem.k}")
        faulthandler.dump_traceback_later(HANG_S, exit=True)

    def _slot(self, problem: Problem, index: int) -> dict[Role, Any]:
        """One launch's tensors, as far from the last ones as it takes to find them in no cache."""
        sizes = _input_bytes(problem)
        offset = index % _rotation(problem) * sum(sizes.values())
        views = {}
        for role, tensor in problem.inputs.items():
            views[role] = _view(_pool(tensor.format), tensor, offset)
            offset += sizes[role]
        if problem.groups:
            offsets = [0, *itertools.accumulate(problem.groups)]
            views[Role.GROUP_OFFSETS] = torch.tensor(offsets, dtype=torch.int32, device="cuda")
        d = problem.tensors[Role.D]
        size = round_up(d.stored_bytes, 256)
        outputs = self._outputs.view(TYPES[d.format])
        return views | {Role.D: _view(outputs, d, index % (POOL_BYTES // size) * size)}


def _input_bytes(problem: Problem) -> dict[Role, int]:
    return {role: round_up(each.stored_bytes, 256) for role, each in problem.inputs.items()}


def _rotation(problem: Problem) -> int:
    return max(2, math.ceil(ROTATION_BYTES / sum(_input_bytes(problem).values())))


def _view(pool: Any, tensor: Tensor, offset_bytes: int) -> Any:
    if tensor.format in NIBBLES:
        return pool[offset_bytes : offset_bytes + tensor.stored_bytes]
    return pool.as_strided(tensor.shape, tensor.strides, offset_bytes // pool.itemsize)


def _values(view: Any, tensor: Tensor) -> Any:
    if tensor.format not in NIBBLES:
        return view.float()
    table = torch.tensor(value_table(tensor.format), dtype=torch.float32, device=view.device)
    codes = torch.stack([view & 15, view >> 4], dim=-1)
    return table[codes.int()].as_strided(tensor.shape, tensor.strides)


def _reference(problem: Problem, views: Mapping[Role, Any]) -> Any:
    def scaled(role: Role, scale_role: Role, tensor_scale_role: Role) -> Any:
        values = _values(views[role], problem.tensors[role])
        if scale_role in views:
            scales = views[scale_role].float()
            for axis, size in enumerate(problem.tensors[scale_role].block, start=1):
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
            values = values * scales
        return values * views[tensor_scale_role] if tensor_scale_role in views else values

    a = scaled(Role.A, Role.SCALE_A, Role.TENSOR_SCALE_A)
    b = scaled(Role.B, Role.SCALE_B, Role.TENSOR_SCALE_B)
    if problem.groups:
        result = torch.cat(list(map(torch.matmul, a.split(list(problem.groups), 1), b)), 1)
    else:
        result = a @ b
    result *= problem.alpha
    if Role.C in views:
        result += problem.beta * views[Role.C].float()
    if Role.BIAS in views:
        result += views[Role.BIAS]
    if problem.activation == Activation.GELU:
        return torch.nn.functional.gelu(result, approximate="tanh")
    return result.relu_() if problem.activation == Activation.RELU else result
