"""Measuring one case on its device: load, tune, screen and time all its backends together."""

from contextlib import ExitStack
from dataclasses import replace

from pipeline.backends.base import Backend
from pipeline.backends.loading import BuiltBackend, import_frameworks
from pipeline.backends.user_code.scope import Scope
from pipeline.devices.base import Launching
from pipeline.engine.checking.judge import Judge
from pipeline.engine.checking.limits import impossible_tflops
from pipeline.engine.checking.screening import screen, screen_variants
from pipeline.engine.checking.signature_advice import signature_doubt
from pipeline.engine.environment import commit_of
from pipeline.engine.execution.blame import BUILT_IN_PLANNING_S, Retired, attempt
from pipeline.engine.execution.buffers import Buffers
from pipeline.engine.execution.contender import Contender, LoadedCase
from pipeline.engine.session import Session
from pipeline.engine.task import CaseTask, options_for
from pipeline.engine.timing.samples import typical_us
from pipeline.engine.timing.timer import Timer
from pipeline.engine.timing.turns import count_slots
from pipeline.engine.tuning.cache import entry_path
from pipeline.engine.tuning.tuner import Tuner, list_variants
from pipeline.errors import BuildFailed, Unsupported
from pipeline.formats import FORMATS
from pipeline.numerics.input_set import InputSet
from pipeline.numerics.timed_set import timed_set
from pipeline.problem import Case, Dtype, Request, make_problem
from pipeline.records.runs import Finding, Measurement

LEAST_IMPORT_S = 15  # a kernel's own imports may take longer than it is allowed to run


def measure_case(
    session: Session, task: CaseTask, timed: InputSet
) -> list[Measurement] | Measurement:
    """All the measurements; or just one that failed, and then the worker must be replaced."""
    cleanup = ExitStack()
    case_run = _CaseRun(session, task, cleanup)
    try:
        return case_run.run(timed)
    except Retired as retired:
        session.leftovers.push(cleanup.pop_all())  # freeing could hang a worker that must go anyway
        return retired.record
    finally:
        case_run.record_builds()
        cleanup.close()


