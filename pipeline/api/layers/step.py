"""Running a model's step many times, without leaving a trace in the model or its inputs."""

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.api.layers.choices import Kind
from pipeline.api.layers.linear import autocast_dtype, needs_gradient
from pipeline.api.layers.swap import is_dense, kind_of
from pipeline.api.layers.turns import Run, captured


@dataclasses.dataclass
class Usage:
    """What a step did with the layers of one kind."""

    x: Tensor  # the input with the most rows, as [M,K]
    layers: dict[str, nn.Module] = dataclasses.field(default_factory=dict)
    calls: Counter[int] = dataclasses.field(default_factory=Counter)  # by M


@dataclasses.dataclass(frozen=True)
class Outcome:
    outputs: list[Tensor]
    gradients: list[Tensor]


class Step:
    """The user's own function, or else the model's call on the example inputs."""

    def __init__(
        self, model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], own: Run | None
    ) -> None:
        self._model, self._arguments, self._own = model, (inputs, keywords), own
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._trains = model.training and torch.is_grad_enabled() and bool(self._parameters)
        self._buffers = [(m, dict(m._buffers)) for m in model.modules() if m._buffers]
        self._buffer_values = [(each, each.detach().clone()) for each in model.buffers()]

    def fresh(self) -> Run:
        """A run from the starting state. It has its own inputs: a step may extend a KV cache."""
        self._reset_buffers()
        for parameter in self._parameters:
            parameter.grad = None
        if self._trains:
            torch.clear_autocast_cache()  # a real step casts its updated weights anew
        if self._own:
            return self._own
        with _CopyingValues():
            return partial(self._call, *copy.deepcopy(self._arguments))

    def as_graph(self) -> Run:
        """The replay of a fresh run as a CUDA graph. It keeps alive what the graph touches."""
        run = self.fresh()
        replay = captured(run)
        return partial(lambda _kept: replay(), (run, [each.grad for each in self._parameters]))

    def outcome(self) -> Outcome:
        """Of a run with the same random numbers each time, so that dropout drops the same."""
        run, versions = self.fresh(), self._versions()
        with _keeping_random_state():
            outputs = [each.detach().clone() for each in _tensors(run())]
        if versions != self._versions():
            raise ValueError(
                "the step changed the model's parameters, so its runs cannot be compared. "
                "Leave the optimizer out of it."
            )
        gradients = [each.grad.detach() for each in self._parameters if each.grad is not None]
        if not outputs and not gradients:
            raise ValueError("the step returns no tensor, so there is nothing to compare")
        return Outcome(outputs, gradients)

    def record(self, layers: Mapping[str, nn.Module]) -> dict[Kind, Usage]:
        usages: dict[Kind, Usage] = {}

        def note(name: str, layer: nn.Module, inputs: tuple[Any, ...], keywords: Any) -> None:
            x = [*inputs, *keywords.values()][0]
            if not is_dense(x) or not x.numel():
                return
            dtype = autocast_dtype(x)
            is_training = needs_gradient(x, layer.weight, layer.bias)
            kind = kind_of(layer, str(dtype).removeprefix("torch."), is_training)
            rows = x.detach().reshape(-1, x.shape[-1])
            if kind not in usages or len(rows) > len(usages[kind].x):
                usages.setdefault(kind, Usage(rows)).x = rows.to(dtype, copy=True)
            usages[kind].layers[name] = layer
            usages[kind].calls[len(rows)] += 1

        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for name, layer in layers.items():
                hook = layer.register_forward_pre_hook(partial(note, name), with_kwargs=True)
                hooks.enter_context(hook)
            self.outcome()
        return usages

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        gradients = [each.grad for each in self._parameters]
        try:
            with _keeping_random_state():
                yield
        finally:
            self._reset_buffers()
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient

    def _call(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> object:
        with torch.set_grad_enabled(self._trains):
            output = self._model(*inputs, **keywords)
            ends = [each for each in _tensors(output) if each.requires_grad]
            if self._trains and ends:
                losses = [each for each in ends if each.dim() == 0]
                (losses[0] if losses else ends[0].float().square().mean()).backward()
        return output

    def _reset_buffers(self) -> None:
        for module, buffers in self._buffers:
            module._buffers.update(buffers)
        for buffer, value in self._buffer_values:
            with torch.inference_mode(buffer.is_inference()), torch.no_grad():
                if not buffer.is_meta and not torch.equal(buffer, value):
                    buffer.copy_(value)

    def _versions(self) -> list[int]:
        return [each._version for each in self._parameters if not each.is_inference()]


def difference(before: Outcome, after: Outcome) -> float:
    """The largest relative error of an output, or of all the gradients taken together.

    Together, because some gradients are zero but for rounding, such as that of a key's bias.
    """
    if (len(before.outputs), len(before.gradients)) != (len(after.outputs), len(after.gradients)):
        return math.inf
    errors = [
        relative_error([old], [new]) for old, new in zip(before.outputs, after.outputs, strict=True)
    ]
    return max([*errors, relative_error(before.gradients, after.gradients)])


def relative_error(expected: list[Tensor], actual: list[Tensor]) -> float:
    """In the 2-norm. Infinite unless integers, infinities and NaNs are the same in both."""
    error = size = 0.0
    for old, new in zip(expected, actual, strict=True):
        if old.is_sparse:
            old, new = old.to_dense(), new.to_dense()
        if old.shape != new.shape or not (old.is_floating_point() or torch.equal(old, new)):
            return math.inf
        if not old.is_floating_point():
            continue
        if not (old.isfinite().all() and new.isfinite().all()):
            finite = old.isfinite() & new.isfinite()
            if not old[~finite].isclose(new[~finite], equal_nan=True).all():
                return math.inf
            old, new = old[finite], new[finite]
        error = math.hypot(error, torch.linalg.vector_norm(new - old, dtype=torch.float64))
        size = math.hypot(size, torch.linalg.vector_norm(old, dtype=torch.float64))
    return error / size if size else math.inf if error else 0.0


def allowed_error(dtype: str) -> float:
    """Half of the type's digits: rounding errors grow from layer to layer."""
    return math.sqrt(torch.finfo(getattr(torch, dtype)).eps)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _tensors(each)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, each.name) for each in dataclasses.fields(value)])


def _keeping_random_state() -> Any:
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(gpus)


class _CopyingValues(TorchFunctionMode):
    """Lets deepcopy take tensors that have a history, which it otherwise refuses."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))
