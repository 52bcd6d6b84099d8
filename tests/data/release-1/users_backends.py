"""A user's two backends, on the first release's Python interface."""

from dataclasses import replace

import numpy as np

from pipeline.backends.base import Arguments, Plan
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import as_numpy, view_of
from pipeline.errors import Unsupported
from pipeline.problem import OPERAND_ROLES, Precision


class ByHand:
    version, capturable = "by hand 1", False

    def variants(self, problem):
        return ["only"]

    def plan(self, problem, variant):
        def bind(arguments):
            again = Arguments(arguments.data, arguments.workspace, arguments.stream)
            a, b, d = (as_numpy(view_of(problem, r, again.data[r])) for r in OPERAND_ROLES)
            return lambda: np.matmul(a, b, out=d)

        return Plan(replace(Precision.default(problem.accumulator), input_bits=20), bind, 0)


def refuse_batches(problem):
    if problem.batch > 1:
        raise Unsupported("one matrix only")


def gemm(a, b, d):
    d[...] = a @ b


def load(device, options):
    if options["by_hand"]:
        return ByHand()
    return PythonBackend(gemm, as_numpy, prepare=refuse_batches, version="wrapped 1")