class _CaseRun:
    def __init__(self, session: Session, task: CaseTask, cleanup: ExitStack) -> None:
        self._session, self._task, self._cleanup = session, task, cleanup
        self._settings, self._device = task.settings, session.device
        self._records = {record.key: record for record in task.finished}
        self._contenders: list[Contender] = []
        self._tuners: list[Tuner] = []
        self._judge: Judge | None = None
        if task.settings.validate:
            reference = session.reference(task.settings.reference)
            self._judge = Judge(reference, task.folder, task.keep_outputs)
        self._loaded: dict[str, tuple[BuiltBackend, Backend]] = {}
        self._scopes: dict[str, Scope] = {}

    def run(self, timed: InputSet) -> list[Measurement]:
        task, settings = self._task, self._settings
        # Users' kernels first: they fail most, and all before a failure is done again.
        for built in sorted(task.backends, key=lambda each: not each.spec.is_users):
            self._load(built)
        loaded = self._load_case(task.case, timed)
        for name, (built, backend) in self._loaded.items():
            if self._records[name].stopped is None:
                self._enter(self._records[name], built, backend, loaded)
        if task.is_timed:
            self._enter_stand_in()

        if self._judge:
            screen(self._contenders, self._judge)
        timeable = [each for each in self._contenders if not each.record.simulated]
        # Each case has its own order of turns, so that no rival always meets the same moment.
        timer = Timer(settings.timing, self._judge, task.case.id)
        (timer.time if task.is_timed else timer.repeat_untimed)(timeable)
        for contender in self._contenders:
            self._conclude(contender)
        for tuner in self._tuners:
            tuner.remember()
        return list(self._records.values())

    def record_builds(self) -> None:
        """At the end, because a kernel may import more whenever it is called."""
        for name, scope in self._scopes.items():
            self._records[name].build = scope.digest

    def _load(self, built: BuiltBackend) -> None:
        spec, settings = built.spec, self._settings
        if spec.name in self._records:
            return
        record = self._records[spec.name] = Measurement(
            backend=spec.name, build=built.digest, simulated=built.target.simulated
        )
        limit_s = max(settings.timeout_s, LEAST_IMPORT_S) if spec.is_users else BUILT_IN_PLANNING_S
        import_frameworks(built, self._device)
        doubt = None if self._session.board.is_watched else signature_doubt(built)
        try:
            if doubt and doubt.would_crash:
                raise BuildFailed(f"calling it would crash this process. {doubt.advice}")
            with attempt(self._session.board, record, "loading", limit_s):
                backend, scope = self._session.backend(built, options_for(spec, settings))
        except (Unsupported, BuildFailed) as error:
            record.stopped = "unsupported" if isinstance(error, Unsupported) else "build_failed"
            record.reason = str(error)
            return
        versions = {"library": backend.version, "compiler": built.compiler} | built.versions
        versions |= {"kernel_commit": commit_of(built.target.file) or ""}
        record.versions = {name: text for name, text in versions.items() if text}
        self._loaded[spec.name] = replace(built, digest=scope.digest), backend
        self._scopes[spec.name] = scope

    def _load_case(self, case: Case, timed: InputSet) -> LoadedCase:
        has_users = any(built.spec.is_users for built, _ in self._loaded.values())
        timing = self._settings.timing if self._task.is_timed else None
        slots = count_slots(self._device, case.problem, timing, has_users)
        buffers = Buffers(self._device, case.problem, *slots)
        self._cleanup.callback(buffers.close)
        return LoadedCase(case, timed, buffers)

    def _launching(self) -> Launching:
        """The same for all rivals, so that their times compare."""
        timing, specs = self._settings.timing, self._settings.backends
        if self._device.info.kind == "cpu":
            return "direct"
        if timing.launch != "auto":
            return timing.launch
        # By what was asked for, not by who is left, so that a failure changes nobody's method.
        capturable = all(backend.capturable for _, backend in self._loaded.values())
        has_users = any(spec.is_users for spec in specs)
        return "graph" if capturable and not has_users and timing.mode != "single" else "gate"

    def _enter(
        self, record: Measurement, built: BuiltBackend, backend: Backend, loaded: LoadedCase
    ) -> None:
        settings, spec = self._settings, built.spec
        contender = Contender(
            *(record, backend, loaded, self._session.board, settings.timeout_s, spec.is_users),
            launching=self._launching(),
            declared=built.target.precision,
            surrounded=self._scopes[spec.name].entered,
        )
        self._cleanup.callback(contender.release)
        is_raced = self._task.is_timed and not record.simulated
        search = (spec.search or settings.tune.search) if is_raced else "first"
        options, problem = options_for(spec, settings), loaded.case.problem
        cache = None
        options |= {"grid": spec.grid} if spec.grid else {}
        if settings.tune.cache and not built.target.in_memory:
            device = self._device.info.name
            cache = entry_path(problem, device, backend.version, built.digest, options)
        try:
            if spec.variant:
                contender.use(spec.variant)
            else:
                variants = list_variants(contender)
                if spec.is_users and self._judge and len(variants) > 1:
                    variants = screen_variants(contender, variants, self._judge)
                if contender.is_running:
                    self._tuners.append(tuner := Tuner(contender, settings.tune, search, cache))
                    tuner.choose(variants)
        except Unsupported as error:
            contender.refuse(error)
            record.variant = None
            return
        self._contenders.append(contender)

    def _enter_stand_in(self) -> None:
        """Where the baseline cannot run a narrow dtype, its bf16 time is the one to beat."""
        case, baseline = self._task.case, self._settings.baseline
        problem, record = case.problem, Measurement(backend=baseline, stand_in=True)
        if (
            self._records[baseline].stopped != "unsupported"
            or baseline not in self._loaded
            or record.key in self._records
            or min(FORMATS[each.format].bits for each in (problem.a, problem.b)) > 8
            or all(each.record.simulated for each in self._contenders)
        ):
            return
        request = Request(
            *(problem.m, problem.n, problem.k, problem.batch, problem.groups, problem.layout),
            epilogue=problem.epilogue,
            alpha=problem.alpha,
            beta=problem.beta,
        )
        wide = make_problem(request, Dtype("bf16", "bf16", "bf16", "bf16"))
        stand_in = Case(wide, case.init, case.seed)
        built, backend = self._loaded[baseline]
        unpinned = replace(built, spec=replace(built.spec, variant=None))
        self._records[record.key] = record
        self._enter(record, unpinned, backend, self._load_case(stand_in, timed_set(stand_in)))

    def _conclude(self, contender: Contender) -> None:
        record, settings, problem = contender.record, self._settings, contender.loaded.case.problem
        if contender.is_running and contender.planned.has_launched:
            with contender.attempt("describing its route"):
                record.route = contender.plan.route(contender.planned.arguments(0))
        if not (contender.is_running and record.samples_us and settings.validate):
            return
        limit = impossible_tflops(settings.hw, self._device.info, problem, contender.plan.precision)
        tflops = problem.flops / typical_us(record.samples_us, settings.timing.statistic) / 1e6
        if limit and tflops > limit:
            reason = (
                f"its time means {tflops:.4g} TFLOP/s, and this device cannot pass {limit:.4g} at "
                "its highest clock: the work was not done inside the timed call"
            )
            contender.fail(Finding(reason))
