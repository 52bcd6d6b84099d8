"""One tuner for every backend: a variant is a name, and the fastest that is right wins."""

import statistics
import time
from dataclasses import replace
from pathlib import Path

from pipeline.backends.base import require_known_activation
from pipeline.engine.execution.batch import Batch, warm_up
from pipeline.engine.execution.contender import Contender
from pipeline.engine.timing.turns import USUAL_TURN_US, rest_after, settle, short_turn, take_turn
from pipeline.engine.tuning.cache import Winner, read_entry, write_entry
from pipeline.errors import Unsupported
from pipeline.records.results import Candidate
from pipeline.settings import Search, Tuning

FINALISTS, FINAL_MARGIN, FINAL_ROUNDS = 4, 1.1, 3
LONGEST_TRY_US = 20_000
REST = 3
COMPILED_TOGETHER = 32


def list_variants(contender: Contender) -> list[str]:
    """Raises Unsupported."""
    require_known_activation(contender.backend, contender.loaded.case.problem)
    with contender.attempt("planning"):
        variants = contender.backend.variants(contender.loaded.case.problem)
    if not variants:
        raise Unsupported("it lists no variant for this problem")
    return variants


class Tuner:
    """For one contender."""

    def __init__(
        self, contender: Contender, tuning: Tuning, search: Search, cache: Path | None
    ) -> None:
        self._contender, self._tuning, self._search, self._cache = contender, tuning, search, cache
        self._cut_short_at_s: float | None = None

    def choose(self, variants: list[str]) -> None:
        """Leaves the winner in use, and the others queued behind it. Raises Unsupported."""
        contender, tuning, record = self._contender, self._tuning, self._contender.record
        if self._search == "heuristic" and not contender.is_users:
            variants = variants[: tuning.candidates]
        if self._search == "first" or len(variants) == 1:
            contender.use(variants[0])
            return
        if cached := self._cached():
            record.candidates = [Candidate(cached.variant, "cached")]
            others = [each for each in variants[: tuning.candidates] if each != cached.variant]
            ranked, self._cut_short_at_s = [cached.variant, *others], cached.cut_short_at_s
            timed = "from the cache"
        else:
            ranked = _race(contender, variants, tuning)
            timed = f"after {len(record.candidates)} of {len(variants)} variants"
            if len(record.candidates) < len(variants):
                self._cut_short_at_s = tuning.budget_s
        if budget_s := self._cut_short_at_s:
            record.remarks.append(
                f"its search was cut short by tune.budget_s={budget_s:g}, {timed}"
            )
        # A user's variant that is wrong fails its kernel, and gives way to none.
        contender.next_variants = [] if contender.is_users else ranked[1:]
        contender.use(ranked[0])

    def remember(self) -> None:
        """Once the winner has been checked and timed."""
        record, cache = self._contender.record, self._cache
        if not (self._contender.is_running and record.variant):
            return
        raced = any(each.time_us for each in record.candidates)
        record.candidates = [
            replace(each, outcome="chosen") if raced and each.variant == record.variant else each
            for each in record.candidates
        ]
        if cache and raced and record.finding:
            winner = Winner(record.variant, self._cut_short_at_s)
            write_entry(cache, self._search, self._tuning.candidates, winner)
        elif cache and record.reason:  # the cached winner was wrong this time
            cache.unlink(missing_ok=True)

    def _cached(self) -> Winner | None:
        if self._cache is None:
            return None
        return read_entry(self._cache, self._search, self._tuning.candidates, self._tuning.budget_s)


def _race(contender: Contender, variants: list[str], tuning: Tuning) -> list[str]:
    tried: dict[str, Candidate] = {}
    times_us: dict[str, float] = {}
    spent_s = 0.0
    contender.next_variants = variants
    for index, variant in enumerate(variants):
        if times_us and spent_s > tuning.budget_s:
            break
        if index % COMPILED_TOGETHER == 0:
            _compile(contender, variants[index : index + COMPILED_TOGETHER])
        try:
            contender.use(variant)
            warm_up(contender)  # a first launch may compile, and the budget is for timing alone
            began = time.monotonic()
            times_us[variant] = _time(contender, tuning)
            spent_s += time.monotonic() - began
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


def _compile(contender: Contender, variants: list[str]) -> None:
    if compile_variants := getattr(contender.backend, "compile_variants", None):
        with contender.attempt("planning"):
            compile_variants(contender.loaded.case.problem, variants)


def _time(contender: Contender, first_try: Tuning | None = None) -> float:
    on_cpu = contender.device.info.kind == "cpu"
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
