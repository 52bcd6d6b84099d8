"""A planned case as the fields of a row, and in a few words."""

from typing import Any

from pipeline.problem import Problem
from pipeline.settings import PlannedCase


def case_fields(planned: PlannedCase) -> dict[str, Any]:
    """Those of CaseRow."""
    case, problem = planned.case, planned.case.problem
    m, n, k = problem.m, problem.n, problem.k
    operands = {"a": problem.a, "b": problem.b, "c": problem.c, "d": problem.d}
    shapes = {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, problem.output_columns)}
    return {
        "case": planned.id,
        "name": planned.name,
        "m": m,
        "n": n,
        "k": k,
        "batch": problem.batch,
        "groups": problem.groups,
        "layout": problem.layout,
        "out_layout": "nt"[problem.d.column_major],
        "dtype": problem.dtype,
        "formats": {name: operand.format for name, operand in operands.items()}
        | {"scale_a": problem.a.scaling, "scale_b": problem.b.scaling}
        | {"scale_rule": problem.scale_rule, "accumulator": problem.accumulator}
        | {key: str(value).lower() for key, value in group_options(problem).items()},
        "epilogue": problem.epilogue,
        "alpha": problem.alpha,
        "beta": problem.beta,
        **{f"ld{name}": operand.ld for name, operand in operands.items()},
        "batch_strides": {
            name: operand.batch_stride
            for name, operand in operands.items()
            if operand.batch_stride != shapes[name][operand.column_major] * operand.ld
        },
        "init": _origin(planned),
        "seed": case.seed,
        "calls": planned.calls,
        "file_time_us": planned.file_time_us,
        "unexplained_share": planned.unexplained_share,
        "flops": problem.flops,
        "bytes": problem.moved_bytes,
    }


def _origin(planned: PlannedCase) -> str:
    if planned.model:
        return f"model:{planned.model}"
    digest = planned.case.inputs_digest
    return f"file:{digest}" if digest else planned.case.init


def group_options(problem: Problem) -> dict[str, Any]:
    """The fields of Dtype that only weights in groups have."""
    if not (group := problem.b.group):
        return {}
    return {"group": "row" if group == problem.k else group, "reordered": problem.b.reordered}


def describe_case(planned: PlannedCase) -> str:
    problem = planned.case.problem
    batch = f", batch {problem.batch}" if problem.batch > 1 else ""
    return f"{problem.dtype} {problem.m}x{problem.n}x{problem.k}{batch}"
