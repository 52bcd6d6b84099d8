"""The worker's side of a burn-in: setting it up, and taking one turn when asked to."""

from weakref import WeakKeyDictionary

from pipeline.backends.loading import import_frameworks
from pipeline.engine.checking.judge import Judge
from pipeline.engine.execution.blame import BUILT_IN_PLANNING_S, Retired, attempt
from pipeline.engine.execution.buffers import Buffers, slot_bytes
from pipeline.engine.execution.contender import Contender, LoadedCase
from pipeline.engine.session import Session
from pipeline.engine.soak.expected import expect, products_for
from pipeline.engine.soak.log import Ready, Stop, Turn
from pipeline.engine.soak.ring import Ring, ring_size
from pipeline.engine.soak.rounds import Rounds, round_launches, rounds_in_flight
from pipeline.engine.task import CaseTask, options_for
from pipeline.errors import BuildFailed, MachineFault, Unsupported
from pipeline.numerics.case_inputs import timed_inputs
from pipeline.records.runs import Measurement


class _Load:
    def __init__(self, ring: Ring, rounds: dict[str, Rounds]) -> None:
        self._ring, self._rounds = ring, rounds
        self._last: str | None = None

    def take_turn(self, backend: str, at_s: float, length_s: float) -> Turn:
        if backend != self._last:  # it must not pass on an output that another has left
            self._ring.poison(range(self._ring.group))
        self._last = backend
        return self._rounds[backend].take_turn(at_s, length_s)


_loads: WeakKeyDictionary[Session, _Load] = WeakKeyDictionary()


def set_up(session: Session, task: CaseTask, records: list[Measurement]) -> list[Ready] | Stop:
    """It lasts until the runner is stopped, as the runner must be after a Stop."""
    device, settings, problem = session.device, task.settings, task.case.problem
    products = products_for(task.case, timed_inputs(task.case, settings.inputs, task.saved_inputs))
    loaded = LoadedCase(task.case, products[0], Buffers(device, problem, 1, 1))
    reference = session.reference(settings.reference)
    judge = Judge(reference, None, None)
    contenders, expected = [], []
    try:
        for record in records:
            contenders.append(contender := _contender(session, task, record, loaded))
            expected.append([expect(contender, inputs, judge) for inputs in products])
        # A Python kernel does not say how large its prepared weights are: take twice the inputs.
        prepared_bytes = sum(
            each.plan.prepared_bytes or 2 * slot_bytes(problem)[0]
            for each in contenders
            if each.plan.prepare
        )
        group = rounds_in_flight(device) * max(map(round_launches, contenders))
        size = ring_size(device, problem, settings.soak_memory, group, prepared_bytes)
        signs = all(each.ignores_signs for own in expected for each in own)
        ring = Ring(loaded.buffers, products, *size, signs)
        rounds = {}
        for record, contender, own in zip(records, contenders, expected, strict=True):
            rounds[record.backend] = Rounds(contender, ring, own, reference)
    except Retired as retired:
        session.leftovers.callback(contenders.clear)  # freeing could hang a worker that must go
        return _stop(retired.record)
    except (Unsupported, BuildFailed) as error:
        return Stop(backend=record.backend, status="crashed", reason=f"it now refuses: {error}")
    except MemoryError as error:
        raise MachineFault(
            f"the burn-in found too little free memory ({error}). Lower soak_memory, or choose a "
            "smaller shape."
        ) from error
    _loads[session] = _Load(ring, rounds)
    session.leftovers.callback(_loads.pop, session, None)
    return [each.ready for each in rounds.values()]


def take_turn(session: Session, backend: str, at_s: float, length_s: float) -> Turn | Stop:
    if session not in _loads:
        raise MachineFault("the worker was killed between two turns of the burn-in")
    try:
        return _loads[session].take_turn(backend, at_s, length_s)
    except Retired as retired:
        return _stop(retired.record)
    except Unsupported as error:
        return Stop(backend=backend, status="crashed", reason=f"it now refuses: {error}")


def _contender(
    session: Session, task: CaseTask, measured: Measurement, loaded: LoadedCase
) -> Contender:
    built = next(each for each in task.backends if each.spec.name == measured.backend)
    settings, spec, record = task.settings, built.spec, Measurement(backend=measured.backend)
    import_frameworks(built, session.device)
    with attempt(session.board, record, "loading", max(BUILT_IN_PLANNING_S, settings.timeout_s)):
        backend, scope = session.backend(built, options_for(spec, settings))
    contender = Contender(
        *(record, backend, loaded, session.board, settings.timeout_s, spec.is_users),
        declared=built.target.precision,
        surrounded=scope.entered,
    )
    wants_graph = session.device.info.kind != "cpu" and settings.timing.launch in ("auto", "graph")
    if wants_graph and backend.capturable and not spec.is_users:
        contender.launching = "graph"
    contender.use(str(measured.variant))
    return contender


def _stop(record: Measurement) -> Stop:
    status, reason = record.stopped or "crashed", str(record.reason)
    finding = record.finding if record.finding and record.finding.reason else None
    return Stop(backend=record.backend, status=status, reason=reason, finding=finding)
