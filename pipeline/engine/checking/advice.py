"""What a user's kernel that failed would pass under: another layout, dtype or precision.

Each guess is tried for real, through all the checks, so advice that is given holds.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.backends.loading import BuiltBackend
from pipeline.backends.user_code.signature import AS_LINEAR
from pipeline.engine.checking.judge import OUTLIVED, Judge
from pipeline.engine.checking.screening import faults
from pipeline.engine.execution.blame import Retired, attempt
from pipeline.engine.execution.buffers import Buffers, slot_bytes
from pipeline.engine.execution.contender import Contender, LoadedCase
from pipeline.engine.session import Session
from pipeline.engine.task import CaseTask, options_for
from pipeline.engine.timing.timer import Timer
from pipeline.engine.timing.turns import UNTIMED_SLOTS
from pipeline.errors import BuildFailed, KernelError, Unsupported
from pipeline.numerics.case_inputs import timed_inputs
from pipeline.numerics.exact_sets import BASIC_SETS, SPREAD_SETS, TWIN_SETS
from pipeline.numerics.input_set import TIMED, InputSet
from pipeline.numerics.timed_set import timed_set
from pipeline.presets import BuiltInPresets
from pipeline.problem import Case, Dtype, Problem, Request, make_problem
from pipeline.problem.precision import likely_declarations
from pipeline.records.cases import group_options
from pipeline.records.runs import Measurement

GUESSING_S = 5
CONTROLS = 3  # runs without the guess, which must all fail before a pass is put down to it
SMALL_ERROR = 0.05  # relative to the norm of the product
LARGE_SHARE = 0.25  # of the elements
FLUSHING = "flush_subnormals"
RANGE_WORDS = [FLUSHING, "saturate", "overflow"]  # all that can excuse a fault at a range's ends

# The likeliest first: a dtype with its output format, and a layout with the output's.
OTHER_DTYPES = (
    *(("fp32", "fp32"), ("fp16", "fp16"), ("bf16", "bf16")),
    *(("bf16", "fp32"), ("fp16", "fp32"), ("fp64", "fp64")),
)
USUAL_LAYOUTS = (("nt", "n"), ("nn", "n"), ("tt", "t"))
RARE_LAYOUTS = (("tn", "n"), ("tt", "n"), ("nt", "t"), ("nn", "t"), ("tn", "t"))


@dataclass(frozen=True)
class _Guess:
    case: Case
    precision: str
    advice: str
    signature: tuple[str, ...] = ()  # in place of the kernel's own


def is_worth_guessing(record: Measurement) -> bool:
    has_failed = record.stopped in ("wrong", "crashed") and not record.may_be_machines
    return has_failed and record.finding != OUTLIVED


def find_advice(
    session: Session, task: CaseTask, built: BuiltBackend, record: Measurement
) -> str | None:
    deadline = time.monotonic() + GUESSING_S
    timed: InputSet | None = None
    for guess in _guesses(task.case, built, record):
        if time.monotonic() > deadline:
            break
        if guess.case is task.case:
            inputs = timed = timed or timed_inputs(
                task.case, task.settings.inputs, task.saved_inputs
            )
        else:
            inputs = timed_set(guess.case)
        passes = partial(_passes, session, task, built, record.variant, timed=inputs)
        try:
            if passes(guess):
                as_declared = replace(guess, precision=built.target.precision)
                if guess != as_declared and any(passes(as_declared) for _ in range(CONTROLS)):
                    return "The fault comes and goes: it passed when it was run again."
                return guess.advice
        except (Retired, Unsupported):
            continue
        except (BuildFailed, KernelError, MemoryError):
            break
    return None


def _guesses(case: Case, built: BuiltBackend, record: Measurement) -> Iterator[_Guess]:
    finding, declared = record.finding, built.target.precision
    failure = finding and finding.failure
    is_first_set = bool(failure and failure.input_set == "signs")
    if finding and failure:
        is_small = (finding.relative_error or 0) < SMALL_ERROR
        if failure.input_set not in (*BASIC_SETS, *TWIN_SETS, *SPREAD_SETS, TIMED):
            yield from _lower_precisions(case, declared, RANGE_WORDS)
        elif is_small or failure.input_set in BASIC_SETS[1:]:
            yield from _lower_precisions(
                case,
                declared,
                [w for w in likely_declarations(case.problem) if w not in RANGE_WORDS],
            )
    if not failure or (is_first_set and failure.count >= LARGE_SHARE * failure.total):
        if not (built.library or built.target.signature):
            advice = f"It takes B as [N,K], as F.linear does: try signature={AS_LINEAR}."
            yield _Guess(case, declared, advice, (AS_LINEAR,))
        for problem, keys in _other_problems(case.problem, built.library is not None):
            other = Case(problem, case.init, case.seed)
            yield _Guess(other, declared, f"It is right for another problem: try {keys}.")


def _lower_precisions(case: Case, declared: str, likely: list[str]) -> Iterator[_Guess]:
    """A kernel that loses bits may flush subnormals too, which the later input sets would show."""
    for words in (each for word in likely for each in ([word], [word, FLUSHING])):
        words = list(dict.fromkeys([*declared.replace(",", " ").split(), *words]))
        value = f"[{','.join(words)}]" if words[1:] else words[0]
        advice = f"It passes with precision={value}. Declare that if the loss is intended."
        if words[-1] == FLUSHING:  # it leaves subnormals out of the exact sets, so it proves less
            advice += " It is for taking subnormals as zero, and may hide misreading them."
        yield _Guess(case, " ".join(words), advice)


def _other_problems(problem: Problem, is_compiled: bool) -> Iterator[tuple[Problem, str]]:
    """Each with the options that ask for it."""
    a, b, c, d = problem.a, problem.b, problem.c, problem.d
    if any(tensor.is_padded for tensor in problem.tensors.values() if tensor.format == a.format):
        return
    formats: dict[str, Any] = {"a": a.format, "b": b.format, "c": c.format, "d": d.format}
    formats |= {"scale_a": a.scaling, "scale_b": b.scaling, "scale_rule": problem.scale_rule}
    formats |= group_options(problem)
    dtypes = {"": Dtype(problem.dtype, accumulator=problem.accumulator, **formats)}
    for name, output in OTHER_DTYPES:
        if (name, name, output) != (a.format, b.format, d.format):
            keys = f"dtype={name}" + ("" if output == name else f" dtype.d={output}")
            dtypes[keys] = Dtype(**BuiltInPresets().group_file("dtype", name) | {"d": output})
    own = problem.layout, "nt"[d.column_major]
    usual = list(dict.fromkeys([own, *USUAL_LAYOUTS]))
    rare = [each for each in RARE_LAYOUTS if each != own]
    request = Request(problem.m, problem.n, problem.k, problem.batch, problem.groups)
    request = replace(request, epilogue=problem.epilogue, alpha=problem.alpha, beta=problem.beta)
    pairs = [*itertools.product(dtypes, usual), *itertools.product(dtypes, rare)]
    if not is_compiled:  # its arrays carry their types and strides, so it seldom mistakes both
        pairs = [
            (keys, each) for keys, each in pairs if each == own or (not keys and each in usual)
        ]
    for keys, (layout, out_layout) in pairs:
        words = [keys] if keys else []
        words += [f"layout={layout}"] if layout != own[0] else []
        words += [f"out_layout={out_layout}"] if out_layout != own[1] else []
        if words:
            other = replace(request, layout=layout, out_layout=out_layout)
            yield make_problem(other, dtypes[keys]), " ".join(words)


def _passes(
    session: Session,
    task: CaseTask,
    built: BuiltBackend,
    variant: str | None,
    guess: _Guess,
    timed: InputSet,
) -> bool:
    settings, device, problem = task.settings, session.device, guess.case.problem
    if 2 * UNTIMED_SLOTS * sum(slot_bytes(problem)) > device.free_bytes():
        raise MemoryError
    if guess.signature:
        built = replace(built, target=replace(built.target, signature=list(guess.signature)))
    record = Measurement(backend=built.spec.name)
    with attempt(session.board, record, "loading", settings.timeout_s):
        backend, scope = session.backend(built, options_for(built.spec, settings))
        known = backend.variants(problem)
    judge = Judge(session.reference(settings.reference), None, None)
    judge.late_writer_wait_s = 0
    with closing(Buffers(device, problem, UNTIMED_SLOTS, UNTIMED_SLOTS)) as buffers:
        loaded = LoadedCase(guess.case, timed, buffers)
        contender = Contender(record, backend, loaded, session.board, settings.timeout_s, True)
        contender.declared, contender.surrounded = guess.precision, scope.entered
        contender.use(variant if variant in known else known[0])
        if any(faults([contender], judge)):
            return False
        with suppress(Retired):
            Timer(settings.timing, judge, "").repeat_untimed([contender])
        return contender.is_running
