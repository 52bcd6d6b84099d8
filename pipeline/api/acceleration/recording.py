"""The products that a step poses at each site."""

from collections import Counter, defaultdict, deque
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.api.acceleration.sites import Site
from pipeline.api.acceleration.step import Step
from pipeline.api.layers.modes import autocast_dtype, is_dense, needs_gradient


class Call(NamedTuple):
    site: Site
    m: int
    dtype: str
    is_training: bool


class Recording:
    def __init__(self, step: Step, sites: list[Site]) -> None:
        """Runs the step once."""
        self.calls: Counter[Call] = Counter()
        self._inputs: dict[tuple[Any, ...], Tensor] = {}
        self._latest: deque[tuple[nn.Module, Tensor]] = deque(maxlen=3)
        self._sites_of: dict[nn.Module, list[Site]] = defaultdict(list)
        for site in sites:
            # A hook on one of its layers would keep a fused product from ever running.
            if not (site.fusion and any(each._forward_pre_hooks for each in site.layers)):
                self._sites_of[site.layers[-1]].append(site)
        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for layer in self._sites_of:
                hooks.enter_context(layer.register_forward_pre_hook(self._note))
            step.outcome()
        self._latest.clear()

    def input_of(self, call: Call) -> Tensor:
        """As [M,K]: the longest that any site of that shape was given."""
        return self._inputs[_shape_of(call)]

    def _note(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if len(inputs) != 1 or not is_dense(x := inputs[0]) or not x.numel():
            return
        self._latest.append((layer, x))
        dtype, rows = autocast_dtype(x), x.detach().reshape(-1, x.shape[-1])
        name = str(dtype).removeprefix("torch.")
        for site in self._sites_of[layer]:
            if site.fusion == "qkv" and not self._follow_on_one_input(site, x):
                continue
            is_training = any(needs_gradient(x, each.weight, each.bias) for each in site.layers)
            call = Call(site, len(rows), name, is_training)
            self.calls[call] += 1
            if len(rows) > len(self._inputs.get(shape := _shape_of(call), ())):
                self._inputs[shape] = rows.to(dtype, copy=True)

    def _follow_on_one_input(self, site: Site, x: Tensor) -> bool:
        return tuple(layer for layer, its_input in self._latest if its_input is x) == site.layers


def _shape_of(call: Call) -> tuple[Any, ...]:
    weight = call.site.weights[0]
    return weight.shape, call.site.route.is_transposed, weight.device, call.dtype
