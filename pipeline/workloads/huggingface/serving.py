"""Fuses a model's weights and splits them over GPUs, as inference servers do."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from pipeline.errors import UsageError
from pipeline.problem.tensors import ceil_div
from pipeline.workloads.huggingface.quantisation import Format
from pipeline.workloads.huggingface.weights import Weight

# Weights of one module that read the same input run as one GEMM.
_FUSED = (("q", "k", "v"), ("q_a", "kv_a", "kv"), ("gate", "up"))
_FUSED_IN_CROSS_ATTENTION = (("k", "v"), ("gate", "up"))
_FUSED_NAMES = {"q+k+v": "qkv", "k+v": "kv", "gate+up": "gate_up"}
_WHOLE = ("router", "q_a", "kv_a", "kv")
_BY_OUTPUT = ("q", "q_b", "kv_b", "attention_gate", "gate", "up", "gate_up")
_BY_INPUT = ("o", "o_b", "down")
# State-space and linear-attention layers.
_MIXER = re.compile(r"(mixer|mamba|linear_attn|conv)\.(in_proj\w*|dt_proj|x_proj|out_proj)$")


@dataclass(frozen=True)
class Layer:
    """What one GPU multiplies by."""

    name: str
    weight: Weight
    format: Format


def layers(
    weights: list[Weight], formats: list[Format], tp: int, note: Callable[[str], None]
) -> list[Layer]:
    modules: defaultdict[str, list[tuple[Weight, Format]]] = defaultdict(list)
    for weight, format in zip(weights, formats, strict=True):
        modules[weight.parent].append((weight, format))
    found: list[Layer] = []
    whole: dict[str, None] = {}
    for members in modules.values():
        siblings = {weight.part: weight for weight, _ in members}
        split = []
        for weight, format in members:
            share = weight if tp == 1 else _share(weight, siblings, tp)
            if share is None:
                whole[_name(weight, weight.part)] = None
            split.append((share or weight, format))
        found += _fused(split)
    if whole:
        note(f"These layers are taken to be whole on every GPU: {', '.join(list(whole)[:20])}.")
    return found


def _fused(members: list[tuple[Weight, Format]]) -> list[Layer]:
    groups: defaultdict[object, list[tuple[Weight, Format]]] = defaultdict(list)
    for weight, format in members:
        fusions = _FUSED_IN_CROSS_ATTENTION if weight.is_cross_attention else _FUSED
        parts = next((each for each in fusions if weight.part in each), None)
        groups[(parts, weight.k, format) if parts else weight.path].append((weight, format))
    order = [part for parts in _FUSED for part in parts]
    found = []
    for group in groups.values():
        weights, format = [weight for weight, _ in group], group[0][1]
        part = weights[0].part
        if len(weights) > 1:
            part = "+".join(sorted((each.part for each in weights), key=order.index))
        n, bias = sum(each.n for each in weights), any(each.bias for each in weights)
        name = _name(weights[0], _FUSED_NAMES.get(part, part))
        found.append(Layer(name, replace(weights[0], n=n, bias=bias), format))
    return found


def _name(weight: Weight, part: str) -> str:
    if not part:
        steps = [step for step in weight.path.split(".") if not step.isdigit()]
        says_nothing = len(steps) < 2 or re.search(r"model|layers|projector|vision", steps[-2])
        part = ".".join(steps[-1:] if says_nothing else steps[-2:])
    elif part in ("gate", "up", "gate_up", "down"):
        if re.search(r"shared_(expert|mlp)", weight.path):
            part = f"shared_{part}"
        elif weight.experts > 1:
            part = f"expert_{part}"
    elif weight.is_cross_attention:
        part = f"cross_{part}"
    return f"{weight.tower}.{part}" if weight.tower else part


def _share(weight: Weight, siblings: dict[str, Weight], tp: int) -> Weight | None:
    """One GPU's part, or None if how it is split is not known."""
    try:
        return _split(weight, siblings, tp)
    except UsageError:
        if weight.tower in ("", "encoder", "decoder"):
            raise
        return None  # servers copy a tower that does not divide


def _split(weight: Weight, siblings: dict[str, Weight], tp: int) -> Weight | None:
    part, size = weight.part, weight.head_size
    if part in _WHOLE:
        return weight
    if part == "lm_head":
        return replace(weight, n=ceil_div(weight.n, tp))
    if part == "o_a" and weight.batch:
        return replace(weight, batch=_divided(weight.batch, tp, "the number of output groups"))
    if part in ("k", "v"):
        keys = siblings.get("k", weight).n
        heads = keys // size if size and keys % size == 0 else None
        return replace(weight, n=_key_value_share(weight.n, heads, tp))
    if part == "qkv":
        queries = siblings["o"].k if "o" in siblings else weight.n // 3
        keys = (weight.n - queries) // 2
        heads = keys // size if size and keys > 0 and keys % size == 0 else None
        n = _query_share(queries, size, tp) + 2 * _key_value_share(keys, heads, tp)
        return replace(weight, n=n)
    if part in ("q", "q_b"):
        return replace(weight, n=_query_share(weight.n, size, tp))
    if part == "o" and size and "q" in siblings and siblings["q"].n == weight.k:
        return replace(weight, k=_query_share(weight.k, size, tp))
    what = f"the width of {_name(weight, part)}"
    mixer = _MIXER.search(weight.path)
    if part in _BY_INPUT or (mixer and mixer[2] in ("x_proj", "out_proj")):
        return replace(weight, k=_divided(weight.k, tp, what))
    if mixer:  # servers copy the few rows that do not divide
        return replace(weight, n=ceil_div(weight.n, tp))
    return replace(weight, n=_divided(weight.n, tp, what)) if part in _BY_OUTPUT else None


def _query_share(width: int, head_size: int | None, tp: int) -> int:
    if head_size and width % head_size == 0:
        return _divided(width // head_size, tp, "the number of attention heads") * head_size
    return _divided(width, tp, "the width of the attention heads")


def _key_value_share(width: int, heads: int | None, tp: int) -> int:
    """With more GPUs than key-value heads, each GPU holds a copy of one."""
    if not heads:
        return _divided(width, tp, "the width of the key-value heads")
    local = 1 if tp % heads == 0 else _divided(heads, tp, "the number of key-value heads")
    return width // heads * local


def _divided(size: int, tp: int, what: str) -> int:
    if size % tp:
        raise UsageError(f"tp={tp} does not divide {what}, {size}. Choose a tp that does.")
    return size // tp
