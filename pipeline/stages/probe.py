"""A probe's way through generate, run and validate."""

import uuid
from pathlib import Path
from typing import Any

from pipeline import probes
from pipeline.engine.environment import environment
from pipeline.engine.process.runner import WorkerLost
from pipeline.engine.process.supervisor import Worker
from pipeline.engine.session import Session
from pipeline.errors import KernelError, UsageError
from pipeline.identity import short_hash
from pipeline.probes import ProbeSettings
from pipeline.records.folder import CaseFolder, adapter
from pipeline.records.results import RESULTS_FILE, ProbeResult, write_results
from pipeline.records.runs import Run, now
from pipeline.reporting.rows import where_measured
from pipeline.settings import Settings


def probe_settings(settings: Settings) -> ProbeSettings:
    typed: ProbeSettings = adapter(ProbeSettings).validate_python(settings.probe)
    return typed


def needs_device(settings: Settings) -> bool:
    return probes.needs_device(probe_settings(settings))


def generate_probe(settings: Settings, folder: CaseFolder, worker: Worker | None) -> None:
    folder.path.mkdir(parents=True, exist_ok=True)
    probes.generate(probe_settings(settings), worker.info if worker else None, folder.path)


def run_probe(settings: Settings, folder: CaseFolder, worker: Worker | None) -> None:
    (folder.path / RESULTS_FILE).unlink(missing_ok=True)
    device = worker.info if worker else None
    if worker:
        try:
            worker.call(_record, probe_settings(settings), folder.path, settings.timeout_s)
        except WorkerLost as lost:
            raise UsageError(f"The probe could not run: {lost}") from lost
    folder.write_run(
        Run(
            id=uuid.uuid4().hex,
            measured_at=now(),
            fingerprint="",  # a probe takes seconds, so it always runs again
            device=device,
            environment=environment(device),
        )
    )


def _record(session: Session, settings: ProbeSettings, folder: Path, limit_s: float) -> None:
    session.board.post("", "probing", limit_s)
    try:
        probes.run(settings, session.device, folder)
    except (KernelError, MemoryError) as error:
        raise UsageError(f"The probe could not run: {error}") from error


def validate_probe(settings: Settings, folder: CaseFolder, run: Run) -> None:
    def row(**fields: Any) -> ProbeResult:
        inside = folder.path.relative_to(folder.out)
        artifacts = {name: str(inside / at) for name, at in fields.pop("artifacts", {}).items()}
        identity = short_hash([run.id, fields.get("instruction")])
        given: dict[str, Any] = {"id": identity, "backend": "probe", "artifacts": artifacts}
        return ProbeResult(**(where_measured(settings, run) | given | fields))

    write_results(folder.path, probes.validate(probe_settings(settings), folder.path, row))
