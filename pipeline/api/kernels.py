"""Telling apart what a caller passes as kernels: functions, files and backends' names."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.backends.user_code.in_memory import Function, InMemory
from pipeline.errors import UsageError
from pipeline.planning.kernels import name_files
from pipeline.planning.lineup import NamedKernels

Kernel = Function | str | os.PathLike[str]
Kernels = Kernel | Sequence[Kernel] | Mapping[str, Kernel]


def named_kernels(kernels: Kernels | None, prepare: Function | None) -> NamedKernels:
    own: dict[str, str | InMemory] = {}
    aliases = {}
    for name, kernel in _by_name(kernels).items():
        if callable(kernel):
            own[str(name)] = InMemory(kernel, prepare)
        elif _is_file(kernel):
            own[str(name)] = os.fspath(kernel)
        else:
            aliases[str(name)] = os.fspath(kernel)
    if prepare and not any(isinstance(each, InMemory) for each in own.values()):
        raise UsageError("prepare= goes with a function. A file defines its own prepare().")
    return NamedKernels(own, aliases)


def _by_name(kernels: Kernels | None) -> Mapping[str, Kernel]:
    if isinstance(kernels, Mapping):
        return kernels
    if kernels is None:
        return {}
    listed: list[Any] = list(kernels) if isinstance(kernels, list | tuple) else [kernels]
    files = [os.fspath(each) for each in listed if not callable(each) and _is_file(each)]
    file_names = {text: name for name, text in name_files(files).items()}
    named: dict[str, Kernel] = {}
    for kernel in listed:
        text = _function_name(kernel) if callable(kernel) else os.fspath(kernel)
        name = stem = file_names.get(text, text)
        count = 1
        while name in named:
            name = f"{stem}_{(count := count + 1)}"
        named[name] = kernel
    return named


def _is_file(kernel: object) -> bool:
    if not isinstance(kernel, str | os.PathLike):
        raise TypeError(
            f"a kernel is a function, a file or a backend's name, not {type(kernel).__name__}"
        )
    return not isinstance(kernel, str) or bool(Path(kernel).suffix) or "/" in kernel


def _function_name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
