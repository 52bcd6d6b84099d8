"""Recognising the modules whose linear layers can be fused."""

import copy
import operator
from typing import Any

import torch
from torch import fx, nn

SILU_MODULES = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")
PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def shared_input_layers(module: nn.Module) -> tuple[str, ...]:
    """The names of q, k and v in a causal self-attention of transformers, or none.

    Their outputs become slices of one tensor, which other code may not expect.
    """
    is_known = type(module).__module__.startswith("transformers.")
    has_all = all(type(module._modules.get(name)) is nn.Linear for name in PROJECTIONS)
    return PROJECTIONS if is_known and has_all and getattr(module, "is_causal", False) else ()


def gated_layers(module: nn.Module) -> tuple[str, ...]:
    """The names of gate, up and down if it computes just down(silu(gate(x)) * up(x)), or none.

    Where one layer holds both halves, the names of that and of down.
    """
    if sum(type(each) is nn.Linear for each in module.children()) not in (2, 3):
        return ()
    found = {_gated_layers(module, is_training) for is_training in (False, True)}
    return found.pop() if len(found) == 1 else ()


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def _gated_layers(module: nn.Module, is_training: bool) -> tuple[str, ...]:
    stand_in = copy.copy(module)  # whatever its forward stores must not stay in the model
    stand_in.training, stand_in._buffers = is_training, dict.fromkeys(module._buffers)
    try:
        x, *steps, output = _Tracer().trace(stand_in).nodes
    except Exception:  # most code cannot be traced, and fails in its own way
        return ()

    def input_of_layer(node: Any) -> Any:
        is_layer = getattr(node, "op", "") == "call_module" and len(node.args) == 1
        is_linear = is_layer and type(module._modules.get(node.target)) is nn.Linear
        return node.args[0] if is_linear else None

    down = output.args[0]
    gated = input_of_layer(down)
    if getattr(gated, "target", None) not in (operator.mul, torch.mul) or len(gated.args) != 2:
        return ()
    for activated, up in (gated.args, gated.args[::-1]):
        if not _is_silu(module, activated):
            continue
        (gate,) = activated.all_input_nodes
        if len(steps) == 5 and input_of_layer(gate) is input_of_layer(up) is x:
            return gate.target, up.target, down.target
        if len(steps) == 7 and input_of_layer(both := _halved(gate, up)) is x:
            return both.target, down.target
    return ()


def _is_silu(module: nn.Module, node: Any) -> bool:
    if getattr(node, "op", "") == "call_module":
        return full_name(type(module._modules.get(node.target))) in SILU_MODULES
    return getattr(node, "target", None) is nn.functional.silu


def _halved(first: Any, second: Any) -> Any:
    """What they are the halves of, along the last axis; or None."""
    if not all(getattr(each, "target", None) is operator.getitem for each in (first, second)):
        return None
    chunks = first.args[0]
    is_in_order = (first.args, second.args) == ((chunks, 0), (chunks, 1))
    is_halving = chunks.target in ("chunk", torch.chunk) and (
        (*chunks.args[1:], *chunks.kwargs.values()) == (2, -1)
    )
    return chunks.args[0] if is_in_order and is_halving else None
