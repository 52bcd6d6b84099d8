"""What can be learnt of a user's function without calling it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import CodeType, FunctionType, ModuleType
from typing import Any

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_TWO_OPERANDS = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in "ab"]


def parameters_of(function: Callable[..., object]) -> list[Parameter]:
    """A built-in such as torch.mm tells nothing, and is taken as `f(a, b)`."""
    try:
        return list(inspect.signature(getattr(function, "forward", function)).parameters.values())
    except (TypeError, ValueError):
        return _TWO_OPERANDS


def takes_any_keyword(function: Callable[..., object]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters_of(function))


def is_annotated_for_torch(function: Callable[..., object]) -> bool:
    return any("Tensor" in str(each.annotation) for each in parameters_of(function))


def is_written_with_torch(function: Callable[..., object]) -> bool:
    """It uses torch, or stands in a file that imports torch and not numpy."""
    inner = _innermost(function)
    if any(_library_of(each) == "torch" for each in (function, inner, *objects_used_by(inner))):
        return True
    neighbours = getattr(inner, "__globals__", {}).values()
    imported = {_library_of(each) for each in neighbours if isinstance(each, ModuleType)}
    return "torch" in imported and "numpy" not in imported


def objects_used_by(function: object) -> Iterator[object]:
    """The globals and closure values that it names, and those that its file's helpers name."""
    pending, seen = [_innermost(function)], set()
    while pending:
        if not isinstance(current := pending.pop(), FunctionType) or current in seen:
            continue
        seen.add(current)
        scope = current.__globals__
        used = [scope[name] for name in _names_in(current.__code__) if name in scope]
        used += inspect.getclosurevars(current).nonlocals.values()
        yield from used
        pending += [each for each in used if getattr(each, "__globals__", None) is scope]


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(getattr(function, "__func__", function))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _library_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    modules = [getattr(value, "__module__", None), *(c.__module__ for c in type(value).__mro__)]
    return "torch" if any(str(each).partition(".")[0] == "torch" for each in modules) else ""
