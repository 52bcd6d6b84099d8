"""Humming's kernels for quantised weights, as a peer. The weights are packed untimed."""

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

from pipeline.backends.base import Plan
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import Precision, Problem, Role

# Our formats and scalings of B, in Humming's words.
WEIGHTS: dict[tuple[str, str], dict[str, object]] = {
    ("int4", "group"): {"dtype": "uint4"},
    ("int8", "group"): {"dtype": "uint8"},
    ("uint4", "group"): {"dtype": "uint4", "has_zero_point": True},
    ("uint8", "group"): {"dtype": "uint8", "has_zero_point": True},
    ("e4m3", "row"): {"dtype": "float8e4m3"},
    ("e2m1", "mx"): {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    ("e2m1", "nvfp4"): {
        "dtype": "float4e2m1",
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}
SIGN_BITS = {"int4": 0x88, "int8": 0x80}  # its integers are raised by half their range
N_MULTIPLE, K_MULTIPLE = 256, 128  # it pads the weights to these
LINE_MULTIPLE = 32
MOST_PARTIALS = 16


def load(device: Device, options: Mapping[str, object]) -> "Humming":
    try:
        importlib.import_module("humming")
    except ImportError as error:
        is_absent = error.name == "humming"
        cause = "is not installed" if is_absent else f"could not be imported: {error}"
        raise Unsupported(f"Humming (the package humming-kernels) {cause}") from error
    return Humming(device, bool(options.get("overlap", True)))


@dataclass(frozen=True)
class Packed:
    layer: Any
    settings: dict[str, str]  # for each call, as JSON, which it would otherwise write anew


class Humming:
    capturable = True

    def __init__(self, device: Device, overlaps: bool) -> None:
        self.version = f"Humming {importlib.import_module('humming').__version__}"
        self._backend = PythonBackend(
            _multiply,
            torch_wrapper(device),
            precision=partial(_precision, overlaps),
            prepare=_refuse_the_rest,
            prepare_weights=partial(_pack, overlaps),
            transposes_b=True,
        )

    def variants(self, problem: Problem) -> list[str]:
        return self._backend.variants(problem)

    def plan(self, problem: Problem, variant: str) -> Plan:
        return self._backend.plan(problem, variant)


def _refuse_the_rest(problem: Problem) -> None:
    a, b, d = problem.a, problem.b, problem.d
    if (b.format, b.scaling) not in WEIGHTS or a.format not in ("bf16", "fp16"):
        raise Unsupported("it is given quantised weights with bf16 or fp16 activations")
    if a.scaling != "none" or d.format != a.format:
        raise Unsupported("its output has the activations' format, and those have no scales")
    if problem.epilogue not in ("none", "bias"):
        raise Unsupported("its only epilogue is the bias")
    if problem.alpha != 1 or problem.beta or problem.batch > 1:
        raise Unsupported("it has no alpha, beta or batch")
    is_padded = any(problem.tensors[role].is_padded for role in (Role.A, Role.D))
    if problem.layout != "nt" or d.column_major or is_padded:
        raise Unsupported("it needs layout=nt, a row-major output, and no padding in A or D")
    scaling = problem.scaling(Role.B)
    if scaling.reordered or problem.k % (scaling.depth or 1):
        raise Unsupported("it needs whole groups, in order")
    if problem.n % LINE_MULTIPLE or problem.k % LINE_MULTIPLE:
        raise Unsupported(f"it needs N and K to be multiples of {LINE_MULTIPLE}")


def _group(problem: Problem) -> int:
    """0 for one scale a column."""
    depth = problem.scaling(Role.B).depth or problem.k
    return depth if depth < problem.k or problem.b.format == "e2m1" else 0


def _empty_layer(problem: Problem) -> Any:
    import torch
    from humming.layer import HummingLayer

    weights = WEIGHTS[problem.b.format, problem.b.scaling] | {"group_size": _group(problem)}
    with torch.device("cuda"):
        return HummingLayer(
            shape_n=problem.n,
            shape_k=problem.k,
            weight_config=weights,
            pad_n_to_multiple=N_MULTIPLE,
            pad_k_to_multiple=K_MULTIPLE,
            num_experts=len(problem.groups) or None,
            has_bias=Role.BIAS in problem.tensors,
            torch_dtype=torch.bfloat16 if problem.a.format == "bf16" else torch.float16,
        )


def _kind(problem: Problem) -> dict[str, str]:
    return {"gemm_type": "grouped_contiguous" if problem.groups else "dense"}


def _tuning(layer: Any, problem: Problem, overlaps: bool) -> dict[str, Any]:
    """Its own choice for this M. Left to itself, it compiles its choices for every M at once."""
    from humming.tune import get_heuristics_config

    chosen = get_heuristics_config(layer.humming_config, shape_m=problem.m, **_kind(problem))
    return {**chosen, "use_pdl": overlaps}


@cache
def _precision(overlaps: bool, problem: Problem) -> Precision:
    """It rounds scaled weights to 16 bits, and sums too: before a bias, and when it splits K."""
    import torch

    layer = _empty_layer(problem)
    for tensor in layer.parameters():
        tensor.view(torch.uint8).zero_()
    layer.transform()
    bits = FORMATS[problem.a.format].precision
    precision = Precision(input_bits=bits)
    # A column's scale comes after that rounding, and so does part of an 8-bit scale's exponent.
    if Role.BIAS in problem.tensors or not _group(problem) or problem.b.format == "e2m1":
        precision = replace(precision, epilogue_bits=bits)
    if _tuning(layer, problem, overlaps).get("use_stream_k", True):
        precision = replace(precision, partial_bits=bits, partials=MOST_PARTIALS)
    return precision


def _pack(
    overlaps: bool,
    b: Any,
    problem: Problem,
    scale_b: Any,
    zero_b: Any = None,
    tensor_scale_b: Any = None,
    bias: Any = None,
) -> Packed:
    import torch

    layer = _empty_layer(problem)
    codes = b.view(torch.uint8) ^ SIGN_BITS.get(problem.b.format, 0)
    given = {"weight": _words(codes), "weight_scale": scale_b}
    given |= {"bias": bias} if bias is not None else {}
    given |= {"weight_scale_2": tensor_scale_b.flatten()} if tensor_scale_b is not None else {}
    if zero_b is not None:  # packed along N
        zeros = zero_b.mT
        if FORMATS[problem.b.format].bits == 4:
            zeros = zeros[..., ::2] | zeros[..., 1::2] << 4
        given["zero_point"] = _words(zeros).mT
    # Experts share our bias and tensor scale.
    shapes = {name: each.shape for name, each in layer.named_parameters()}
    layer.load_from_tensors({name: given[name].expand(shape) for name, shape in shapes.items()})
    layer.transform()
    settings = {
        "compute_config": _kind(problem),
        "tuning_config": _tuning(layer, problem, overlaps),
    }
    packed = Packed(layer, {name: json.dumps(each) for name, each in settings.items()})

    # Its kernel depends on which codes the weights use, and must not compile while it is timed.
    a = torch.zeros(problem.m, problem.k, dtype=layer.torch_dtype, device=b.device)
    offsets = torch.tensor([0, *accumulate(problem.groups)], dtype=torch.int32, device=b.device)
    _multiply(a, packed, None, offsets if problem.groups else None)
    return packed


def _words(codes: Any) -> Any:
    """Bytes along the last axis, as int32."""
    import torch

    return codes.flatten().view(torch.int32).reshape(*codes.shape[:-1], -1)


def _multiply(a: Any, b: Packed, d: Any, group_offsets: Any = None, **packed_in_b: Any) -> None:
    b.layer(a, outputs=d, expert_layout=group_offsets, **b.settings)
