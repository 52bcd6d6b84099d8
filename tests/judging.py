"""Putting a Python kernel through the judge's input sets in this process, in milliseconds."""

import runpy
from pathlib import Path

import numpy as np

from pipeline.backends.base import Arguments
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import as_numpy
from pipeline.numerics.check import check
from pipeline.numerics.edges.reach import Floor, reach_for
from pipeline.numerics.edges.sets import edge_sets
from pipeline.numerics.exact_sets import TWIN_SETS, exact_set, room_for, set_names
from pipeline.numerics.reference import cpu_reference
from pipeline.numerics.storage import POISON, Stored
from pipeline.numerics.timed_set import timed_set
from pipeline.presets import BuiltInPresets
from pipeline.problem import Case, Dtype, Precision, Request, make_problem

DTYPES = BuiltInPresets().choices("dtype")


def case_of(dtype, shape, init="normal", seed=0, **options):
    """`options` are fields of Dtype or of Request."""
    fields = BuiltInPresets().group_file("dtype", dtype)
    fields |= {key: options.pop(key) for key in fields.keys() & options.keys()}
    request = Request(*map(int, shape.split("x")), **options)
    return Case(make_problem(request, Dtype(**fields)), init, seed)


def precision_of(case, declared=""):
    return Precision.default(case.problem.accumulator).lowered(declared)


def edges_of(case, declared=""):
    return edge_sets(case, reach_for(case.problem, precision_of(case, declared), Floor()))


def all_sets(case, declared=""):
    room = room_for(case.problem, precision_of(case, declared))
    names = [name for name in set_names(case.problem, room) if name not in TWIN_SETS]
    yield from (exact_set(name, case, room) for name in names)
    yield from edges_of(case, declared)
    yield timed_set(case)


def first_fault(kernel, case, declared="", sets=all_sets):
    """The reason why it is wrong, or None."""
    reasons = (each.reason for each in findings(kernel, case, declared, sets))
    return next(filter(None, reasons), None)


def findings(kernel, case, declared="", sets=all_sets):
    problem = case.problem
    plan = PythonBackend(kernel, as_numpy).plan(problem, "default")
    for inputs in sets(case, declared):
        memory = {role: stored.packed.copy() for role, stored in inputs.stored.items()}
        for role, tensor in problem.outputs.items():
            memory[role] = np.full(tensor.stored_bytes, POISON, np.uint8)
        addresses = {role: array.ctypes.data for role, array in memory.items()}
        with np.errstate(all="ignore"):
            plan.bind(Arguments(addresses, 0, 0))()
        outputs = {
            role: Stored.of_bytes(each, memory[role]) for role, each in problem.outputs.items()
        }
        yield check(inputs, precision_of(case, declared), outputs, cpu_reference)


def load_kernels(name):
    return runpy.run_path(str(Path(__file__).parent / "kernels" / f"{name}.py"))
