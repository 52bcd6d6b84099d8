"""From a function's keywords, which are the command line's keys, to options."""

import difflib
import functools
import itertools
import math
import os
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import yaml

from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.planning.options import Options, typed
from pipeline.presets import BuiltInPresets, merged, read_preset

MOST_POINTS = 10_000
GROUPS = ("hw", "dtype", "timing")
RENAMED = {"shape": "shape.sizes", "backend": "backends"}
# A list for any other key is a sweep.
LIST_KEYS = (
    *("shape.sizes", "backends", "kernel", "device", "groups", "tokens", "precision"),
    *("signature", "compile.flags", "compile.include"),
)
PATH_KEYS = ("out", "workload", "inputs")
NEED_A_FOLDER = ("stage", "merge", "base", "compare", "profile", "probe", "recording")
DTYPES_BY_NUMPY_NAME = {
    FORMATS[name].numpy_name: name for name in ("fp64", "fp32", "fp16", "bf16", "int8")
} | {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8_e5m2"}


def flattened(keywords: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """tune={"search": "first"} is the same as **{"tune.search": "first"}."""
    flat: dict[str, Any] = {}
    for name, value in keywords.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key != "grid":
            flat |= flattened(value, f"{key}.")
        elif value is not None:
            flat[RENAMED.get(key, key)] = _plain(key, value)
    return flat


def sweep(keys: dict[str, Any]) -> Iterator[Options]:
    """The options of each point. Raises UsageError."""
    _require_known(keys)
    axes = [v if isinstance(v, list) and k not in LIST_KEYS else [v] for k, v in keys.items()]
    if not 0 < (count := math.prod(map(len, axes))) <= MOST_POINTS:
        raise UsageError(f"Those lists make {count:,} jobs, and 1 to {MOST_POINTS:,} are allowed.")
    return (_options(dict(zip(keys, values, strict=True))) for values in itertools.product(*axes))


def dtype_name(value: object) -> str:
    """Of a numpy or torch type, or of a preset."""
    name = np.dtype(value).name if isinstance(value, type) else str(value).removeprefix("torch.")
    return DTYPES_BY_NUMPY_NAME.get(name, name)


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, str) and value.startswith(("[", "{")) and key not in PATH_KEYS:
        value = _as_typed(key, value)
    if isinstance(value, dict):
        return {name: _plain("", each) for name, each in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        if key == "shape" and value and all(isinstance(each, Integral) for each in value):
            return "x".join(map(str, value))
        return [_plain(key, each) for each in value]
    return dtype_name(value) if key == "dtype" else value


def _as_typed(key: str, text: str) -> Any:
    """A list or a grid, copied from a command line."""
    if text.startswith("["):
        return [each.strip() for each in text.strip("[] ").split(",") if each.strip()]
    try:
        return yaml.safe_load(text.replace(":", ": "))
    except yaml.YAMLError as error:
        raise UsageError(f"{key}={text} cannot be read. Pass a dict of lists.") from error


def _require_known(keys: dict[str, Any]) -> None:
    known = list(Options.__dataclass_fields__)
    for key, value in keys.items():
        first = key.partition(".")[0]
        if first in NEED_A_FOLDER or (first.startswith("tracking") and value != "off"):
            raise UsageError(
                f"{key}= is for the command line. It can go on from a folder that results.save() "
                "wrote, as in: gemm-pipeline stage=report out=FOLDER"
            )
        if first not in known:
            close = difflib.get_close_matches(first.lower(), known, n=1)
            fix = f"Did you mean {close[0]}?" if close else "gemm-pipeline --help lists them."
            raise UsageError(f"{key} is not an option. {fix}")


def _options(keys: dict[str, Any]) -> Options:
    presets, fields = BuiltInPresets(), read_preset("config")
    chosen = merged(
        functools.reduce(merged, (each for each in fields.pop("defaults") if each != "_self_")),
        {group: str(keys.pop(group)) for group in GROUPS if group in keys},
    )
    fields |= {group: presets.group_file(group, chosen[group]) for group in GROUPS}
    fields["backend"] = {n: presets.group_file("backend", n) for n in presets.choices("backend")}
    fields["tune"]["cache"] = False  # nothing is written unless asked for
    for key, value in keys.items():
        nested = functools.reduce(
            lambda inner, name: {name: inner}, reversed(key.split(".")), value
        )
        fields = merged(fields, nested)
    return typed(Options, fields)
