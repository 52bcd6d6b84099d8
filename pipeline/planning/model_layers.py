"""`model=`: every layer's error in a format, and one case to time for each shape."""

import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn, track

from pipeline.errors import UsageError
from pipeline.files import cache_folder, file_digest
from pipeline.numerics.codec import value_type
from pipeline.numerics.user_inputs import user_set
from pipeline.planning.options import Options
from pipeline.problem import Case, Dtype, Problem, Request
from pipeline.settings import Layer, PlannedCase

if TYPE_CHECKING:
    from pipeline.workloads.checkpoints.model import LayerCall, Model

USUAL_PROMPT = (
    "The ferry left at 6:40 with 212 passengers, two vans and a crate of lemons. Halfway across, "
    "the engineer noticed that the fuel gauge had not moved, and asked the captain whether they "
    "should turn back. She worked it out on a napkin: 18 litres a mile, 9 miles to go, and over "
    '400 in the tank. "We carry on," she said, "but write it down." That evening he added a check '
    "to the logging script:\n\nif abs(level - previous) < 0.5:\n    warn('gauge may be stuck')\n\n"
    "Why was her estimate safe, and what else could have gone wrong?"
)
RANDOM_TOKENS = 128
SET_BY_THE_MODEL = ("shape.sizes", "workload", "inputs", "tp", "batch", "groups", "init")

MakeProblem = Callable[[Request, Dtype], Problem]


class ModelPlanner:
    """Keeps the last model, which the points of a sweep share."""

    def __init__(self, notes: dict[str, None]) -> None:
        self._notes, self._console = notes, Console(stderr=True)
        self._model: Model | None = None

    def cases(
        self, options: Options, dtype: Dtype, given: set[str], make: MakeProblem
    ) -> list[PlannedCase]:
        if clashing := [key.partition(".")[0] for key in SET_BY_THE_MODEL if key in given]:
            raise UsageError(f"model= gives the operands, so leave out {clashing[0]}=.")
        if dtype.accumulator == "int32":
            raise UsageError(f"dtype={dtype.name} has no scales for real weights. Try dtype=w8a8.")
        model = self._load(str(options.model))
        tokens = self._tokens(model, options)
        cases: dict[object, PlannedCase] = {}
        columns = (
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=self._console, transient=True) as progress:
            bar = progress.add_task("", total=None)

            def visit(call: "LayerCall") -> None:
                progress.update(bar, description=f"rounding {call.name} to {dtype.name}")
                own, weights = self._weights(call, dtype, given)
                for count in dict.fromkeys(options.tokens or [len(tokens)]):
                    arrays = {"a": call.a[-count:], **weights}
                    k, n = call.b.shape
                    case = Case(make(Request(len(arrays["a"]), n, k, 1), own), seed=options.seed)
                    layer = Layer(call.name, count, _error(call.name, case, arrays))
                    key = (call.is_expert, n, k, own, count if call.is_expert else case.problem.m)
                    planned = cases.get(key) or _first_of_its_shape(case, arrays, model.name)
                    cases[key] = replace(planned, layers=[*planned.layers, layer])

            model.run(tokens, visit)
        if not cases:
            raise UsageError(f"model={model.name} multiplied by no weight matrix.")
        return [_summed_up(each) for each in cases.values()]

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _load(self, name: str) -> "Model":
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UsageError("model= needs torch and transformers: install the [models] extra.")
        from pipeline.workloads.checkpoints.model import Model

        if not (self._model and self._model.name == name):
            self._model = None  # so that two are never held
            self._console.print(f"Loading {name}", markup=False, highlight=False, soft_wrap=True)
            self._model = Model(
                name, lambda each: track(each, "decoding", console=self._console, transient=True)
            )
        return self._model

    def _tokens(self, model: "Model", options: Options) -> list[int]:
        most = max(options.tokens or [0])
        if not model.has_tokenizer:
            if options.prompt is not None:
                raise UsageError(f"model={model.name} has no tokenizer to read prompt= with.")
            self._note("The model has no tokenizer, so its activations come from random tokens.")
            return model.random_tokens(most or RANDOM_TOKENS, options.seed)
        prompt = USUAL_PROMPT if options.prompt is None else _text_of(options.prompt)
        if not prompt.strip() or not (tokens := model.tokenize(prompt)):
            raise UsageError("prompt= is empty.")
        if len(tokens) < most:
            self._note(f"The prompt has {len(tokens)} tokens, and is repeated to make {most}.")
            return list(np.resize(tokens, most).tolist())
        return tokens

    def _weights(
        self, call: "LayerCall", dtype: Dtype, given: set[str]
    ) -> tuple[Dtype, dict[str, np.ndarray]]:
        if call.is_expert:
            self._note("An expert is timed by itself, on the tokens of the first of its shape.")
        is_changed = any(key.startswith("dtype.") for key in given)
        stored = None if is_changed else call.stored
        if stored and ("dtype" not in given or stored.dtype.name == dtype.name):
            self._note(
                f"The checkpoint's {stored.dtype.name} layers run on its own codes. "
                "It lacks the unrounded weights, so their error is unknown."
            )
            return stored.dtype, stored.arrays
        if self._model and self._model.is_quantised and "dtype" in given:
            self._note("The checkpoint is quantised, so errors count from its own values.")
        self._note("Rounding is to nearest, with no calibration such as GPTQ's or AWQ's.")
        return dtype, {"b": call.b}


def _text_of(prompt: str) -> str:
    if not prompt.endswith(".txt"):
        return prompt
    try:
        return Path(prompt).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"prompt={prompt} cannot be read as UTF-8 text: {error}") from error


def _error(name: str, case: Case, arrays: dict[str, np.ndarray]) -> float | None:
    try:
        return user_set(case, arrays).quantization_error
    except UsageError as error:
        cause = str(error).removeprefix("inputs: ")
        raise UsageError(f"In {name}, with activations a and weights b: {cause}") from error


def _first_of_its_shape(case: Case, arrays: dict[str, np.ndarray], model: str) -> PlannedCase:
    """Its operands go into a file that `inputs=` can read, named by what it holds."""
    folder = cache_folder() / "model-layers"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        scratch = Path(temporary) / "layer"
        safetensors.numpy.save_file({key: _compact(each) for key, each in arrays.items()}, scratch)
        case = replace(case, inputs_digest=file_digest(scratch))
        path = scratch.replace(folder / f"{case.inputs_digest}.safetensors")
    return PlannedCase(case.id, case, model=model, inputs=str(path))


def _compact(array: np.ndarray) -> np.ndarray:
    array = np.ascontiguousarray(array)
    if array.dtype == np.float32 and not (array.view(np.uint32) & 0xFFFF).any():
        return array.astype(value_type("bf16"))
    return array


def _summed_up(planned: PlannedCase) -> PlannedCase:
    names = [layer.name for layer in planned.layers]
    kinds = dict.fromkeys(
        next((part for part in name.split(".")[::-1] if not part.isdecimal()), name)
        for name in names
    )
    return replace(planned, calls=len(set(names)), name=", ".join(kinds))
