"""Switching a model's modules to their routes, and back.

A module is switched by giving it a subclass. Its parameters, hooks and place in the model stay, and
it can still be copied and pickled.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module

from pipeline.api.acceleration.route import Route, version_of
from pipeline.api.acceleration.sites import Site
from pipeline.api.layers.joined import separate

Switches = list[tuple[nn.Module, type, dict[str, Any]]]
ADDED = ("_gemm_route", "_joined_with", "_handover", "_fused_names", "_down_name", "_other_classes")
HOOK_KEY = "gemm_pipeline"


class Switched(nn.Module):
    stock_class: Any
    _gemm_route: Route | None = None  # a model may well have its own `route`

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class is made at run time, so pickle could not find it by name."""
        if "stock_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return _blank, type(self).__bases__, self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._follow_weights()

    def _apply(self, *arguments: Any, **keywords: Any) -> nn.Module:
        super()._apply(*arguments, **keywords)
        self._follow_weights()
        return self

    def _follow_weights(self) -> None:
        """After they were copied, moved or loaded. A compiled model cannot do this as it runs."""
        if self._gemm_route is not None and (tensors := self._routed_tensors()):
            self._gemm_route.follow(*tensors)

    def _after_loading(self, _unmatched_keys: Any) -> None:
        if self._gemm_route is not None:
            self._gemm_route.packed_from = []  # not every tensor has a version that would tell
        self._follow_weights()

    def _routed_tensors(self) -> tuple[list[Tensor], ...]:
        return _tensors_of([self])


