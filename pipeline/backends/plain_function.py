"""A shared library that exports a plain function, such as `int gemm(a, b, d, m, n, k, stream)`."""

import ctypes
from collections.abc import Callable, Collection
from ctypes import c_double, c_float, c_int64, c_void_p
from pathlib import Path

from pipeline.backends.base import (
    Arguments,
    Launch,
    Plan,
    declared_precision,
    require_known_activation,
)
from pipeline.backends.library import known_activations
from pipeline.backends.user_code.signature import SCALES, Argument, Prototype, parse_signature
from pipeline.errors import BuildFailed, KernelError, Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import OPERAND_ROLES, Activation, Problem, Role
from pipeline.settings import OTHER_USUAL_FUNCTION, USUAL_FUNCTION, Target

SIGNATURE = (
    "int gemm(const void* a, const void* b, void* d, int64_t m, int64_t n, int64_t k, void* stream)"
)
CBLAS_FORMATS = {"cblas_sgemm": ("fp32", "tf32"), "cblas_dgemm": ("fp64",)}
CBLAS_ROW_MAJOR, CBLAS_NO_TRANSPOSE = 101, 111  # each one's opposite is one more

# An `int` reads the low half of a 64-bit register or stack slot, so one type serves both.
SCALAR_TYPES: dict[str, Callable[[float], object]] = {
    "float": c_float,
    "double": c_double,
    "int": lambda value: c_int64(int(value)),
}
USUAL_SCALAR_TYPES = {"fp64": "double", "int32": "int"}


def read_prototypes(target: Target) -> dict[str, Prototype]:
    path = Path(str(target.file))
    if ".so" in path.suffixes or not path.is_file():
        return {}
    return Prototype.all_in(path.read_text(errors="replace"))


def meant_function(target: Target, defined: Collection[str]) -> str:
    """The one that was named, or else gemm, matmul or the only one."""
    if target.function != USUAL_FUNCTION or USUAL_FUNCTION in defined:
        return target.function
    if OTHER_USUAL_FUNCTION in defined:
        return OTHER_USUAL_FUNCTION
    return next(iter(defined)) if len(defined) == 1 else USUAL_FUNCTION


