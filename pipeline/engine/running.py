"""The engine's door: one case, to its end. A kernel that fails costs its own row and no other."""

import uuid
from contextlib import suppress
from dataclasses import replace

from pipeline.engine.checking.advice import find_advice, is_worth_guessing
from pipeline.engine.checking.signature_advice import signature_doubt
from pipeline.engine.environment import environment
from pipeline.engine.measuring import measure_case
from pipeline.engine.process.runner import Runner, WorkerLost
from pipeline.engine.profiling.attach import attach_profiles
from pipeline.engine.session import Session
from pipeline.engine.task import CaseTask
from pipeline.errors import MachineFault
from pipeline.numerics.case_inputs import timed_inputs
from pipeline.records.results import Status
from pipeline.records.runs import STAND_IN_SUFFIX, Measurement, Run, now


def run_task(task: CaseTask, runner: Runner, fingerprint: str = "") -> Run:
    """Raises MachineFault where the case cannot be finished through no fault of a kernel."""
    task = replace(task, finished=[replace(each) for each in task.finished])
    if reason := task.case.problem.why_undefined:
        measurements, quantization_error = _stop_the_rest(task, "unsupported", reason), None
    else:
        measurements, quantization_error = _measure(task, runner)
    order = [spec.name for spec in task.settings.backends]
    measurements.sort(key=lambda each: order.index(each.backend))
    if task.settings.profile:
        attach_profiles(task, measurements, runner.info)
    return Run(
        id=uuid.uuid4().hex,
        measured_at=now(),
        fingerprint=fingerprint,
        device=runner.info,
        environment=environment(runner.info),
        measurements=measurements,
        quantization_error=quantization_error,
    )


def _measure(task: CaseTask, runner: Runner) -> tuple[list[Measurement], float | None]:
    """Starts again without each kernel that fails, until those that are left finish."""
    forgiven: set[str] = set()
    while True:
        try:
            answer, quantization_error = runner.call(_measure_in_session, task)
        except MachineFault:
            runner.stop()  # it may hold what earlier cases left
            if "" in forgiven:
                raise
            forgiven.add("")
            continue
        except WorkerLost as lost:
            # An earlier case's kernel may have damaged the worker, or the blow came from outside.
            if (lost.may_be_machines or not lost.backend) and lost.backend not in forgiven:
                forgiven.add(lost.backend)
                continue
            if not lost.backend:
                task.finished.extend(_culprits(task, lost, runner))
                continue
            answer, quantization_error = _lost_backend(task, lost), None
        if not isinstance(answer, Measurement):
            earlier = {each.key for each in task.finished}
            ran_again = [_advise(task, each, runner) for each in answer if each.key not in earlier]
            if any(ran_again):
                runner.stop()
            return answer, quantization_error
        _advise(task, answer, runner)
        runner.stop()
        task.finished.append(answer)


def _lost_backend(task: CaseTask, lost: WorkerLost) -> Measurement:
    """Raises MachineFault. Only a user's kernel may itself have taken all the memory."""
    name = lost.backend.removesuffix(STAND_IN_SUFFIX)
    if lost.may_be_machines and not any(
        e.spec.is_users for e in task.backends if e.spec.name == name
    ):
        raise MachineFault(f"{name}: {lost.reason}")
    record = Measurement(backend=name, stopped=lost.status, reason=lost.reason)
    record.stand_in, record.may_be_machines = name != lost.backend, lost.may_be_machines
    return record


def _culprits(task: CaseTask, lost: WorkerLost, runner: Runner) -> list[Measurement]:
    """The worker died twice in its own work. Raises MachineFault unless some kernel causes that."""
    done = {each.backend for each in task.finished}
    running = [] if lost.may_be_machines else [e for e in task.backends if e.spec.name not in done]
    everyone, culprits = _stop_the_rest(task, "unsupported", ""), []
    for name in (each.spec.name for each in running):
        others = [each for each in everyone if each.backend != name]
        try:
            runner.call(_measure_in_session, replace(task, finished=others, keep_outputs=None))
        except WorkerLost as again:
            if not again.may_be_machines:
                culprits.append(
                    Measurement(backend=name, stopped=again.status, reason=again.reason)
                )
        runner.stop()
    fails_anyone = len(culprits) == len(running) and not all(e.spec.is_users for e in running)
    if fails_anyone or not culprits:
        raise MachineFault(lost.reason)
    return culprits


def _advise(task: CaseTask, record: Measurement, runner: Runner) -> bool:
    """Adds the likely cause to a user's failure. Returns whether its kernel ran again for that."""
    built = next((each for each in task.backends if each.spec.name == record.backend), None)
    if not (built and built.spec.is_users and is_worth_guessing(record)):
        return False
    doubt, advice = signature_doubt(built), None
    if is_guessed := not (doubt and doubt.is_seen_in_source):
        with suppress(WorkerLost, MachineFault):
            advice = runner.call(find_advice, task, built, record)
    went_astray = record.stopped == "crashed" or "never written" in str(record.reason)
    if doubt and not advice and (doubt.is_seen_in_source or went_astray):
        advice = doubt.advice
    record.remarks += [advice] if advice else []
    return is_guessed


def _measure_in_session(
    session: Session, task: CaseTask
) -> tuple[list[Measurement] | Measurement, float | None]:
    timed = timed_inputs(task.case, task.settings.inputs, task.saved_inputs)
    return measure_case(session, task, timed), timed.quantization_error


def _stop_the_rest(task: CaseTask, status: Status, reason: str) -> list[Measurement]:
    done = {each.backend for each in task.finished}
    rest = [each.spec.name for each in task.backends if each.spec.name not in done]
    return task.finished + [Measurement(backend=n, stopped=status, reason=reason) for n in rest]
