"""`validate`: give each measurement its verdict, and drop the tensors of a case that passed.

`run` has already screened every variant, as the tuner must. Where it ran as a stage of its own it
also left the timed outputs on disk, and these are checked here again, from the files.
"""

import shutil
from collections.abc import Callable

from pipeline.engine.checking.judge import tensors_name
from pipeline.engine.process.runner import WorkerLost
from pipeline.engine.process.supervisor import Worker
from pipeline.engine.session import Session
from pipeline.errors import MachineFault
from pipeline.numerics.case_inputs import timed_inputs
from pipeline.numerics.check import check
from pipeline.numerics.tensor_files import load_tensors
from pipeline.problem import Case
from pipeline.records.folder import CaseFolder
from pipeline.records.runs import Finding, Run, Verdicts
from pipeline.settings import PlannedCase, Settings


def validate_case(
    settings: Settings,
    planned: PlannedCase,
    folder: CaseFolder,
    run: Run,
    worker: Callable[[], Worker],
) -> None:
    findings = [record.finding for record in run.measurements]
    if folder.outputs.exists():
        try:
            findings = worker().call(_check_files, settings, planned.case, folder, run)
        except WorkerLost as lost:
            raise MachineFault(f"its outputs could not be checked: {lost}") from lost
    folder.write_verdicts(Verdicts(run=run.id, findings=findings))
    rechecked = zip(run.measurements, findings, strict=True)
    if not any(found and found.reason and not record.stopped for record, found in rechecked):
        shutil.rmtree(folder.outputs, ignore_errors=True)
        shutil.rmtree(folder.inputs, ignore_errors=True)  # the seed gives them again


def _check_files(
    session: Session, settings: Settings, case: Case, folder: CaseFolder, run: Run
) -> list[Finding | None]:
    inputs = timed_inputs(case, settings.inputs, folder.inputs)
    findings = []
    for record in run.measurements:
        finding = record.finding
        if record.precision and not (record.stopped or record.stand_in):
            outputs = load_tensors(folder.outputs / tensors_name(record), case.problem.outputs)
            if outputs:
                reference = session.reference(settings.reference)
                finding = check(inputs, record.precision, outputs, reference)
        findings.append(finding)
    return findings
