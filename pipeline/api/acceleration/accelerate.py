"""`pipeline.accelerate`: race each layer, swap in the winners, and keep them if the step gains."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipeline.api.acceleration import turns
from pipeline.api.acceleration.choices import read_choices
from pipeline.api.acceleration.outcome import Outcome, allowed_error, difference
from pipeline.api.acceleration.recording import Recording
from pipeline.api.acceleration.report import Layer, Report, times
from pipeline.api.acceleration.selection import Selection, from_file, raced
from pipeline.api.acceleration.sites import Site, find_sites, linear_layers, why_not_served
from pipeline.api.acceleration.step import Step
from pipeline.api.acceleration.swap import restore, switch_back, switch_off, switch_on, switches_of
from pipeline.api.layers.quantized import require_weight_format

# A deep model magnifies rounding as it does quantising, so the first may reach this of the second.
KERNELS_SHARE = 0.2


def accelerate(
    model: nn.Module,
    /,
    *example_inputs: Any,
    step: Callable[[], object] | None = None,
    weights: Any = None,
    choices: str | os.PathLike[str] | None = None,
    cuda_graphs: bool = False,
    **example_keywords: Any,
) -> Report:
    """Switch the model's linear layers to faster kernels, in place, where its step gains by it.

    The step is model(*example_inputs, **example_keywords), with a backward pass if the model is in
    training mode, or else `step()`. `cuda_graphs=True` times both sides as CUDA graphs. `choices`
    names a file from `Report.save`, which is applied without timing anything. `weights` may name a
    quantised format, such as "w4a16"; any other value of it goes to the model.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    if isinstance(weights, str):
        require_weight_format(weights)
    elif weights is not None:
        example_keywords["weights"], weights = weights, None
    has_step = bool(example_inputs or example_keywords)
    if step is not None and has_step:
        raise ValueError("give accelerate example inputs or step=, not both")
    has_step |= step is not None
    if not has_step and choices is None:
        raise ValueError("accelerate needs example inputs, step= or choices=")
    if cuda_graphs and not any(each.is_cuda for each in model.parameters()):
        raise ValueError("cuda_graphs=True needs a model on a GPU")
    saved = None if choices is None else read_choices(Path(choices).expanduser())
    if saved is not None and weights and all(each.kind.weights != weights for each in saved):
        raise ValueError(f"{choices} holds no choice for weights={weights!r}")

    earlier = switches_of(model)
    restore(model)
    try:
        sites = find_sites(model)
        if saved is not None and not has_step:
            selection = from_file(sites, saved)
            report = _report(model, selection, "the file has no choice for it")
            _apply(selection)
            return _as_saved(report)
        run = Step(model, example_inputs, example_keywords, step)
        with run.leaving_no_trace():
            if saved is not None:
                selection = from_file(sites, saved)
                report = _as_saved(_report(model, selection, "the file has no choice for it"))
                return _compared(report, model, selection, run)
            selection = raced(Recording(run, sites), weights, cuda_graphs)
            report = _report(model, selection, "the step did not call it on a dense tensor")
            report = _compared(report, model, selection, run)
            if report.applied:
                report = _timed(report, model, run, cuda_graphs)
        if weights and report.applied and report.quantization_error is None:
            return replace(report, verdict=f"{report.verdict} No layer was faster in {weights}.")
        return report
    except BaseException:
        restore(model)
        switch_back(earlier)
        raise


def _report(model: nn.Module, selection: Selection, why_not_raced: str) -> Report:
    sites_of = defaultdict(list)
    for site in dict.fromkeys((*selection.choices, *selection.races)):
        for layer in site.layers:
            sites_of[layer].append(site)
    entries = []
    for name, layer in linear_layers(model):
        choices = tuple(each for site in sites_of[layer] for each in selection.choices[site])
        races = tuple(each for site in sites_of[layer] for each in selection.races[site])
        reason = why_not_served(layer) or ("no kernel won a race" if races else why_not_raced)
        entries.append(Layer(name, choices, None if choices else reason, races))
    why = "no layer has a faster kernel" if entries else "the model has no linear layer"
    faults = [race.fault for entry in entries for _, race in entry.races]
    if faults and all(faults):
        why = f"every kernel is out ({faults[0]})"
    return Report(f"Unchanged: {why}.", entries)


def _as_saved(report: Report) -> Report:
    if not report.applied:
        return replace(report, verdict="Unchanged: the file has no choice for these layers.")
    return replace(report, verdict=f"Accelerated {_share(report)} as saved, without timing.")


def _apply(selection: Selection) -> None:
    for site, choices in selection.choices.items():
        site.route.choose(choices)
    switch_on(site for site, choices in selection.choices.items() if choices)


def _compared(report: Report, model: nn.Module, selection: Selection, step: Step) -> Report:
    """Leaves the choices applied, unless they change the step's results."""
    if not report.applied:
        return report
    expected = step.outcome()
    dtypes = {each.dtype for each in expected.outputs} & {torch.bfloat16, torch.float16}
    dtypes |= {getattr(torch, each.kind.dtype) for entry in report.layers for each in entry.choices}
    _apply(selection)
    if quantized := [site for site in selection.choices if site.route.is_quantized]:
        original, expected = expected, _with_dequantized_weights(quantized, step)
        report = replace(report, quantization_error=difference(original, expected))
        dtypes.add(torch.bfloat16)
    apart = difference(expected, step.outcome())
    report = replace(report, difference=apart)
    allowed = max(*map(allowed_error, dtypes), (report.quantization_error or 0) * KERNELS_SHARE)
    if apart <= allowed:
        return report
    why = f"the step's results moved by {apart:.2g}, and {allowed:.2g} is allowed"
    return _undone(report, model, why)


def _with_dequantized_weights(sites: list[Site], step: Step) -> Outcome:
    """This tells what the format costs from what a kernel may get wrong."""
    for site in sites:
        site.route.is_reference = True
    with torch.compiler.set_stance("force_eager"):
        outcome = step.outcome()
    for site in sites:
        site.route.is_reference = False
    return outcome


def _timed(report: Report, model: nn.Module, step: Step, cuda_graphs: bool) -> Report:
    switches = switches_of(model)

    def run_of(is_ours: bool) -> turns.Run:
        if is_ours:
            switch_back(switches)
        else:
            switch_off(model)
        return step.as_graph() if cuda_graphs else step.fresh()

    next_run = cache(run_of) if cuda_graphs else run_of  # each side is captured once
    try:
        timing = turns.in_turns(
            lambda: turns.seconds(next_run(False)), lambda: turns.seconds(next_run(True))
        )
    finally:
        switch_back(switches)
    report = replace(report, step=timing)
    if not timing.is_faster:
        return _undone(report, model, "the whole step was not clearly faster", times(timing))
    verdict = f"Accelerated {_share(report)}. The whole step: {times(timing)}. "
    if report.quantization_error is None:
        verdict += f"Its results moved by {report.difference:.2g}."
    else:
        verdict += (
            f"Quantising moved its results by {report.quantization_error:.2g}, "
            f"and the kernels by {report.difference:.2g}."
        )
    return replace(report, verdict=verdict)


def _undone(report: Report, model: nn.Module, why: str, figures: str = "") -> Report:
    restore(model)
    entries = [
        replace(each, choices=(), reason=why) if each.choices else each for each in report.layers
    ]
    verdict = f"Unchanged: {why}" + (f" ({figures})." if figures else ".")
    return replace(report, verdict=verdict, layers=entries)


def _share(report: Report) -> str:
    count = sum(bool(each.choices) for each in report.layers)
    return f"{count} of {len(report.layers)} linear layers"
