"""One command: which stages it asks for, in which folder, and with what exit status."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console

from pipeline.cli.composer import Composer, is_measuring, key_of
from pipeline.cli.jobs import plan_jobs
from pipeline.engine.process.supervisor import Workers
from pipeline.errors import UsageError
from pipeline.planning.options import Options, typed
from pipeline.records.folder import CASES_FILE, CaseFolder, read_manifest
from pipeline.records.ownership import require_own_folder
from pipeline.records.results import FAILED, write_results
from pipeline.records.runs import Manifest
from pipeline.reporting.model.strictness import asked_for, objections
from pipeline.reporting.wording import counted, one_line
from pipeline.settings import Job
from pipeline.stages import report
from pipeline.stages.execution import Execution, leaves_cores_idle
from pipeline.stages.plan import plan
from pipeline.stages.preflight import check_jobs

SHOWN_OBJECTIONS = 10


@dataclass(frozen=True)
class Invocation:
    overrides: list[str]  # as typed
    multirun: bool
    config_dir: Path | None
    program: tuple[str, ...]  # how it was started


class Command:
    def __init__(self, invocation: Invocation, console: Console, errors: Console) -> None:
        self._invocation, self._console, self._errors = invocation, console, errors
        self._composer = Composer(invocation.config_dir)
        self._points = self._composer.expand(invocation.overrides, invocation.multirun)
        self._options: Options = self._composer.options(self._points[0])
        self._launcher = self._composer.launcher(self._points[0])
        self._stage = self._options.stage
        self._out = Path(self._options.out).expanduser().absolute() if self._options.out else None
        for values in zip(*self._points, strict=True):
            if len(set(values)) > 1 and not is_measuring(values[0]):
                raise UsageError(f"{key_of(values[0])} cannot be swept. Give it one value.")

    def run(self) -> int:
        options = self._options
        if options.merge and self._stage != "report":
            raise UsageError("merge= goes with stage=report.")
        if self._stage == "history" or options.runs:
            return self._history()
        if self._stage == "compare" or options.base or options.rules:
            return self._compare()
        if self._out and self._out.exists() and not self._out.is_dir():
            raise UsageError(f"out={self._out} is a file. Name a folder.")
        with Workers() as workers:
            stored = read_manifest(self._out) if self._out else None
            if self._stage in ("validate", "report") and not (stored or options.merge):
                raise UsageError(
                    f"stage={self._stage} needs out= to name the folder of a run"
                    + (f", and {self._out} holds none." if self._out else ".")
                )
            if self._out:
                require_own_folder(self._out, self._files_read())
            planned = self._plan(stored, workers)
            jobs = planned.jobs
            if not self._launcher:
                check_jobs(jobs, self._stage, workers)
            with _claimed(self._out or _new_folder()) as out:
                manifest = planned
                if planned is not stored:
                    manifest = plan(out, jobs, planned.overrides, planned.multirun, planned.notes)
                return self._run_stages(out, manifest, workers)

    def _files_read(self) -> Iterator[Path]:
        """Only a workload can be a file like those that a run writes."""
        by_workload = {e: p for p in self._points for e in p if key_of(e) == "workload"}
        workloads = (self._composer.options(point).workload for point in by_workload.values())
        return (Path(each).expanduser() for each in workloads if each)

    def _plan(self, stored: Manifest | None, workers: Workers) -> Manifest:
        """The folder's own plan, unless this command asks for something else."""
        given = [each for each in self._invocation.overrides if is_measuring(each)]
        multirun, points = self._invocation.multirun, self._points
        if self._stage in ("validate", "report"):
            if stored is None:
                return Manifest(id="", created="", overrides=[], multirun=False, jobs=[])
            unused = [e for e in given if e not in stored.overrides and key_of(e) != "reference"]
            if unused:
                self._say(f"Ignoring {' '.join(unused)}: the settings are those of the run.")
            return stored
        if stored and not given:
            return stored
        if self._stage in ("generate", "run") and self._out and not given:
            raise UsageError(
                f"stage={self._stage} found no plan in {self._out}, and no option says what to "
                "measure. Check out=, or add options such as shape=."
            )
        if stored and self._stage in ("generate", "run"):
            if set(given) <= set(stored.overrides):
                return stored
            keys = set(map(key_of, given))
            given = [each for each in stored.overrides if key_of(each) not in keys] + given
            multirun |= stored.multirun
            points = self._composer.expand(given, multirun)
        jobs, notes = plan_jobs(self._composer, points, workers)
        program, folder = self._invocation.program, self._invocation.config_dir
        program += ("--config-dir", str(folder)) if folder else ()
        jobs = [replace(job, program=list(program)) for job in jobs]
        return Manifest(
            id="", created="", overrides=given, multirun=multirun, jobs=jobs, notes=notes
        )

    def _run_stages(self, out: Path, manifest: Manifest, workers: Workers) -> int:
        stage, jobs = self._stage, manifest.jobs
        if stage == "plan":
            cases = len({planned.id for job in jobs for planned in job.cases})
            for note in manifest.notes:
                self._say(note)
            self._say(f"Planned {counted(cases, 'case')}: {out / CASES_FILE}")
            return 0
        if stage == "report":
            others = [Path(each).expanduser().absolute() for each in self._options.merge or []]
            report.merge_into(out, others)
            return self._report(out, manifest)
        if any(key_of(each) == "reference" for each in self._invocation.overrides):
            place = self._options.reference
            jobs = [replace(job, settings=replace(job.settings, reference=place)) for job in jobs]
        try:
            with self._warming_up_mlflow(jobs):
                self._execute(out, jobs, workers)
        except (KeyboardInterrupt, UsageError, OSError):
            if stage == "all":
                with suppress(UsageError, OSError):  # the first error is the one to tell
                    self._report(out, manifest)
            self._errors.print(
                f"The same command with out={out} resumes.", markup=False, soft_wrap=True
            )
            raise
        if stage == "all":
            return self._report(out, manifest, must_be_whole=True)
        return self._summarise(out, manifest)

    @contextmanager
    def _warming_up_mlflow(self, jobs: list[Job]) -> Iterator[None]:
        """If that fails, publishing meets the error again and reports it."""
        publishes = self._stage == "all" and self._options.tracking == "mlflow"
        with ThreadPoolExecutor(1) as background:
            if publishes and not self._launcher and leaves_cores_idle(jobs):
                from pipeline.reporting.mlflow.store import warm_up

                background.submit(warm_up)
            yield

    def _execute(self, out: Path, jobs: list[Job], workers: Workers) -> None:
        try:
            if not self._launcher:
                Execution(out, self._stage, workers, self._errors).execute(jobs)
                return
        finally:
            workers.close()
        from pipeline.cli.launcher import launch

        chosen = [each for each in self._points[0] if key_of(each).startswith("hydra")]
        overrides = [*self._composer.fixed, f"hydra/launcher={self._launcher}"]
        overrides += [each for each in chosen if key_of(each) != "hydra/launcher"]
        self._say(f"Launching {counted(len(jobs), 'job')} with {self._launcher}.")
        for refusal in launch(self._launcher, overrides, out, self._stage, len(jobs)):
            self._say(refusal)

    def _summarise(self, out: Path, manifest: Manifest) -> int:
        """What a stage other than the last has to say."""
        failures = []
        if self._stage == "validate":
            rows, sweep = report.gather(out, manifest)
            if not rows:
                raise UsageError(f"{out} holds nothing to validate. Run stage=run there first.")
            write_results(out, rows)
            failures = [
                (row.backend, row.status, row.reason) for row in rows if row.status in FAILED
            ]
            if sweep.unfinished:
                self._say(f"Not run yet: {counted(sweep.unfinished, 'case')}.")
        elif self._stage == "run":
            folders = (CaseFolder(out, c.id, job.key) for job in manifest.jobs for c in job.cases)
            runs = filter(None, (folder.read_run() for folder in folders))
            records = (record for run in runs for record in run.measurements)
            failures = [(r.backend, r.stopped, r.reason) for r in records if r.stopped in FAILED]
        for backend, status, reason in failures:
            self._say(f"{backend}: {status}: {reason}")
        following = {"generate": "run", "run": "validate", "validate": "report"}[self._stage]
        self._say(f"Done. Next: stage={following} out={out}")
        return 1 if failures else 0

    def _report(self, out: Path, manifest: Manifest, must_be_whole: bool = False) -> int:
        rows, sweep = report.report(out, manifest, self._console)
        if self._options.tracking == "mlflow":
            from pipeline.reporting.mlflow.publishing import publish

            options = self._options
            self._say(publish(out, rows, sweep, options.tracking_uri, options.tracking_experiment))
        is_short = must_be_whole and sweep.unfinished > 0
        objected = objections(rows, asked_for(manifest.jobs)) if self._options.strict else []
        for line in objected[:SHOWN_OBJECTIONS]:
            self._say(f"strict=true: {one_line(line)}")
        return 1 if is_short or objected or any(row.status in FAILED for row in rows) else 0

    def _compare(self) -> int:
        from pipeline.reporting.compare.verdicts import CompareSettings
        from pipeline.reporting.mlflow.attaching import attach_comparison
        from pipeline.stages.compare import compare

        options, out = self._options, self._out
        if not (self._stage == "compare" and (options.base or options.rules) and out):
            raise UsageError(
                "A comparison is stage=compare out=LATER_FOLDER with base=EARLIER_FOLDER, "
                "rules=FILE or both."
            )
        settings = typed(CompareSettings, options.compare, "compare.")
        rules = Path(options.rules).expanduser() if options.rules else None
        fails = compare(
            options.base or [], out, settings, self._console, rules=rules, strict=options.strict
        )
        if options.tracking == "mlflow" and (line := attach_comparison(out, options.tracking_uri)):
            self._errors.print(line, markup=False, soft_wrap=True)
        return int(fails)

    def _history(self) -> int:
        from pipeline.reporting.compare.verdicts import CompareSettings
        from pipeline.stages.history import EXPERIMENT, read_history, write_history

        options = self._options
        if self._stage != "history" or options.base or options.rules:
            raise UsageError(
                "A history is stage=history runs=[FOLDER,...], with no base= or rules=."
            )
        settings = typed(CompareSettings, options.compare, "compare.")
        sources = options.runs or [EXPERIMENT + options.tracking_experiment]
        history = read_history(sources, settings, options.tracking_uri)
        write_history(history, self._out or _new_folder(), self._console)
        return 0

    def _say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _new_folder() -> Path:
    """Runs that start in the same second each get their own."""
    stem = Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S}").absolute()
    for attempt in itertools.count():
        folder = stem.with_name(f"{stem.name}-{attempt}") if attempt else stem
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            return folder
    raise AssertionError


@contextmanager
def _claimed(out: Path) -> Iterator[Path]:
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=1)
    except Timeout as error:
        raise UsageError(
            f"Another run is using {out}. Wait for it, or choose another out=."
        ) from error
    with lock:
        yield out
