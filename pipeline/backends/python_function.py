"""A Python function `gemm(a, b, d, ...)` as a backend."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pipeline.backends.base import Arguments, Launch, Plan
from pipeline.backends.views import Wrap, as_numpy, unpack_e2m1, view_of
from pipeline.errors import Unsupported
from pipeline.problem import OPERAND_ROLES, Activation, Precision, Problem, Role

ONLY_VARIANT = "default"


def keyword_roles(problem: Problem) -> dict[str, Role]:
    """An operand's only scale is `scale_a` or `scale_b`, whatever it covers."""
    keywords = {role.key: role for role in problem.tensors if role not in OPERAND_ROLES}
    for name in ("scale_a", "scale_b"):
        if name not in keywords and f"tensor_{name}" in keywords:
            keywords[name] = keywords.pop(f"tensor_{name}")
    return keywords


@dataclass
class PythonBackend:
    function: Callable[..., object]
    wrap: Wrap
    names: Sequence[str] = ()  # of its variants
    precision: Callable[[Problem], Precision] = lambda each: Precision.default(each.accumulator)
    prepare: Callable[[Problem], object] = lambda problem: None  # may compile, or refuse
    version: str = ""
    capturable: bool = False

    def variants(self, problem: Problem) -> list[str]:
        self._scalars(problem, ONLY_VARIANT)
        self.prepare(problem)
        return list(self.names) or [ONLY_VARIANT]

    def plan(self, problem: Problem, variant: str) -> Plan:
        if variant not in (known := self.variants(problem)):
            raise Unsupported(f"it has no variant {variant}, only {', '.join(known)}")
        scalars, keywords = self._scalars(problem, variant), keyword_roles(problem)
        function = self.function
        if self.wrap is as_numpy and "e2m1" in (problem.a.format, problem.b.format):
            function = partial(_with_unpacked, function, problem)

        def bind(arguments: Arguments) -> Launch:
            def array(role: Role) -> Any:
                return self.wrap(view_of(problem, role, arguments.data[role]))

            tensors = {name: array(role) for name, role in keywords.items()}
            return partial(function, *map(array, OPERAND_ROLES), **tensors, **scalars)

        return Plan(self.precision(problem), bind)

    def _scalars(self, problem: Problem, variant: str) -> dict[str, object]:
        """The keywords other than tensors to pass. Refuses what the function cannot be told."""
        parameters = list(inspect.signature(self.function).parameters.values())[
            len(OPERAND_ROLES) :
        ]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = {each.name for each in parameters}
        scalars: dict[str, tuple[object, bool]] = {  # the value, and whether it matters
            "alpha": (problem.alpha, problem.alpha != 1),
            "beta": (problem.beta, problem.beta != 0),
            "activation": (
                problem.activation.name.lower(),
                problem.activation is not Activation.IDENTITY,
            ),
            "variant": (variant, bool(self.names)),
            "problem": (problem, False),
        }
        mattering = [name for name, (_, matters) in scalars.items() if matters]
        # A function that takes part of an epilogue may have the rest built in; the check will tell.
        needed = [*keyword_roles(problem), *([] if named - {"variant"} else mattering)]
        if not takes_any and (missing := [name for name in needed if name not in named]):
            raise Unsupported(f"its function takes no keyword {', '.join(missing)}")
        return {
            name: value
            for name, (value, matters) in scalars.items()
            if name in named or (matters and takes_any)
        }


def _with_unpacked(
    function: Callable[..., object], problem: Problem, a: Any, b: Any, d: Any, /, **keywords: Any
) -> None:
    if problem.a.format == "e2m1":
        a = unpack_e2m1(a, problem.a.column_major, (problem.m, problem.k))
    if problem.b.format == "e2m1":
        b = unpack_e2m1(b, problem.b.column_major, (problem.k, problem.n))
    function(a, b, d, **keywords)
