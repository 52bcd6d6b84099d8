"""Taking a sweep's jobs through generate, run and validate, case by case, on every GPU at once."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from pipeline.devices.discovery import DeviceRequest
from pipeline.engine import preflight
from pipeline.engine.head_start import give_head_start
from pipeline.engine.lineup import Lineup, build_lineup
from pipeline.engine.process.gpu_lock import taking_turns
from pipeline.engine.process.supervisor import Worker, Workers
from pipeline.errors import MachineFault
from pipeline.files import write_text
from pipeline.records.cases import describe_case
from pipeline.records.folder import PROBE_CASE, CaseFolder
from pipeline.records.runs import Run
from pipeline.reporting.wording import counted
from pipeline.settings import Job, PlannedCase, Settings
from pipeline.stages.generate import generate_case
from pipeline.stages.preflight import worker_for
from pipeline.stages.run import changed_files, deserves_retry, is_current, require_tools, run_case
from pipeline.stages.validate import validate_case

SHOWN_FAULTS = 5


@dataclass(frozen=True)
class Task:
    device: DeviceRequest
    label: str
    folder: CaseFolder
    work: Callable[[], object]


def leaves_cores_idle(jobs: list[Job]) -> bool:
    """Whether work in the background would disturb no kernel."""
    return all(preflight.device_request(job.settings).kind != "cpu" for job in jobs)


class Execution:
    """`stage` is generate, run, validate or all."""

    def __init__(self, out: Path, stage: str, workers: Workers, console: Console) -> None:
        self._out, self._stage, self._workers, self._console = out, stage, workers, console
        self._lineups: dict[str, Lineup] = {}
        self._has_idle_cores = False
        self._faults: list[str] = []
        self._loaded: set[tuple[str, str]] = set()  # the kernels' files, and their states

    def execute(self, jobs: list[Job]) -> None:
        """Raises MachineFault at the end, if the machine has left any case unfinished."""
        self._has_idle_cores = leaves_cores_idle(jobs)
        self._execute(jobs)
        for path in changed_files(self._loaded):
            note = f"{path} changed during the run. Repeat it to judge the file as it is now."
            self._console.print(note, markup=False, highlight=False, soft_wrap=True)
        if faults := self._faults:
            lines = [f"{counted(len(faults), 'case')} could not be finished on this machine."]
            raise MachineFault("\n".join(lines + faults[:SHOWN_FAULTS]))

    def _execute(self, jobs: list[Job]) -> None:
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        label = TextColumn("{task.description}", markup=False)
        with Progress(
            *columns, label, console=self._console, transient=True, refresh_per_second=2
        ) as progress:
            bar = progress.add_task("building kernels", total=None)
            tasks = [task for job in jobs for task in self._tasks(job)]
            total = sum(len(job.cases) or 1 for job in jobs)
            progress.update(bar, total=total, completed=total - len(tasks))

            def work_through(device: DeviceRequest) -> None:
                for task in tasks:
                    if task.device == device:
                        if self._workers.closed:
                            return
                        progress.update(bar, description=task.label)
                        self._work(task)
                        progress.advance(bar)

            # CPU jobs and GPU jobs take turns, because a GPU's checks load the CPU.
            for kind in dict.fromkeys(task.device.kind for task in tasks):
                devices = {task.device for task in tasks if task.device.kind == kind}
                self._side_by_side([partial(work_through, device) for device in devices])

    def _work(self, task: Task) -> None:
        task.folder.fault.unlink(missing_ok=True)
        try:
            task.work()
        except MachineFault as fault:
            self._faults.append(cause := f"{task.label}: {fault}")
            write_text(task.folder.fault, cause)

    def _side_by_side(self, lanes: list[Callable[[], None]]) -> None:
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                done, _ = wait([pool.submit(lane) for lane in lanes], return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
            except BaseException:
                self._workers.close()
                raise

    def _tasks(self, job: Job) -> Iterator[Task]:
        settings, device = job.settings, preflight.device_request(job.settings)
        if settings.probe:
            folder = CaseFolder(self._out, PROBE_CASE, job.key)
            label = f"probe {settings.probe['name']}"
            yield Task(device, label, folder, partial(self._probe, settings, folder))
        for planned in job.cases:
            folder = CaseFolder(self._out, planned.id, job.key)
            run = folder.read_run()
            if self._stage in ("run", "all") and self._must_run(job, folder, run):
                work = partial(self._run, job, planned, folder)
            elif self._stage in ("validate", "all") and run and not folder.read_verdicts(run):
                work = partial(validate_case, settings, planned, folder, run, self._judge(settings))
            elif self._stage == "generate":
                work = partial(generate_case, settings, planned, folder)
            else:
                continue
            yield Task(device, describe_case(planned), folder, work)

    def _must_run(self, job: Job, folder: CaseFolder, run: Run | None) -> bool:
        lineup = self._lineup(job)
        if run is None:
            return True
        if is_current(run, lineup):
            return deserves_retry(run, lineup)
        require_tools(run, lineup)
        # At once, so that an interrupted sweep cannot report the old code's results.
        (folder.path / "run.json").unlink()
        return True

    def _judge(self, settings: Settings) -> Callable[[], Worker]:
        """Outputs can be validated on a machine other than the one that made them."""
        request = preflight.device_request(settings)
        if settings.reference == "cpu" or request.kind == "cpu":
            request = DeviceRequest("cpu")
        elif self._stage == "validate":
            request = replace(request, kind="auto")
        return partial(self._workers.get, request)

    def _lineup(self, job: Job) -> Lineup:
        if job.key not in self._lineups:
            worker = self._workers.get(preflight.device_request(job.settings))
            folders = ((each, CaseFolder(self._out, each.id, job.key)) for each in job.cases)
            new = (each.case.problem for each, folder in folders if not folder.path.exists())
            problems = list(new) if self._has_idle_cores else []
            start = partial(give_head_start, worker, job.settings, problems)
            self._lineups[job.key] = build_lineup(job.settings, worker.info, start)
        return self._lineups[job.key]

    def _run(self, job: Job, planned: PlannedCase, folder: CaseFolder) -> None:
        settings, alone = job.settings, self._stage == "run"
        worker = self._workers.get(preflight.device_request(settings))
        if alone and settings.validate:
            generate_case(settings, planned, folder)  # `validate` must see these very inputs
        with taking_turns(worker.info, lambda: self._workers.closed):
            run = run_case(settings, planned, folder, self._lineup(job), worker, alone)
        self._loaded.update(run.loaded_files.items())
        if not alone:
            validate_case(settings, planned, folder, run, self._judge(settings))

    def _probe(self, settings: Settings, folder: CaseFolder) -> None:
        from pipeline.stages import probe

        if self._stage != "validate":
            worker = worker_for(settings, self._workers)
            probe.generate_probe(settings, folder, worker)
            if self._stage != "generate":
                probe.run_probe(settings, folder, worker)
        if self._stage in ("validate", "all") and (run := folder.read_run()):
            probe.validate_probe(settings, folder, run)
