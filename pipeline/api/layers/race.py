"""Racing torch and our kernels on one kind of layer, with the model's own weights and inputs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipeline.api.layers import turns
from pipeline.api.layers.choices import Choice, Kind
from pipeline.api.layers.linear import linear
from pipeline.api.layers.step import Usage, allowed_error, relative_error
from pipeline.api.layers.swap import weight_of
from pipeline.api.product import assert_product
from pipeline.errors import Unsupported

MOST_ROW_COUNTS = 8
TURN_S, MOST_CALLS = 0.03, 64  # a turn outlasts several of the scheduler's time slices
JUDGED_LINES = 64

Operands = tuple[Tensor, Tensor | None]  # a weight and its bias


@dataclass(frozen=True)
class Race:
    m: int
    timing: turns.Timing | None = None
    fault: str | None = None  # why our kernels are out, whatever their speed

    @property
    def is_won(self) -> bool:
        return self.fault is None and self.timing is not None and self.timing.is_faster


def race_kind(kind: Kind, usage: Usage, cuda_graphs: bool) -> list[Race]:
    """At each M that the step used; where ours wins, also at half and twice that. By rising M."""
    races: dict[int, Race] = {}
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(kind.is_training),
        torch.autocast(kind.device, enabled=False),
    ):
        race = _Racer(kind, usage, cuda_graphs and kind.device == "cuda").race
        for m, _ in usage.calls.most_common(MOST_ROW_COUNTS):
            if any(each.least_m <= m <= each.most_m for each in choices_of(kind, races)):
                continue
            races[m] = races.get(m) or race(m)
            if races[m].is_won:
                races |= {near: race(near) for near in {(m + 1) // 2, 2 * m} - races.keys()}
    return [races[m] for m in sorted(races)]


def choices_of(kind: Kind, races: dict[int, Race]) -> list[Choice]:
    """A range joins wins that lie within a factor of two, and have no loss between them."""
    choices: list[Choice] = []
    previous = None
    for m in sorted(races):
        if races[m].is_won:
            joins = previous is not None and races[previous].is_won and m <= 2 * previous
            choices.append(Choice(kind, choices.pop().least_m if joins else m, m))
        previous = m
    return choices


class _Racer:
    def __init__(self, kind: Kind, usage: Usage, cuda_graphs: bool) -> None:
        self._kind, self._x, self._cuda_graphs = kind, usage.x, cuda_graphs
        self._layers = [
            (self._leaf(weight_of(each)), None if each.bias is None else self._leaf(each.bias))
            for each in itertools.islice(usage.layers.values(), MOST_CALLS)
        ]
        # One round for both sides, so that neither finds in the cache what the other just read.
        self._next_layers = itertools.cycle(self._layers)

    def race(self, m: int) -> Race:
        try:
            x = self._x[torch.arange(m, device=self._x.device) % len(self._x)]
            gradient = None
            if self._kind.is_training:
                gradient = x.requires_grad_().new_empty(m, self._kind.n).normal_()
            theirs = partial(_products, torch.nn.functional.linear, x, gradient)
            ours = partial(_products, linear, x, gradient)
            first = self._layers[0]
            ours(first)  # the first call plans, and may compile
            theirs(first)
            calls = MOST_CALLS
            if not self._cuda_graphs:
                calls = min(calls, 1 + int(TURN_S / turns.seconds(partial(theirs, first))))
            timing = turns.in_turns(self._turn(theirs, calls), self._turn(ours, calls), calls)
            if not timing.is_faster:
                return Race(m, timing)
            return Race(m, timing, self._fault(x, gradient, theirs(first), ours(first)))
        except Unsupported as error:
            return Race(m, fault=f"unsupported: {error}")
        except torch.OutOfMemoryError:
            return Race(m, fault="too little memory for the race")

    def _leaf(self, tensor: Tensor) -> Tensor:
        is_trained = self._kind.is_training and tensor.requires_grad
        leaf = tensor.detach().to(self._x.dtype)
        return leaf.requires_grad_() if is_trained else leaf

    def _turn(self, products: Callable[[Operands], object], calls: int) -> turns.Turn:
        def run() -> None:
            for layer in itertools.islice(self._next_layers, calls):
                products(layer)

        return partial(turns.seconds, turns.captured(run) if self._cuda_graphs else run)

    @torch.no_grad()
    def _fault(
        self, x: Tensor, gradient: Tensor | None, theirs: list[Tensor], ours: list[Tensor]
    ) -> str | None:
        """Holds a sample of each product to the error bound, and all of it near to torch's."""
        weight, bias = self._layers[0]
        posed = [(x, weight.T, bias)]
        if gradient is not None:
            posed += [(gradient, weight, None), (gradient.T, x, None)]
        for (a, b, added), expected, d in zip(posed, theirs, ours, strict=False):
            rows, cols = (_spread(size, d.device) for size in d.shape)
            sampled_bias = None if added is None else added[cols]
            try:
                assert_product(a[rows], b[:, cols], d[rows][:, cols], bias=sampled_bias)
            except AssertionError as error:
                return f"wrong: {str(error).splitlines()[0]}"
            except ValueError as error:
                return f"not checked: {error}"
            if (apart := relative_error([expected], [d])) > allowed_error(self._kind.dtype):
                return f"wrong: {apart:.2g} away from torch's result"
        return None


def _products(multiply: Any, x: Tensor, gradient: Tensor | None, layer: Operands) -> list[Tensor]:
    """The output and, in training, the gradients of x and of what is not frozen."""
    y = multiply(x, *layer)
    if gradient is None:
        return [y]
    trained = [each for each in (x, *layer) if each is not None and each.requires_grad]
    return [y, *torch.autograd.grad(y, trained, gradient)[: 1 + layer[0].requires_grad]]


def _spread(size: int, device: torch.device) -> Tensor:
    """Indices from the first to the last."""
    count = min(size, JUDGED_LINES)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)
