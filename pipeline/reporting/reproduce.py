"""The one command that repeats a failure by itself."""

import keyword
import re
import shlex

from pipeline.presets import BuiltInPresets
from pipeline.problem import Dtype, Request, make_problem
from pipeline.problem.dtypes import usual_c_format
from pipeline.records.cases import case_fields, group_options
from pipeline.records.runs import Manifest
from pipeline.settings import AS_A_MODULE, USUAL_FUNCTION, BackendSpec, Job, PlannedCase

_FOR_KERNEL_FILES = re.compile(
    r"\+*(precision|compile|signature|arrays)\b"
)  # refused without a kernel=


def quoted(text: str) -> str:
    """As the value of an override. Backslashes only escape where they come before a quote."""
    is_plain = re.fullmatch(r"([A-Za-z_/]|\d+x)[\w./:+-]*", text, re.ASCII)
    if is_plain and text.lower() not in ("null", "true", "false", "inf", "nan"):
        return text
    escaped = re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + "\\'" * len(found[2]), text)
    return "'" + escaped.replace("${", "\\${") + "'"


def command_line(program: list[str], overrides: list[str], multirun: bool = False) -> str:
    return shlex.join([*program, *(["-m"] if multirun else []), *overrides])


def command_of(manifest: Manifest) -> str:
    program = manifest.jobs[0].program if manifest.jobs else [*AS_A_MODULE]
    return manifest.call or command_line(program, manifest.overrides, manifest.multirun)


def reproduce_command(
    job: Job, planned: PlannedCase, spec: BackendSpec, variant: str | None
) -> str:
    """For the command line."""
    keys = _keys(job, planned, spec, variant)
    keys["kernel" if spec.is_users else "backend"] = _file(spec) or spec.name
    first, *rest = (f"{key}={_override(value)}" for key, value in keys.items())
    kept = [each for each in job.overrides if spec.is_users or not _FOR_KERNEL_FILES.match(each)]
    return command_line(job.program, [first, *kept, *rest, "tracking=off"])


def reproduce_call(
    keywords: dict[str, object],
    job: Job,
    planned: PlannedCase,
    spec: BackendSpec,
    variant: str | None,
) -> str:
    """For Python. `keywords` are the caller's own that no case states."""
    kept = {k: v for k, v in keywords.items() if spec.is_users or not _FOR_KERNEL_FILES.match(k)}
    keys = _keys(job, planned, spec, variant) | kept
    is_a_name = spec.kernel_name.isidentifier() and not keyword.iskeyword(spec.kernel_name)
    kernel = spec.kernel_name if is_a_name else "kernel"
    if not any(target.in_memory for target in spec.targets.values()):
        kernel = repr(_file(spec) or spec.name)
    words = [kernel, *(f"{key}={value!r}" for key, value in keys.items() if "." not in key)]
    if dotted := {key: value for key, value in keys.items() if "." in key}:
        words.append(f"**{dotted!r}")
    return f"pipeline.check({', '.join(words)})"


def _keys(
    job: Job, planned: PlannedCase, spec: BackendSpec, variant: str | None
) -> dict[str, object]:
    settings, problem, fields = job.settings, planned.case.problem, case_fields(planned)
    keys: dict[str, object] = {"hw": settings.hw.name}
    keys |= {"device": settings.device} if settings.device else {}

    # The user's own dtype is spelled out, so that the command needs no file of it.
    presets = BuiltInPresets()
    is_built_in = problem.dtype in presets.choices("dtype")
    preset = presets.group_file("dtype", problem.dtype) if is_built_in else {}
    keys["dtype" if is_built_in else "dtype.name"] = problem.dtype
    keys["shape"] = f"{problem.m}x{problem.n}x{problem.k}"
    formats = fields["formats"] | group_options(problem)
    preset["c"] = preset.get("c") or usual_c_format(formats["d"])
    keys |= {f"dtype.{key}": value for key, value in formats.items() if preset.get(key) != value}

    sizes = (problem.m, problem.n, problem.k)
    request = Request(
        *sizes, layout=problem.layout, out_layout=fields["out_layout"], epilogue=problem.epilogue
    )
    tight = make_problem(request, Dtype(problem.dtype, **formats))
    usual = {"batch": 1, "out_layout": "n", "epilogue": "none", "alpha": 1, "beta": 0}
    usual |= {f"ld{name}": getattr(tight, name).ld for name in "abcd"}
    keys |= {"layout": problem.layout, "init": planned.case.init, "seed": planned.case.seed}
    keys |= {key: fields[key] for key, value in usual.items() if fields[key] != value}
    keys |= {f"stride_{name}": stride for name, stride in fields["batch_strides"].items()}

    is_usual = variant in ("default", next(iter(spec.targets.values())).function)
    rest = {"groups": list(problem.groups), "inputs": settings.inputs, "grid": spec.grid}
    rest["variant"] = None if is_usual else variant
    return keys | {key: value for key, value in rest.items() if value}


def _file(spec: BackendSpec) -> str | None:
    target = next(iter(spec.targets.values()))
    if target.file and target.function != USUAL_FUNCTION:
        return f"{target.file}:{target.function}"
    return target.file


def _override(value: object) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_override(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_override, value))}]"
    return quoted(value) if isinstance(value, str) else str(value).lower()