class Handover:
    """An output that a sibling has worked out ahead: the input, two versions, and the output."""

    held: tuple[Tensor, int, int, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Handover, ()


class SwitchedLayer(Switched):
    _joined_with: tuple[Route, tuple[Any, ...]] | None = None  # q's: the three's route; k and v
    _handover: Handover | None = None  # k's and v's

    def forward(self, *inputs: Tensor, **keywords: Tensor) -> Tensor:
        if len(inputs) != 1 or keywords:
            return self.stock_class.forward(self, *inputs, **keywords)
        (x,), route, output = inputs, self._gemm_route, None
        if self._joined_with is not None and self._joined_with[0].may_serve(x):
            output = self._for_all(x, *self._joined_with)
        elif self._handover is not None and self._handover.held is not None:
            output = self._handed_over(x, self._handover)
        if output is None and route is not None and route.may_serve(x):
            bias = self.bias
            output = route(x, [self.weight], [] if bias is None else [bias])
        return self.stock_class.forward(self, x) if output is None else output

    def _for_all(self, x: Tensor, route: Route, siblings: tuple[Any, ...]) -> Tensor | None:
        for each in siblings:
            if each._forward_pre_hooks or getattr(each, "_handover", None) is None:
                return None
        weights, biases = _tensors_of((self, *siblings))
        if (outputs := route(x, weights, biases)) is None:
            return None
        own, *others = outputs.split_with_sizes([each.shape[0] for each in weights], -1)
        for each, weight, output in zip(siblings, weights[1:], others, strict=True):
            each._handover.held = x, version_of(x), version_of(weight), output
        return own

    def _handed_over(self, x: Tensor, handover: Handover) -> Tensor | None:
        held, handover.held = handover.held, None
        if held is None or held[0] is not x:  # as when another thread has been here since
            return None
        weight = self.weight
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return None
        return held[3] if held[1:3] == (version_of(x), version_of(weight)) else None


class SwitchedParent(Switched):
    """Its route is that of several of its layers."""

    _fused_names: tuple[str, ...] = ()

    def _routed_tensors(self) -> tuple[list[Tensor], ...]:
        layers = [self._modules.get(name) for name in self._fused_names]
        for each in layers:
            if not _is_stock(each):
                return ()
        return _tensors_of(layers)


class SwitchedGate(SwitchedParent):
    """down(silu(gate(x)) * up(x)), with all but down as one product."""

    _down_name: str
    _other_classes: dict[str, type]  # of its children that are not linear, such as the activation

    def forward(self, *inputs: Tensor, **keywords: Tensor) -> Tensor:
        route = self._gemm_route
        if len(inputs) == 1 and not keywords and route is not None and route.may_serve(inputs[0]):
            tensors = self._routed_tensors() if self._is_as_found() else ()
            if tensors and (gated := route(inputs[0], *tensors)) is not None:
                return self._modules[self._down_name](gated)
        return self.stock_class.forward(self, *inputs, **keywords)

    def _is_as_found(self) -> bool:
        """Not if it has another activation, or a hook waits for a call that fusing would skip."""
        if every_module._global_forward_hooks or every_module._global_forward_pre_hooks:
            return False
        for name, each in self._modules.items():
            if name != self._down_name and (each._forward_hooks or each._forward_pre_hooks):
                return False
            if name in self._other_classes and type(each) is not self._other_classes[name]:
                return False
        return True


def restore(model: nn.Module) -> None:
    """Undo `accelerate`."""
    for module in model.modules():
        if isinstance(module, SwitchedParent):
            for tensors in module._routed_tensors():
                separate(tensors)
    switch_off(model)


def switch_on(sites: Iterable[Site]) -> None:
    """Each runs its route, in the ranges that were chosen for that."""
    for site in sites:
        first, *others = site.layers
        if site.fusion == "swiglu":
            *fused, down = site.names
            assert site.parent is not None
            classes = {n: type(m) for n, m in site.parent.named_children() if n not in site.names}
            added = {"_fused_names": tuple(fused), "_down_name": down, "_other_classes": classes}
            _switch(site.parent, SwitchedGate, _gemm_route=site.route, **added)
        elif site.fusion == "qkv":
            _switch(site.parent, SwitchedParent, _gemm_route=site.route, _fused_names=site.names)
            _switch(first, SwitchedLayer, _joined_with=(site.route, tuple(others)))
            for each in others:
                _switch(each, SwitchedLayer, _handover=Handover())
        else:
            _switch(first, SwitchedLayer, _gemm_route=site.route)


def switches_of(model: nn.Module) -> Switches:
    """What `switch_back` needs."""
    return [
        (module, type(module), {name: vars(module)[name] for name in vars(module).keys() & ADDED})
        for module in model.modules()
        if isinstance(module, Switched)
    ]


def switch_off(model: nn.Module) -> None:
    """Moves no memory."""
    for module, its_class, added in switches_of(model):
        for name in added:
            del vars(module)[name]
        module._load_state_dict_post_hooks.pop(HOOK_KEY, None)
        if "stock_class" in vars(its_class):  # else something has subclassed it since
            module.__class__ = module.stock_class


def switch_back(switches: Switches) -> None:
    for module, its_class, added in switches:
        module.__class__ = its_class
        vars(module).update(added)
        module._load_state_dict_post_hooks[HOOK_KEY] = Switched._after_loading
    for module, _, _ in switches:
        module._follow_weights()


def _switch(module: Any, mixin: type, **added: Any) -> None:
    its_class = module.__class__
    if not issubclass(its_class, mixin):
        its_class = _subclass(mixin, its_class)
    switch_back([(module, its_class, added)])


@functools.cache
def _subclass(mixin: type, stock_class: type) -> type:
    """With the same name, by which transformers and others look for modules."""
    return type(stock_class.__name__, (mixin, stock_class), {"stock_class": stock_class})


def _blank(mixin: type, stock_class: type) -> object:
    return object.__new__(_subclass(mixin, stock_class))


def _is_stock(layer: Any) -> bool:
    """Whether it is still a plain nn.Linear: an adapter may have taken its place."""
    is_switched = isinstance(layer, SwitchedLayer) and type(layer).__bases__[-1] is nn.Linear
    return (is_switched or type(layer) is nn.Linear) and "forward" not in layer.__dict__


def _tensors_of(layers: Iterable[Any]) -> tuple[list[Tensor], list[Tensor]]:
    weights, biases = [], []
    for each in layers:
        weights.append(each.weight)
        if (bias := each.bias) is not None:
            biases.append(bias)
    return weights, biases
