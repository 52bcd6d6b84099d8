"""One tuner for every backend: a variant is a name, and the fastest that is right wins."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

from pipeline.engine.execution.batch import Batch
from pipeline.engine.execution.contender import Contender
from pipeline.engine.timing.turns import USUAL_TURN_US, rest_after, settle, short_turn, take_turn
from pipeline.engine.tuning.cache import read_winner, write_winner
from pipeline.errors import Unsupported
from pipeline.records.results import Candidate
from pipeline.settings import Search, Tuning

FINALISTS, FINAL_MARGIN, FINAL_ROUNDS = 4, 1.1, 3
LONGEST_TRY_US = 20_000
REST = 3


def choose_variant(
    contender: Contender, tuning: Tuning, search: Search, cache: Path | None
) -> None:
    """Leaves the winner in use, and the others queued behind it. Raises Unsupported."""
    with contender.attempt("planning"):
        variants = contender.backend.variants(contender.loaded.case.problem)
    if not variants:
        raise Unsupported("it lists no variant for this problem")
    if search == "heuristic" and not contender.is_users:
        variants = variants[: tuning.candidates]
    if search == "first" or len(variants) == 1:
        contender.use(variants[0])
        return
    if cache and (winner := read_winner(cache, search, tuning.candidates)):
        contender.record.candidates = [Candidate(winner, "cached")]
        contender.next_variants = [each for each in variants[: tuning.candidates] if each != winner]
        contender.use(winner)
        return
    ranked = _race(contender, variants, tuning)
    contender.next_variants = ranked[1:]
    contender.use(ranked[0])


def remember_winner(
    contender: Contender, tuning: Tuning, search: Search, cache: Path | None
) -> None:
    """Once it has been checked and timed."""
    record = contender.record
    if not (contender.is_running and record.variant):
        return
    raced = any(each.time_us for each in record.candidates)
    record.candidates = [
        replace(each, outcome="chosen") if raced and each.variant == record.variant else each
        for each in record.candidates
    ]
    if cache and raced and record.finding:
        write_winner(cache, search, tuning.candidates, record.variant)
    elif cache and record.reason:  # the cached winner was wrong this time
        cache.unlink(missing_ok=True)


def _race(contender: Contender, variants: list[str], tuning: Tuning) -> list[str]:
    tried: dict[str, Candidate] = {}
    times_us: dict[str, float] = {}
    deadline = time.monotonic() + tuning.budget_s
    contender.next_variants = variants
    for variant in variants:
        if times_us and time.monotonic() > deadline:
            break
        try:
            contender.use(variant)
            times_us[variant] = _time(contender, tuning)
            tried[variant] = Candidate(variant, "slower", contender.record.workspace_bytes)
        except Unsupported as error:
            tried[variant] = Candidate(variant, f"refused: {error}")
            refusal = error
    if not times_us:
        raise refusal

    # One short try is too noisy to part close rivals, so they take turns at full length.
    ranked = sorted(times_us, key=times_us.__getitem__)
    close = [each for each in ranked if times_us[each] < FINAL_MARGIN * times_us[ranked[0]]]
    finals: dict[str, list[float]] = {variant: [] for variant in close[:FINALISTS]}
    for _ in range(FINAL_ROUNDS if len(finals) > 1 else 0):
        for variant, samples in finals.items():
            contender.use(variant)
            samples.append(_time(contender))
    times_us |= {variant: statistics.median(each) for variant, each in finals.items() if each}
    ranked[: len(finals)] = sorted(finals, key=times_us.__getitem__)

    flops = contender.loaded.case.problem.flops
    contender.record.candidates = [
        replace(tried.pop(each), time_us=times_us[each], tflops=flops / times_us[each] / 1e6)
        for each in ranked
    ] + list(tried.values())
    return ranked


def _time(contender: Contender, first_try: Tuning | None = None) -> float:
    on_cpu = contender.loaded.buffers.device.info.kind == "cpu"
    settle(contender)
    seen = take_turn(contender, Batch(flush=not on_cpu), rotate=on_cpu)
    if seen.time_us > LONGEST_TRY_US:
        return seen.time_us
    batch = short_turn(contender, LONGEST_TRY_US if first_try else USUAL_TURN_US)
    if first_try:
        timed = min(first_try.repeats, batch.timed)
        batch = replace(batch, timed=timed, lead=min(first_try.warmup, len(batch.slots) - timed))
    seen = take_turn(contender, batch, rotate=on_cpu)
    rest_after(contender, batch, seen, REST)
    return seen.time_us
