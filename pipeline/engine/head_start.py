"""Loading our own GPU backends, and starting their builds, before the cases that need them."""

from contextlib import suppress

from pipeline.backends.loading import BuiltBackend
from pipeline.devices.gpu import Gpu
from pipeline.engine.execution.blame import BUILT_IN_PLANNING_S
from pipeline.engine.process.runner import Runner, WorkerLost
from pipeline.engine.session import Session
from pipeline.engine.task import options_for
from pipeline.errors import Unsupported, UsageError
from pipeline.problem import Problem
from pipeline.settings import Settings

MOST_PROBLEMS = 256  # later ones seldom need a new kernel


def give_head_start(
    runner: Runner, settings: Settings, problems: list[Problem], built: BuiltBackend
) -> None:
    """Nothing comes of a failure here: the case meets it again, and reports it."""
    target, timing = built.target, settings.timing
    is_ours = bool(target.sources) or str(target.module).startswith("pipeline.")
    host_sets_pace = timing.mode == "single" or timing.launch == "direct"
    if problems and is_ours and not built.spec.is_users and not host_sets_pace:
        with suppress(WorkerLost, UsageError, OSError):
            runner.call(_start, settings, problems[:MOST_PROBLEMS], built)


def _start(
    session: Session, settings: Settings, problems: list[Problem], built: BuiltBackend
) -> None:
    spec, tune = built.spec, settings.tune
    session.board.post(spec.name, "loading", BUILT_IN_PLANNING_S)
    with suppress(Unsupported):
        backend, _ = session.backend(built, options_for(spec, settings))
        count = 1 if (spec.search or tune.search) == "first" else tune.candidates
        if compile_ahead := getattr(backend, "compile_ahead", None):
            for problem in problems:
                with suppress(Unsupported):
                    listed = [spec.variant] if spec.variant else backend.variants(problem)
                    compile_ahead(problem, listed[:count])
    if isinstance(session.device, Gpu):
        _ = session.device.harness
