"""A Python function as a backend: `gemm(a, b, d, ...)`, or `d = matmul(a, b, ...)`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pipeline.backends.base import PREPARED_ROLES, Arguments, Launch, Plan
from pipeline.backends.user_code.inspection import parameters_of, takes_any_keyword
from pipeline.backends.user_code.returned import ReturnedResult
from pipeline.backends.views import View, Wrap, as_numpy, unpack_4_bits, view_of
from pipeline.devices.base import Device
from pipeline.errors import Unsupported, WrongOutput
from pipeline.formats import FORMATS
from pipeline.problem import OPERAND_ROLES, Activation, Operand, Precision, Problem, Role

ONLY_VARIANT = "default"
SCALAR_KEYWORDS = ("alpha", "beta", "activation", "variant", "problem")
TENSOR_KEYWORDS = tuple(role.key for role in Role if role not in OPERAND_ROLES)
PREPARED_KEYWORDS = tuple(role.key for role in PREPARED_ROLES)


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
    prepare_weights: Callable[..., object] | None = None  # the untimed step
    returns_on: Device | None = None  # set for a function that returns its result
    keywords: Mapping[str, object] = field(default_factory=dict)  # given to every call
    transposes_b: bool = False  # B and its scales come as [N,K]
    route: Callable[[Problem], str | None] = lambda problem: None  # how it goes about one
    activations = frozenset(Activation)  # its arrays carry their shapes

    def variants(self, problem: Problem) -> list[str]:
        self._scalars(problem, ONLY_VARIANT)
        self.prepare(problem)
        if self.transposes_b and self.wrap is as_numpy and _has_4_bits(problem.b):
            raise Unsupported("signature=linear with 4-bit weights needs arrays=torch")
        return list(self.names) or [ONLY_VARIANT]

    def plan(self, problem: Problem, variant: str) -> Plan:
        if variant not in (known := self.variants(problem)):
            raise Unsupported(f"it has no variant {variant}, only {', '.join(known)}")
        scalars, keywords = self._scalars(problem, variant), keyword_roles(problem)
        conversions: set[str] = set()

        def bind(arguments: Arguments) -> Launch:
            views, prepared = _views(problem, arguments), arguments.prepared or {}
            wanted = {"a": Role.A, "b": Role.B} | keywords
            tensors = {name: self._array(views, role) for name, role in wanted.items()} | prepared
            operands = [tensors.pop("a"), tensors.pop("b")]
            function = self.function
            if self.wrap is as_numpy and any(map(_has_4_bits, (problem.a, problem.b))):
                function = partial(_with_unpacked, function, problem, "b" in prepared)
            output = views.pop(Role.D)
            if self.returns_on is None:
                return partial(function, *operands, self.wrap(output), **tensors, **scalars)
            call = partial(function, *operands, **tensors, **scalars)
            return ReturnedResult(call, output, [*views.values()], self.returns_on, conversions)

        def route(arguments: Arguments) -> str | None:
            if not conversions:
                return self.route(problem)
            return f"returns {', '.join(conversions)}, converted to {problem.d.format} in its time"

        prepare = self.prepare_weights and partial(self._prepared, problem, variant)
        return Plan(self.precision(problem), bind, route=route, prepare=prepare)

    def _array(self, views: dict[Role, View], role: Role) -> Any:
        array = self.wrap(views[role])
        is_like_b = role in (Role.B, Role.SCALE_B, Role.ZERO_B)
        return array.mT if self.transposes_b and is_like_b else array

    def _prepared(self, problem: Problem, variant: str, arguments: Arguments) -> dict[str, Any]:
        """What takes the place of each tensor, by the name that the function knows it by."""
        assert self.prepare_weights
        views, roles = _views(problem, arguments), {"b": Role.B} | keyword_roles(problem)
        scalars = {"problem": problem, "variant": variant, **self.keywords}
        parameters = [each.name for each in parameters_of(self.prepare_weights)]
        positional = []
        if parameters[0] not in (*PREPARED_KEYWORDS[1:], *scalars):  # it is B, by any name
            positional, parameters = ["b"], parameters[1:]
        named = [name for name in parameters if roles.get(name) in views]
        tensors = {name: self._array(views, roles[name]) for name in (*positional, *named)}
        if "b" in tensors and self.wrap is as_numpy and _has_4_bits(problem.b):
            tensors["b"] = unpack_4_bits(tensors["b"], problem.tensors[Role.B])
        names = list(tensors)
        if not names:
            return {}
        keywords = {name: scalars[name] for name in parameters if name in scalars}
        first = [tensors.pop(name) for name in positional]
        made = self.prepare_weights(*first, **tensors, **keywords)
        if made is None:
            raise WrongOutput(f"its prepare step returned None. Return the new {names[0]}")
        if len(names) > 1 and isinstance(made, tuple) and len(made) == len(names):
            return dict(zip(names, made, strict=True))
        return {names[0]: made}

    def _scalars(self, problem: Problem, variant: str) -> dict[str, object]:
        """The keywords other than tensors to pass. Refuses what the function cannot be told."""
        operands = len(OPERAND_ROLES) - (self.returns_on is not None)
        named = {each.name for each in parameters_of(self.function)[operands:]}
        takes_any = takes_any_keyword(self.function)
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
        knows_epilogue = named - {"variant", *self.keywords}
        needed = [*keyword_roles(problem), *([] if knows_epilogue else mattering)]
        if problem.activation is Activation.SWIGLU:
            # One that fills D might overrun it unless it is told. A returned result has a shape.
            needed = [name for name in needed if name != "activation"]
            needed += [] if self.returns_on or "problem" in named else ["activation"]
        if not takes_any and (missing := [name for name in needed if name not in named]):
            raise Unsupported(f"its function takes no keyword {', '.join(missing)}")
        scalars |= {name: (value, True) for name, value in self.keywords.items()}
        return {
            name: value
            for name, (value, matters) in scalars.items()
            if name in named or (matters and takes_any)
        }


def _has_4_bits(operand: Operand) -> bool:
    return FORMATS[operand.format].bits == 4


def _views(problem: Problem, arguments: Arguments) -> dict[Role, View]:
    return {
        role: view_of(problem, role, address, arguments.owner)
        for role, address in arguments.data.items()
    }


def _with_unpacked(
    function: Callable[..., object],
    problem: Problem,
    b_is_prepared: bool,
    a: Any,
    b: Any,
    /,
    *output: Any,
    **keywords: Any,
) -> object:
    if _has_4_bits(problem.a):
        a = unpack_4_bits(a, problem.tensors[Role.A])
    if _has_4_bits(problem.b) and not b_is_prepared:
        b = unpack_4_bits(b, problem.tensors[Role.B])
    return function(a, b, *output, **keywords)