class PlainFunctionBackend:
    capturable = False
    version = ""

    def __init__(self, library: ctypes.CDLL, target: Target) -> None:
        self._library, self._target = library, target
        self.activations = known_activations(library)
        self._arguments = parse_signature(target.signature)
        self._words = [each.word for each in self._arguments]
        self._precision = declared_precision(self._text("gemm_declared_precision"))
        self._prototypes = read_prototypes(target)
        self._functions = [target.function]
        if target.function == USUAL_FUNCTION:
            self._functions = self._text("gemm_variant_names").split() or self._usual_functions()
        for name in self._functions:
            if not hasattr(library, name):
                others = [each for each in self._prototypes if hasattr(library, each)]
                choices = f" ({', '.join(others)})" if others else ""
                raise BuildFailed(
                    f"it exports no function named {name}; FILE:NAME picks another{choices}. In "
                    f'C++, CUDA and HIP write extern "C" before it: {SIGNATURE}'
                )

    def _usual_functions(self) -> list[str]:
        cblas = [name for name in CBLAS_FORMATS if hasattr(self._library, name)]
        if cblas and "order" in self._words:
            return cblas
        candidates = {USUAL_FUNCTION, OTHER_USUAL_FUNCTION, *self._prototypes}
        exported = [name for name in candidates if hasattr(self._library, name)]
        return [meant_function(self._target, exported)]

    def _text(self, name: str) -> str:
        if not hasattr(self._library, name):
            return ""
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        return str((function() or b"").decode())

    def variants(self, problem: Problem) -> list[str]:
        require_known_activation(self, problem)
        tensors, words = problem.tensors, self._words
        known = (*OPERAND_ROLES, Role.C) if "beta" in words else OPERAND_ROLES
        lacks = {role.key: role not in known and role.key not in words for role in tensors} | {
            "alpha": problem.alpha != 1 and "alpha" not in words,
            "an activation": problem.activation not in (Activation.IDENTITY, Activation.SWIGLU),
            "padding": any(
                tensors[r].is_padded and f"ld{r.key}" not in words for r in OPERAND_ROLES
            ),
            "a column-major output": problem.d.column_major and "order" not in words,
        }
        if missing := [name for name, is_lacking in lacks.items() if is_lacking]:
            raise Unsupported(
                f"a plain gemm() cannot be given {', '.join(missing)}: signature= can add alpha, "
                "beta, scales and leading dimensions, and kernels/abi.h has the rest"
            )
        if problem.beta and problem.c.format != problem.d.format:
            raise Unsupported("it adds to D in place, so C must have D's format")
        if problem.beta and problem.activation is Activation.SWIGLU:
            raise Unsupported("it adds to D in place, and with swiglu C is twice as wide")
        formats = {problem.a.format, problem.b.format, problem.d.format}
        fitting = [
            name for name in self._functions if formats <= {*CBLAS_FORMATS.get(name, formats)}
        ]
        if not fitting:
            dtypes = " or ".join(f"dtype={CBLAS_FORMATS[name][0]}" for name in self._functions)
            raise Unsupported(f"{' or '.join(self._functions)} needs {dtypes}")
        return fitting

    def plan(self, problem: Problem, variant: str) -> Plan:
        if variant not in (known := self.variants(problem)):
            raise Unsupported(f"it has no variant {variant}, only {', '.join(known)}")
        function, prototype = getattr(self._library, variant), self._prototypes.get(variant)
        # What a `void` function leaves in the register means nothing.
        has_status = not self._target.signature
        if prototype and (prototype.returns_status or prototype.result == "void"):
            has_status = prototype.returns_status
        values = _sizes(problem) | {
            each.word: self._scalar(problem, each, at, prototype)
            for at, each in enumerate(self._arguments)
            if each.word in ("alpha", "beta")
        }

        def bind(arguments: Arguments) -> Launch:
            calls = []
            for batch in range(problem.batch):
                given = values | _pointers(problem, arguments, batch)
                calls.append([given[word] for word in self._words])

            def launch() -> None:
                for call in calls:
                    if (status := function(*call)) and has_status:
                        raise KernelError(f"{variant}() returned {status}, not 0")

            return launch

        # CBLAS promises not to read C when beta is 0, and is held to that.
        reads_d = bool(problem.beta) or ("beta" in self._words and "order" not in self._words)
        return Plan(self._precision(problem), bind, updates_output=reads_d)

    def _scalar(
        self, problem: Problem, argument: Argument, position: int, prototype: Prototype | None
    ) -> object:
        c_type = argument.c_type or (prototype and prototype.scalar_type(position))
        c_type = c_type or USUAL_SCALAR_TYPES.get(problem.accumulator, "float")
        return SCALAR_TYPES[c_type](getattr(problem, argument.word))


def _sizes(problem: Problem) -> dict[str, object]:
    order = problem.d.column_major
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "order": CBLAS_ROW_MAJOR + order}
    sizes["group"] = problem.scaling(Role.B).depth or problem.k
    for name, operand in (("a", problem.a), ("b", problem.b), ("d", problem.d)):
        sizes[f"ld{name}"] = operand.ld
        sizes[f"trans_{name}"] = CBLAS_NO_TRANSPOSE + (operand.column_major != order)
    return {word: c_int64(size) for word, size in sizes.items()}


def _pointers(problem: Problem, arguments: Arguments, batch: int) -> dict[str, object]:
    pointers: dict[str, object] = {"stream": c_void_p(arguments.stream)}
    pointers |= dict.fromkeys(SCALES, c_void_p())
    for role, tensor in problem.tensors.items():
        offset_bytes = batch * tensor.strides[0] * FORMATS[tensor.format].bits // 8
        pointers[role.key] = c_void_p(arguments.data[role] + offset_bytes)
    return pointers
