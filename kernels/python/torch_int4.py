"""PyTorch's kernel for 4-bit weights on a CPU, as a peer. The weights are packed untimed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.problem import OPERAND_ROLES, Precision, Problem, Role

GROUPS = (32, 64, 128, 256)
COLUMN_MULTIPLE = 16


def _refuse_the_rest(problem: Problem) -> None:
    if problem.b.format != "int4":
        # Its offsets are 16-bit floats, which cannot hold a zero point times a scale exactly.
        raise Unsupported("it is given dtype=w4a16 only")
    if problem.tensors.keys() != {*OPERAND_ROLES, Role.SCALE_B} or problem.epilogue != "none":
        raise Unsupported("it has no epilogue, C, experts or reordered groups")
    if problem.alpha != 1 or problem.batch > 1 or problem.a.format != problem.d.format:
        raise Unsupported("it has no alpha or batch, and its output has the activations' format")
    if problem.layout != "nt" or problem.tensors[Role.A].is_padded:
        raise Unsupported("it needs layout=nt, and no padding in A")
    if problem.b.group not in GROUPS or problem.k % problem.b.group or problem.n % COLUMN_MULTIPLE:
        raise Unsupported("it needs whole groups of 32, 64, 128 or 256, and N a multiple of 16")


def load(device: Device, options: Mapping[str, object]) -> PythonBackend:
    wrap = torch_wrapper(device)
    import torch

    def pack(b: Any, scale_b: Any) -> tuple[Any, Any]:
        """Its weight is (code − 8) × scale + offset."""
        codes = torch.stack([b.T & 15, b.T >> 4], dim=-1).flatten(1) ^ 8
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.to(torch.int32).contiguous(), 1)
        return packed, torch.stack([scale_b, torch.zeros_like(scale_b)], dim=-1).contiguous()

    def multiply(a: Any, b: Any, scale_b: Any, problem: Problem) -> Any:
        return torch._weight_int4pack_mm_for_cpu(a, b, problem.b.group, scale_b)

    return PythonBackend(
        multiply,
        wrap,
        precision=lambda problem: replace(Precision(), block=0),
        prepare=_refuse_the_rest,
        prepare_weights=pack,
        returns_on=device,
        version=f"torch {torch.__version__}",
    )
