"""The one command that repeats a failure by itself."""

import re
import shlex

import yaml

from pipeline import CONF
from pipeline.problem import Dtype, Request, make_problem
from pipeline.problem.dtypes import usual_c_format
from pipeline.records.cases import case_fields
from pipeline.settings import USUAL_FUNCTION, BackendSpec, Job, PlannedCase

_FOR_KERNEL_FILES = re.compile(r"\+*(precision|compile)\b")  # refused without a kernel=


def quoted(text: str) -> str:
    """As the value of an override. Backslashes only escape where they come before a quote."""
    is_plain = re.fullmatch(r"([A-Za-z_/]|\d+x)[\w./:+-]*", text, re.ASCII)
    if is_plain and text.lower() not in ("null", "true", "false", "inf", "nan"):
        return text
    escaped = re.sub(r"(\\*)('|$)", lambda found: 2 * found[1] + "\\'" * len(found[2]), text)
    return "'" + escaped.replace("${", "\\${") + "'"


def command_line(overrides: list[str], multirun: bool = False) -> str:
    return shlex.join(["python", "-m", "pipeline", *(["-m"] if multirun else []), *overrides])


def reproduce_command(
    job: Job, planned: PlannedCase, spec: BackendSpec, variant: str | None
) -> str:
    settings, problem, fields = job.settings, planned.case.problem, case_fields(planned)
    words = [f"hw={settings.hw.name}", *[f"device={settings.device}"] * bool(settings.device)]
    target = next(iter(spec.targets.values()))
    words += [each for each in job.overrides if target.file or not _FOR_KERNEL_FILES.match(each)]

    # The user's own dtype is spelled out, so that the command needs no --config-dir.
    preset_file = CONF / "dtype" / f"{problem.dtype}.yaml"
    preset = yaml.safe_load(preset_file.read_bytes()) if preset_file.exists() else {}
    dtype = f"dtype={problem.dtype}" if preset else f"dtype.name={quoted(problem.dtype)}"
    words += [dtype, f"shape={problem.m}x{problem.n}x{problem.k}"]
    formats = fields["formats"]
    preset["c"] = preset.get("c") or usual_c_format(formats["d"])
    words += [f"dtype.{key}={value}" for key, value in formats.items() if preset.get(key) != value]

    sizes = (problem.m, problem.n, problem.k)
    request = Request(*sizes, layout=problem.layout, out_layout=fields["out_layout"])
    tight = make_problem(request, Dtype(problem.dtype, **formats))
    usual = {"batch": 1, "out_layout": "n", "epilogue": "none", "alpha": 1, "beta": 0}
    usual |= {f"ld{name}": getattr(tight, name).ld for name in "abcd"}
    words += [f"layout={problem.layout}", f"init={planned.case.init}", f"seed={planned.case.seed}"]
    words += [f"{key}={fields[key]}" for key, value in usual.items() if fields[key] != value]
    words += [f"stride_{name}={stride}" for name, stride in fields["batch_strides"].items()]
    if problem.groups:
        words.append(f"groups=[{','.join(map(str, problem.groups))}]")
    if settings.inputs:
        words.append(f"inputs={quoted(settings.inputs)}")

    if target.file:
        function = f":{target.function}" * (target.function != USUAL_FUNCTION)
        words.append(f"kernel={quoted(target.file + function)}")
    else:
        words.append(f"backend={spec.name}")
    if variant and variant not in ("default", target.function):
        words.append(f"variant={quoted(variant)}")
    return command_line([*words, "tracking=off"])
