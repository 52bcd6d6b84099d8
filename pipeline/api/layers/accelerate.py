"""`pipeline.accelerate`: race each layer, swap in the winners, and keep them if the step gains."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.api.layers import turns
from pipeline.api.layers.choices import Choice, read_choices
from pipeline.api.layers.race import choices_of, race_kind
from pipeline.api.layers.report import Layer, Report, times
from pipeline.api.layers.step import Step, allowed_error, difference
from pipeline.api.layers.swap import (
    Accelerated,
    kind_of,
    linear_layers,
    ranges_of,
    restore,
    switch,
    why_not_served,
)
from pipeline.errors import Unsupported

Layers = dict[str, nn.Module]


def accelerate(
    model: nn.Module,
    /,
    *example_inputs: Any,
    step: Callable[[], object] | None = None,
    choices: str | os.PathLike[str] | None = None,
    cuda_graphs: bool = False,
    **example_keywords: Any,
) -> Report:
    """Switch the model's linear layers to our kernels, in place, where that makes its step faster.

    The step is model(*example_inputs, **example_keywords), with a backward pass if the model is in
    training mode, or else `step()`. `cuda_graphs=True` times both sides as CUDA graphs. `choices`
    names a file from `Report.save`, which is applied without timing anything.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(example_keywords.get("weights"), str):  # many models swallow unknown keywords
        raise Unsupported("accelerate does not quantise weights")
    has_inputs = bool(example_inputs or example_keywords)
    if step is not None and has_inputs:
        raise ValueError("give accelerate example inputs or step=, not both")
    if step is None and not has_inputs and choices is None:
        raise ValueError("accelerate needs example inputs, step= or choices=")
    if cuda_graphs and not any(each.is_cuda for each in model.parameters()):
        raise ValueError("cuda_graphs=True needs a model on a GPU")
    saved = None if choices is None else read_choices(Path(choices).expanduser())

    earlier = [(each, each.ranges) for each in model.modules() if isinstance(each, Accelerated)]
    restore(model)
    try:
        layers = dict(linear_layers(model))
        if saved is not None and step is None and not has_inputs:
            return _applied(_from_file(layers, saved), layers)
        run = Step(model, example_inputs, example_keywords, step)
        with run.leaving_no_trace():
            if saved is not None:
                return _compared(_from_file(layers, saved), layers, run)
            report = _compared(_raced(layers, run, cuda_graphs), layers, run)
            return _timed(report, layers, run, cuda_graphs) if report.applied else report
    except BaseException:
        restore(model)
        for layer, ranges in earlier:
            switch(layer, ranges)
        raise


def _raced(layers: Layers, step: Step, cuda_graphs: bool) -> Report:
    usages = step.record({name: each for name, each in layers.items() if not why_not_served(each)})
    raced = {kind: race_kind(kind, usage, cuda_graphs) for kind, usage in usages.items()}
    won = {kind: choices_of(kind, {each.m: each for each in raced[kind]}) for kind in raced}
    entries = []
    for name, layer in layers.items():
        kinds = [kind for kind, usage in usages.items() if name in usage.layers]
        races = tuple((kind, race) for kind in kinds for race in raced[kind])
        choices = tuple(each for kind in kinds for each in won[kind])
        reason = "our kernels won no race" if kinds else "the step gave it no dense input"
        entries.append(
            Layer(name, choices, None if choices else why_not_served(layer) or reason, races)
        )
    if not layers:
        return Report("Unchanged: the model has no linear layer.", entries)
    return Report("Unchanged: our kernels won on no layer.", entries)


def _from_file(layers: Layers, saved: list[Choice]) -> Report:
    entries = []
    for name, layer in layers.items():
        if reason := why_not_served(layer):
            entries.append(Layer(name, (), reason))
            continue
        choices = tuple(
            each
            for each in saved
            if each.kind == kind_of(layer, each.kind.dtype, each.kind.is_training)
        )
        entries.append(Layer(name, choices, None if choices else "the file has no choice for it"))
    report = Report("Unchanged: the file has no choice for these layers.", entries)
    if report.applied:
        return replace(report, verdict=f"Accelerated {_share(report)} as saved, without timing.")
    return report


def _applied(report: Report, layers: Layers) -> Report:
    for entry in report.layers:
        if entry.choices:
            switch(layers[entry.name], ranges_of(entry.choices))
    return report


def _compared(report: Report, layers: Layers, step: Step) -> Report:
    """Leaves the choices applied, unless they change the step's results."""
    if not report.applied:
        return report
    before = step.outcome()
    _applied(report, layers)
    apart = difference(before, step.outcome())
    report = replace(report, difference=apart)
    dtypes = {str(each.dtype).removeprefix("torch.") for each in before.outputs}
    dtypes &= {"bfloat16", "float16"}
    dtypes |= {each.kind.dtype for entry in report.layers for each in entry.choices}
    if apart <= (allowed := max(map(allowed_error, dtypes))):
        return report
    why = f"the step's results moved by {apart:.2g}, and {allowed:.2g} is allowed"
    return _undone(report, layers, why)


def _timed(report: Report, layers: Layers, step: Step, cuda_graphs: bool) -> Report:
    def run_of(is_ours: bool) -> turns.Run:
        if is_ours:
            _applied(report, layers)
        else:
            _restore(layers)
        return step.as_graph() if cuda_graphs else step.fresh()

    next_run = cache(run_of) if cuda_graphs else run_of  # each side is captured once
    timing = turns.in_turns(
        lambda: turns.seconds(next_run(False)), lambda: turns.seconds(next_run(True))
    )
    report = replace(report, step=timing)
    if not timing.is_faster:
        return _undone(report, layers, "the whole step was not clearly faster", times(timing))
    verdict = (
        f"Accelerated {_share(report)}. The whole step: {times(timing)}. "
        f"Its results moved by {report.difference:.2g}."
    )
    return _applied(replace(report, verdict=verdict), layers)


def _undone(report: Report, layers: Layers, why: str, figures: str = "") -> Report:
    _restore(layers)
    entries = [
        replace(each, choices=(), reason=why) if each.choices else each for each in report.layers
    ]
    verdict = f"Unchanged: {why}" + (f" ({figures})." if figures else ".")
    return replace(report, verdict=verdict, layers=entries)


def _restore(layers: Layers) -> None:
    for layer in layers.values():
        restore(layer)


def _share(report: Report) -> str:
    count = sum(bool(each.choices) for each in report.layers)
    return f"{count} of {len(report.layers)} linear layers"
