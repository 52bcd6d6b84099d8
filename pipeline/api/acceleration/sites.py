"""The places in a model where one product can be swapped: a layer, or several on one input."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.api.acceleration.choices import Fusion, Kind
from pipeline.api.acceleration.patterns import full_name, gated_layers, shared_input_layers
from pipeline.api.acceleration.route import Route
from pipeline.api.layers.modes import PLAIN, is_dense
from pipeline.api.layers.planning import DTYPE_NAMES

CONV1D = "transformers.pytorch_utils.Conv1D"


@dataclass(frozen=True, eq=False)
class Site:
    layers: tuple[nn.Module, ...]
    fusion: Fusion = None
    parent: nn.Module | None = None  # of fused layers
    names: tuple[str, ...] = ()  # in the parent; with swiglu, the last is the layer that follows
    is_output: bool = False  # it gives a language model's logits
    route: Route = field(init=False)

    def __post_init__(self) -> None:
        activation = "swiglu" if self.fusion == "swiglu" else None
        route = Route(activation, is_transposed=not isinstance(self.layers[0], nn.Linear))
        object.__setattr__(self, "route", route)

    @property
    def weights(self) -> list[Tensor]:
        return [each.weight for each in self.layers]

    @property
    def biases(self) -> list[Tensor]:
        return [each.bias for each in self.layers if each.bias is not None]

    def kind(self, dtype: Any, is_training: bool, weights: str | None = None) -> Kind | None:
        """None if it cannot run so. `weights` names a quantised format."""
        matrices = self.route.matrices(self.weights)
        first = matrices[0]
        if is_training and (weights or self.fusion):
            return None
        if weights and (self.is_output or type(self.weights[0]) is not nn.Parameter):
            return None
        if self.fusion and not weights and first.dtype != getattr(torch, dtype):
            return None  # autocast would copy the weights apart
        sizes = sum(map(len, matrices)), first.shape[1], bool(self.biases), first.stride(1) != 1
        return Kind(*sizes, dtype, first.device.type, is_training, self.fusion, weights)


def linear_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) or CONV1D in map(full_name, type(layer).__mro__):
            yield name or type(layer).__name__, layer


def find_sites(model: nn.Module) -> list[Site]:
    """The fused ones first."""
    served = [layer for _, layer in linear_layers(model) if not why_not_served(layer)]
    outputs = {getattr(each, "lm_head", None) for each in model.modules()}
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    return [
        *_fused_sites(model, set(served)),
        *(
            Site((each,), is_output=each in outputs or id(each.weight) in embeddings)
            for each in served
        ),
    ]


def why_not_served(layer: nn.Module) -> str | None:
    if type(layer) is not nn.Linear and full_name(type(layer)) != CONV1D:
        return f"it is a {type(layer).__name__}, which may compute something else"
    if "forward" in vars(layer):
        return "something else has replaced its forward"
    for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
        if tensor is not None and type(tensor) not in PLAIN:
            return f"its {name} is a {type(tensor).__name__}"
    weight = layer.weight
    if not is_dense(weight) or weight.dim() != 2 or not weight.numel():
        return "its weight is empty or not a dense matrix"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weight is on {weight.device.type}"
    return None if weight.dtype in DTYPE_NAMES else f"its weight is {weight.dtype}"


def _fused_sites(model: nn.Module, served: set[nn.Module]) -> Iterator[Site]:
    held = [each for _, each in model.named_parameters(remove_duplicate=False)]
    users = Counter(each.data_ptr() for each in (*held, *model.buffers()) if is_dense(each))
    for parent in model.modules():
        if "forward" in vars(parent):
            continue
        fusion: Fusion
        if names := gated_layers(parent):
            fusion, layers = "swiglu", [getattr(parent, name) for name in names[:-1]]
        elif names := shared_input_layers(parent):
            fusion, layers = "qkv", [getattr(parent, name) for name in names]
        else:
            continue
        if served.issuperset(layers) and _can_join(
            site := Site(tuple(layers), fusion, parent, names), users
        ):
            yield site


def _can_join(site: Site, users: Counter[int]) -> bool:
    """Joining moves their memory, so it must be theirs alone."""
    tensors, first = site.weights + site.biases, site.weights[0]
    widths = {each.shape[site.fusion == "qkv" :] for each in site.weights}
    return (
        len(widths) == 1
        and len(site.biases) in (0, len(site.layers))
        and all(
            type(each) is nn.Parameter
            and (each.dtype, each.device) == (first.dtype, first.device)
            and each.is_contiguous()
            and users[each.data_ptr()] == 1
            and not (each.is_cpu and each.is_shared())
            for each in tensors
        )
    )
