"""`model=`: every layer's error in a format, and one case to time for each shape."""

import importlib.util
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from pipeline.errors import UsageError
from pipeline.files import cache_folder, file_digest
from pipeline.numerics.codec import value_type
from pipeline.numerics.user_inputs import user_set
from pipeline.planning.options import Options
from pipeline.problem import Case, Dtype, Problem, Request
from pipeline.settings import Layer, PlannedCase

if TYPE_CHECKING:
    from pipeline.workloads.checkpoints.model import LayerCall, Model
    from pipeline.workloads.checkpoints.stored import StoredLayer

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
Cases = dict[object, PlannedCase]  # by what layers that are timed together have in common
Errors = dict[object, float | None]  # of one layer, which points that differ in no format share


@dataclass(frozen=True)
class ModelPoint:
    """A point of a sweep that has `model=`."""

    options: Options
    dtype: Dtype
    given: set[str]
    make: MakeProblem = field(compare=False)

    @property
    def reading(self) -> object:
        """What decides the model's activations."""
        options = self.options
        return options.model, options.prompt, max(options.tokens or [0]), options.seed


class ModelPlanner:
    """The points of a sweep share the last model, and those that read alike one pass through it."""

    def __init__(self, notes: dict[str, None]) -> None:
        self._notes, self._console = notes, Console(stderr=True)
        self._model: Model | None = None
        self.expected: Iterable[ModelPoint] = []
        self._planned: list[tuple[ModelPoint, list[PlannedCase]]] = []

    def cases(self, point: ModelPoint) -> list[PlannedCase]:
        if all(each != point for each, _ in self._planned):
            self.expected = list(self.expected)
            others = [e for e in self.expected if e != point and e.reading == point.reading]
            self._planned += zip([point, *others], self._plan([point, *others]), strict=True)
        return next(cases for each, cases in self._planned if each == point)

    def _plan(self, points: list[ModelPoint]) -> list[list[PlannedCase]]:
        for point in points:
            _require_sense(point)
        model = self._load(str(points[0].options.model))
        tokens = self._tokens(model, points[0].options)
        found: list[Cases] = [{} for _ in points]
        formats = ", ".join(dict.fromkeys(point.dtype.name for point in points))
        if not model.is_quantised or "dtype" in points[0].given:
            self._say(f"Rounding each layer to {formats}")
        with self._progress() as progress:
            bar = progress.add_task("", total=model.layers)

            def visit(call: "LayerCall") -> None:
                progress.update(bar, completed=call.index, description=call.name)
                errors: Errors = {}
                for point, cases in zip(points, found, strict=True):
                    for count in dict.fromkeys(point.options.tokens or [len(tokens)]):
                        self._add(call, point, count, cases, errors)

            model.run(tokens, visit)
        if not found[0]:
            raise UsageError(f"model={model.name} multiplied by no weight matrix.")
        return [[_summed_up(each) for each in cases.values()] for cases in found]

    def _add(
        self, call: "LayerCall", point: ModelPoint, count: int, cases: Cases, errors: Errors
    ) -> None:
        dtype, arrays = self._operands(call, point.dtype, point.given)
        arrays, (k, n) = arrays | {"a": arrays["a"][-count:]}, call.b.shape
        case = Case(point.make(Request(len(arrays["a"]), n, k, 1), dtype), seed=point.options.seed)
        key = (call.is_expert, n, k, dtype, count if call.is_expert else case.problem.m)
        # Stored codes have no error to find, so only those that will be timed are gone through.
        is_needed = "scale_b" not in arrays or key not in cases
        if is_needed and (case, *arrays) not in errors:
            errors[case, *arrays] = _error(call.name, case, arrays)
        layer = Layer(call.name, count, errors.get((case, *arrays)))
        planned = cases.get(key) or _first_of_its_shape(case, arrays, str(point.options.model))
        cases[key] = replace(planned, layers=[*planned.layers, layer])

    def _say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    def _progress(self) -> Progress:
        name = TextColumn("{task.description}", markup=False)
        return Progress(
            *(BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), name),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _load(self, name: str) -> "Model":
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise UsageError("model= needs torch and transformers: install the [models] extra.")
        from pipeline.workloads.checkpoints.model import Model

        if not (self._model and self._model.name == name):
            self._model = None  # so that two are never held
            self._say(f"Loading {name}")
            self._model = Model(name, self._decoding)
        return self._model

    def _decoding(self, layers: list["StoredLayer"]) -> Iterator["StoredLayer"]:
        with self._progress() as progress:
            yield from progress.track(layers, description="decoding")

    def _tokens(self, model: "Model", options: Options) -> list[int]:
        most = max(options.tokens or [0])
        model.require_room(most)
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

    def _operands(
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
            a = call.a if stored.input_factors is None else call.a * stored.input_factors
            return stored.dtype, {"a": a, **stored.arrays}
        if self._model and self._model.is_quantised and "dtype" in given:
            self._note("The checkpoint is quantised, so errors count from its own values.")
        self._note("Rounding is to nearest, with no calibration such as GPTQ's or AWQ's.")
        return dtype, {"a": call.a, "b": call.b}


def _require_sense(point: ModelPoint) -> None:
    if clashing := [key.partition(".")[0] for key in SET_BY_THE_MODEL if key in point.given]:
        raise UsageError(f"model= gives the operands, so leave out {clashing[0]}=.")
    if point.dtype.accumulator == "int32":
        name = point.dtype.name
        raise UsageError(f"dtype={name} has no scales for real weights. Try dtype=w8a8.")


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
