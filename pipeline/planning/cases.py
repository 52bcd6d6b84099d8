"""A job's cases, from `shape=`, `workload=`, `model=` or `inputs=` and their keys."""

import functools
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import UsageError
from pipeline.files import file_digest
from pipeline.formats import FORMATS
from pipeline.numerics.user_inputs import operand_sizes, read_arrays, user_set
from pipeline.planning import shapes
from pipeline.planning.model_layers import ModelPlanner, ModelPoint
from pipeline.planning.options import Options, Shape, typed
from pipeline.presets import Presets
from pipeline.problem import Case, Dtype, Problem, Request, make_problem
from pipeline.settings import Hardware, PlannedCase
from pipeline.workloads.drawn import DRAWN, draw_class

# Options of the same name fill in these where a workload file is silent.
SHARED = [
    field.name
    for field in fields(Request)
    if field.name not in ("m", "n", "k", "batch", "groups", "dtype", "dtype_overrides")
]


class _Wanted(NamedTuple):
    request: Request
    calls: int = 1
    name: str = ""
    file_time_us: float | None = None
    unexplained_share: float | None = None


class CasePlanner:
    def __init__(self, presets: Presets) -> None:
        self.presets = presets
        self._group_file = functools.cache(presets.group_file)
        self.notes: dict[str, None] = {}  # in order, each once
        self._models = ModelPlanner(self.notes)

    def expect(self, points: Iterable[tuple[Options, set[str]]]) -> None:
        """Those that `cases` will be asked for, so that one pass through a model serves many.

        They are looked at only if a model is.
        """
        self._models.expected = (_model_point(*each) for each in points if each[0].model)

    def cases(self, options: Options, hw: Hardware, given: set[str]) -> list[PlannedCase]:
        """`given` holds the keys that the user set, such as dtype.d and shape.sizes."""
        if options.model:
            return self._models.cases(_model_point(options, given))
        dtype = _dtype_of(options)
        if options.prompt is not None:
            raise UsageError("prompt= goes with model=.")
        if options.workload and (options.inputs or "shape.sizes" in given):
            raise UsageError("workload= gives the shapes, so leave out shape= and inputs=.")
        if not options.workload and (options.tokens or options.tp):
            raise UsageError(
                "tokens= and tp= go with workload=config.json, and tokens= with model=."
            )
        if options.inputs:
            return [self._users_case(options, dtype, given)]

        entries = self._workload(options) if options.workload else self._shapes(options, hw)
        batches = shapes.sizes(options.batch, "batch")
        shapes.require_few(len(entries) * len(batches))
        planned: dict[str, PlannedCase] = {}
        for request, calls, name, file_time_us, unexplained in entries:
            own = self._files_dtype(request, options, given) or dtype
            request = _in_whole_bytes(request, own)
            for batch in batches if request.batch is None else [request.batch]:
                problem = make_problem(_completed(replace(request, batch=batch), options), own)
                case = Case(problem, options.init, options.seed)
                time_us = file_time_us if self._is_as_recorded(request, problem) else None
                merged = PlannedCase(case.id, case, calls, name, time_us, unexplained)
                if (earlier := planned.get(case.id)) and options.workload:
                    names = ", ".join(filter(None, dict.fromkeys([earlier.name, name])))
                    merged = replace(merged, calls=earlier.calls + calls, name=names)
                    merged = replace(merged, file_time_us=earlier.file_time_us or time_us)
                planned[case.id] = merged
        return list(planned.values())

    def _shapes(self, options: Options, hw: Hardware) -> list[_Wanted]:
        suites = self.presets.choices("shape")
        texts = [hw.default_shape] if options.shape.sizes is None else options.shape.sizes
        wanted = []
        for text in texts:
            for each in self._suite(text) if text in suites else [text]:
                if each.startswith(DRAWN):
                    drawn = draw_class(each.removeprefix(DRAWN), options.draw)
                    wanted += [_Wanted(request, name=name) for request, name in drawn]
                else:
                    wanted += [_Wanted(Request(*size)) for size in shapes.shapes(each, suites)]
        if not wanted:
            raise UsageError("shape= is empty. Give MxNxK or a suite.")
        return wanted

    def _suite(self, name: str) -> list[str]:
        fields = self._group_file("shape", name)
        try:
            return typed(Shape, fields).sizes or []
        except UsageError as error:
            raise UsageError(f"shape/{name}.yaml must hold only `sizes: [MxNxK, ...]`.") from error

    def _workload(self, options: Options) -> list[_Wanted]:
        from pipeline.workloads import read_workload

        path = Path(str(options.workload)).expanduser()
        workload = read_workload(path, tokens=options.tokens, tp=options.tp)
        self.notes |= dict.fromkeys(workload.notes)
        unexplained = workload.unexplained_share or None
        return [
            _Wanted(each.request, each.calls, each.name, each.file_time_us, unexplained)
            for each in workload.entries
        ]

    def _is_as_recorded(self, request: Request, problem: Problem) -> bool:
        """A file's time is not that of a case with the user's own dtype, batch or groups."""
        if (problem.batch, problem.groups) != (request.batch or 1, request.groups):
            return False
        if request.dtype is None:
            return True
        stated = self._group_file("dtype", request.dtype) | dict(request.dtype_overrides)
        a, b = problem.a, problem.b
        planned = [a.format, b.format, problem.d.format, a.scaling, b.scaling]
        return planned == [stated.get(key) for key in ("a", "b", "d", "scale_a", "scale_b")]

    def _files_dtype(self, request: Request, options: Options, given: set[str]) -> Dtype | None:
        """What the workload states, under whatever the user has set."""
        if request.dtype is None or "dtype" in given:
            return None
        users = {key: value for key, value in options.dtype.items() if f"dtype.{key}" in given}
        preset = self._group_file("dtype", request.dtype)
        return typed(Dtype, preset | dict(request.dtype_overrides) | users, "dtype.")

    def _users_case(self, options: Options, dtype: Dtype, given: set[str]) -> PlannedCase:
        path = Path(str(options.inputs)).expanduser()
        arrays = read_arrays(path)
        m, n, k, batch = operand_sizes(arrays)
        if "shape.sizes" in given and options.shape.sizes != [f"{m}x{n}x{k}"]:
            raise UsageError(f"inputs={path} holds a {m}x{n}x{k} product. Leave shape= out.")
        if "batch" in given and options.batch != str(batch):
            raise UsageError(f"inputs={path} holds a batch of {batch}. Leave batch= out.")
        problem = make_problem(_completed(Request(m, n, k, batch), options), dtype)
        case = Case(problem, options.init, options.seed, file_digest(path))
        user_set(case, arrays, with_error=False)  # so that a fault in the file is found now
        return PlannedCase(case.id, case, name=path.name)


