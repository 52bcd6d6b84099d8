"""A shared library that exports only `int gemm(a, b, d, m, n, k, stream)`."""

import ctypes
from ctypes import c_int64, c_void_p

from pipeline.backends.base import Arguments, Launch, Plan, declared_precision
from pipeline.errors import BuildFailed, KernelError, Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import OPERAND_ROLES, Activation, Problem
from pipeline.settings import USUAL_FUNCTION

SIGNATURE = (
    "int gemm(const void* a, const void* b, void* d, int64_t m, int64_t n, int64_t k, void* stream)"
)


class PlainFunctionBackend:
    capturable = False
    version = ""

    def __init__(self, library: ctypes.CDLL, function: str) -> None:
        self._library = library
        self._precision = declared_precision(self._text("gemm_declared_precision"))
        listed = self._text("gemm_variant_names").split() if function == USUAL_FUNCTION else []
        self._functions = listed or [function]
        for name in self._functions:
            if not hasattr(library, name):
                raise BuildFailed(
                    f'it exports no function named {name}. In C++, CUDA and HIP write extern "C" '
                    f"before it: {SIGNATURE}"
                )

    def _text(self, name: str) -> str:
        if not hasattr(self._library, name):
            return ""
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        return str((function() or b"").decode())

    def variants(self, problem: Problem) -> list[str]:
        tensors = problem.tensors
        lacks = [role.key for role in tensors if role not in OPERAND_ROLES]
        lacks += ["alpha"] * (problem.alpha != 1)
        lacks += ["an activation"] * (problem.activation is not Activation.IDENTITY)
        lacks += ["padding"] * any(tensors[role].is_padded for role in OPERAND_ROLES)
        lacks += ["a column-major output"] * problem.d.column_major
        if lacks:
            raise Unsupported(
                f"a plain gemm() cannot be given {', '.join(lacks)}: export kernels/abi.h for that"
            )
        return self._functions

    def plan(self, problem: Problem, variant: str) -> Plan:
        if variant not in self.variants(problem):
            raise Unsupported(f"it has no variant {variant}, only {', '.join(self._functions)}")
        function = getattr(self._library, variant)
        sizes = [c_int64(size) for size in (problem.m, problem.n, problem.k)]
        tensors = [problem.tensors[role] for role in OPERAND_ROLES]
        steps_bytes = [each.batch_stride * FORMATS[each.format].bits // 8 for each in tensors]

        def bind(arguments: Arguments) -> Launch:
            starts = list(
                zip((arguments.data[role] for role in OPERAND_ROLES), steps_bytes, strict=True)
            )
            calls = [
                (*(c_void_p(at + batch * step) for at, step in starts), *sizes)
                for batch in range(problem.batch)
            ]
            stream = c_void_p(arguments.stream)

            def launch() -> None:
                for call in calls:
                    if status := function(*call, stream):
                        raise KernelError(f"{variant}() returned {status}, not 0")

            return launch

        return Plan(self._precision(problem), bind)
