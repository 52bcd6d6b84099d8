"""Refusing, before anything is written, jobs that a stage could not finish."""

from pipeline.engine.preflight import check_device, check_host_memory, device_request
from pipeline.engine.process.supervisor import Worker, Workers
from pipeline.settings import Job, Settings


def worker_for(settings: Settings, workers: Workers) -> Worker | None:
    """None for a probe that needs no device."""
    if settings.probe:
        from pipeline.stages.probe import needs_device

        if not needs_device(settings):
            return None
    return workers.get(device_request(settings))


def check_jobs(jobs: list[Job], stage: str, workers: Workers) -> None:
    """Raises UsageError for whatever can be foreseen."""
    for job in jobs:
        if stage == "generate":
            check_host_memory(job, running=False)
        elif stage in ("run", "all") and (worker := worker_for(job.settings, workers)):
            check_device(job, worker)
