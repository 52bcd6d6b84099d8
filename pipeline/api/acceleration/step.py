"""Running a model's step many times, without leaving a trace in the model or its inputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.api.acceleration.outcome import Outcome
from pipeline.api.acceleration.turns import Run, captured

MOST_COMPARED_CALLS = 32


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
        has_tokens = not gradients and not all(each.is_floating_point() for each in outputs)
        return Outcome(outputs, gradients, self._calls_of_model() if has_tokens else [])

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

    def _calls_of_model(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        calls: list[tuple[list[Tensor], list[Tensor]]] = []

        def note(_: nn.Module, inputs: Any, keywords: Any, output: Any) -> None:
            given = [each for each in _tensors([inputs, keywords]) if not each.is_floating_point()]
            floats = [each for each in _tensors(output) if each.is_floating_point()]
            if floats and len(calls) < MOST_COMPARED_CALLS:
                calls.append(([x.clone() for x in given], [x.detach().clone() for x in floats]))

        with (
            self._model.register_forward_hook(note, with_kwargs=True),
            torch.compiler.set_stance("force_eager"),
            _keeping_random_state(),
        ):
            self.fresh()()
        return calls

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