def _dtype_of(options: Options) -> Dtype:
    if unknown := options.dtype.keys() - Dtype.__dataclass_fields__.keys():
        raise UsageError(f"dtype.{min(unknown)} is not an option. --cfg job lists them.")
    return typed(Dtype, options.dtype, "dtype.")


def _model_point(options: Options, given: set[str]) -> ModelPoint:
    def make(request: Request, dtype: Dtype) -> Problem:
        return make_problem(_completed(request, options), dtype)

    return ModelPoint(options, _dtype_of(options), given, make)


def _in_whole_bytes(request: Request, dtype: Dtype) -> Request:
    """A workload's odd strides grow by one where the user asks for it in a 4-bit format."""
    changes: dict[str, Any] = {}
    for name, format in (("a", dtype.a), ("b", dtype.b)):
        ld, stride = getattr(request, f"ld{name}"), getattr(request, f"stride_{name}")
        if FORMATS[format].bits == 4 and ((ld or 0) % 2 or (stride or 0) % 2):
            changes |= {f"ld{name}": ld and ld + ld % 2, f"stride_{name}": None}
    return replace(request, **changes) if changes else request


def _completed(request: Request, options: Options) -> Request:
    unset = {name: getattr(options, name) for name in SHARED if getattr(request, name) is None}
    if options.groups is not None and not request.groups:
        if not sum(options.groups):
            raise UsageError("groups= needs at least one row.")
        unset |= {"groups": tuple(options.groups), "m": sum(options.groups)}
    return replace(request, **unset)
