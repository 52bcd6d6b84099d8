"""PyTorch's kernels for 4-bit weights, as a peer. The weights are packed untimed."""

from collections.abc import Mapping
from typing import Any

from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.problem import OPERAND_ROLES, Precision, Problem, Role

GROUPS = (32, 64, 128, 256)
COLUMN_MULTIPLE = 16
TILE_DEPTH, INNER_TILES = 16, (8, 4, 2)  # on a GPU, so many tiles along K are packed together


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


def _refuse_on_a_gpu(problem: Problem) -> None:
    _refuse_the_rest(problem)
    if problem.a.format != "bf16":
        raise Unsupported("on a GPU its activations are bf16")


def load(device: Device, options: Mapping[str, object]) -> PythonBackend:
    wrap = torch_wrapper(device)
    import torch

    on_cpu = device.info.kind == "cpu"

    def pack(b: Any, scale_b: Any, problem: Problem) -> tuple[Any, Any]:
        """Its weight is (code − 8) × scale + offset."""
        pairs = b.T ^ 0x88
        if on_cpu:
            codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).to(torch.int32)
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.contiguous(), 1)
        else:  # the even code takes the high nibble
            tiles = next(each for each in INNER_TILES if problem.k % (TILE_DEPTH * each) == 0)
            packed = torch._convert_weight_to_int4pack(
                (pairs << 4 | pairs >> 4).contiguous(), tiles
            )
        return packed, torch.stack([scale_b, torch.zeros_like(scale_b)], dim=-1).contiguous()

    kernel = torch._weight_int4pack_mm_for_cpu if on_cpu else torch._weight_int4pack_mm

    def multiply(a: Any, b: Any, scale_b: Any, problem: Problem) -> Any:
        return kernel(a, b, problem.b.group, scale_b)

    # On a GPU it rounds each scaled weight to bf16.
    precision = Precision(block=0) if on_cpu else Precision().lowered("bf16")
    return PythonBackend(
        multiply,
        wrap,
        precision=lambda problem: precision,
        prepare=_refuse_the_rest if on_cpu else _refuse_on_a_gpu,
        prepare_weights=pack,
        returns_on=device,
        version=f"torch {torch.__version__}",
    )
