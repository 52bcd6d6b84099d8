"""`grid=`: a backend for every combination of some macros' or keywords' values."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path

from pipeline.backends.python_function import SCALAR_KEYWORDS, TENSOR_KEYWORDS
from pipeline.backends.user_code.inspection import parameters_of, takes_any_keyword
from pipeline.errors import UsageError
from pipeline.settings import BackendSpec, Scalar, Target, grid_suffix

MOST_POINTS = 1024
SOURCE_SUFFIXES = (".c", ".cpp", ".cu", ".hip")
RESERVED = ("a", "b", "d", *SCALAR_KEYWORDS, *TENSOR_KEYWORDS)


def expand_grid(specs: list[BackendSpec], grid: dict[str, list[Scalar]]) -> list[BackendSpec]:
    """Each kernel is swept along the axes that it uses, so a rival without them runs once."""
    grid = {axis: list(dict.fromkeys(values)) for axis, values in grid.items()}
    _require_sound(grid)
    takers = {axis: _takers(specs, axis) for axis in grid}
    points = []
    for spec in specs:
        axes = [axis for axis in grid if spec.name in takers[axis]]
        for values in itertools.product(*(grid[axis] for axis in axes)):
            point = dict(zip(axes, values, strict=True))
            points.append(replace(spec, name=spec.name + grid_suffix(point), grid=point))
    return points


def _require_sound(grid: dict[str, list[Scalar]]) -> None:
    for axis, values in grid.items():
        if not axis.isidentifier() or axis in RESERVED:
            raise UsageError(f"grid: {axis} cannot be the name of a macro or keyword of your own.")
        if not values:
            raise UsageError(f"grid: {axis} has no values.")
    if (count := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise UsageError(f"That grid has {count:,} points, and the limit is {MOST_POINTS:,}.")


def _takers(specs: list[BackendSpec], axis: str) -> list[str]:
    """Those that name the axis; failing them, those that could use it out of our sight."""
    targets = {spec.name: next(iter(spec.targets.values())) for spec in specs}
    naming = [name for name, target in targets.items() if _names(target, axis)]
    if takers := naming or [name for name, target in targets.items() if _may_use(target)]:
        return takers
    raise UsageError(f"grid: no kernel has a macro or keyword called {axis}.")


def _names(target: Target, axis: str) -> bool:
    if target.in_memory:
        return axis in (each.name for each in parameters_of(target.in_memory.functions()[0]))
    path = Path(str(target.file))
    is_text = path.suffix in (".py", *SOURCE_SUFFIXES)
    return is_text and bool(re.search(rf"\b{axis}\b".encode(), path.read_bytes()))


def _may_use(target: Target) -> bool:
    """A header may hold the macro, and **keywords may be passed on."""
    if target.in_memory:
        return takes_any_keyword(target.in_memory.functions()[0])
    path = Path(str(target.file))
    if path.suffix == ".py":
        return bool(re.search(rb"[(,]\s*\*\*\w", path.read_bytes()))
    if path.suffix not in SOURCE_SUFFIXES:
        return False
    has_own_folders = any(flag.startswith(("-I", "-include")) for flag in target.flags)
    return has_own_folders or bool(re.search(rb"#\s*include\s*[^<\s]", path.read_bytes()))
