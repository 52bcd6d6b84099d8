"""Racing torch, cuBLASLt and our kernels on one kind of product, with the model's own tensors."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pipeline.api.acceleration import turns
from pipeline.api.acceleration.choices import EVERY_M, Choice, Kind
from pipeline.api.acceleration.sites import Site
from pipeline.api.acceleration.trial import Trial
from pipeline.api.layers.planning import TORCH, Product
from pipeline.api.plans import VENDOR, own_backend, planning
from pipeline.errors import BuildFailed, KernelError, Unsupported

MOST_ROW_COUNTS = 8
MOST_CALLS = 64  # in a turn, each with another layer's weights
TURN_S = {"cpu": 0.03, "cuda": 0.002}  # a CPU's outlasts several of the scheduler's time slices
OWN_CANDIDATES, VENDOR_CANDIDATES, TUNING_TURNS = 4, 8, 3
MOST_COPIED_BYTES = 256 << 20  # enough to overflow the caches

Products = Callable[[Trial], list[Tensor]]


@dataclass(frozen=True)
class Race:
    m: int
    kernel: str  # torch's rival: "BACKEND", or "BACKEND:VARIANT" if it was tuned
    timing: turns.Timing | None = None
    fault: str | None = None  # why the kernel is out, whatever its speed

    @property
    def backend(self) -> str:
        return self.kernel.partition(":")[0]

    @property
    def is_won(self) -> bool:
        return self.fault is None and self.timing is not None and self.timing.is_faster


def race_kind(
    kind: Kind, sites: list[Site], x: Tensor, calls: Counter[int], cuda_graphs: bool
) -> list[Race]:
    """At each M that the step used; where ours wins, also at half and twice that. By rising M."""
    races: list[Race] = []
    ours = own_backend(x.get_device())
    has_vendor = x.is_cuda and not kind.weights and kind.fusion != "swiglu"
    with (
        TORCH.on_device(x.get_device()),
        torch.inference_mode(False),
        torch.set_grad_enabled(kind.is_training),
        torch.autocast(kind.device, enabled=False),
    ):
        racer = _Racer(kind, sites, x, cuda_graphs and x.is_cuda)
        for m, _ in calls.most_common(1 if kind.weights else MOST_ROW_COUNTS):
            if any(each.least_m <= m <= each.most_m for each in choices_of(kind, races)):
                continue
            races.append(own := racer.race(m, ours, tunes=x.is_cuda))
            if has_vendor:
                races.append(racer.race(m, VENDOR, tunes=True))
            if own.is_won and not kind.weights:
                near = {(m + 1) // 2, 2 * m} - {each.m for each in races}
                races += [racer.race(each, ours, tunes=False) for each in sorted(near)]
    return sorted(races, key=lambda race: race.m)


def choices_of(kind: Kind, races: list[Race]) -> list[Choice]:
    """The tuned winners come first, each for its very M.

    A range joins our wins that lie within a factor of two, and have no loss between them.
    Quantised weights serve every M, or else a token's result would depend on its batch.
    """
    won = sorted((each for each in races if each.is_won), key=_speed_up)
    best = {each.m: each for each in won}
    tuned = [Choice(kind, m, m, best[m].kernel) for m in sorted(best) if ":" in best[m].kernel]
    if kind.weights:
        return tuned + [Choice(kind, *EVERY_M, each.backend) for each in won]
    ranges: list[Choice] = []
    previous = None
    for race in sorted((each for each in races if each.backend != VENDOR), key=lambda r: r.m):
        if race.is_won and previous and previous.is_won and race.m <= 2 * previous.m:
            ranges[-1] = replace(ranges[-1], most_m=race.m)
        elif race.is_won:
            ranges.append(Choice(kind, race.m, race.m, race.backend))
        previous = race
    return tuned + ranges


def _speed_up(race: Race) -> float:
    return race.timing.speed_up if race.timing else 0


class _Racer:
    def __init__(self, kind: Kind, sites: list[Site], x: Tensor, cuda_graphs: bool) -> None:
        self._kind, self._x, self._cuda_graphs = kind, x, cuda_graphs
        count = MOST_CALLS
        if kind.fusion and not kind.weights:
            count = min(count, 1 + MOST_COPIED_BYTES // (kind.n * kind.k * x.itemsize))
        self._sites = [each for each in sites if each.weights[0].device == x.device][:count]
        self._trials: list[Trial] = []

    def race(self, m: int, backend: str, tunes: bool) -> Race:
        try:
            return self._race(m, backend, tunes)
        except (Unsupported, BuildFailed) as error:
            return Race(m, backend, fault=f"unsupported: {str(error).splitlines()[0]}")
        except KernelError as error:
            return Race(m, backend, fault=f"failed: {error}")
        except torch.OutOfMemoryError:
            return Race(m, backend, fault="too little memory for the race")

    def _race(self, m: int, backend: str, tunes: bool) -> Race:
        if not self._trials:
            self._trials = [Trial(self._kind, each) for each in self._sites]
            # One round for all sides, so that none finds in the cache what another just read.
            self._next_trials = itertools.cycle(self._trials)
        first, x = self._trials[0], self._x[torch.arange(m, device=self._x.device) % len(self._x)]
        gradient = None
        if self._kind.is_training:
            gradient = x.requires_grad_().new_empty(m, self._kind.n).normal_()
        theirs = partial(Trial.products, x=x, gradient=gradient, kernel=None)
        theirs(first)
        turn_s = TURN_S[self._kind.device]
        calls = min(MOST_CALLS, 1 + int(turn_s / turns.seconds(partial(theirs, first))))
        kernel = self._tuned(first.product(x), backend, x.detach(), calls) if tunes else backend
        ours = partial(Trial.products, x=x, gradient=gradient, kernel=kernel)
        ours(first)  # the first call plans, and may compile
        sides = [self._turn(each, calls, self._cuda_graphs) for each in (theirs, ours)]
        timing = turns.in_turns(sides[0], sides[1], calls)
        return Race(
            m, kernel, timing, first.fault(x, gradient, kernel) if timing.is_faster else None
        )

    @torch.no_grad()
    def _tuned(self, product: Product, backend: str, x: Tensor, calls: int) -> str:
        """The fastest of its first few variants on the forward product, by the GPU's time alone."""
        with planning(TORCH, product.ordinal, backend) as kernels:
            count = VENDOR_CANDIDATES if backend == VENDOR else OWN_CANDIDATES
            variants = kernels.backend.variants(product.problem)[:count]
            if compile_all := getattr(kernels.backend, "compile_variants", None):
                compile_all(product.problem, variants)
        timers = {
            kernel: self._turn(
                partial(Trial.products, x=x, gradient=None, kernel=kernel), calls, True
            )
            for kernel in (f"{backend}:{each}" for each in variants)
        }
        rounds = [{kernel: turn() for kernel, turn in timers.items()} for _ in range(TUNING_TURNS)]
        return min(timers, key=lambda kernel: sum(each[kernel] for each in rounds))

    def _turn(self, products: Products, calls: int, in_graph: bool) -> turns.Turn:
        def run() -> None:
            for trial in itertools.islice(self._next_trials, calls):
                products(trial)

        if not in_graph:
            return partial(turns.seconds, run)
        return partial(turns.seconds, turns.captured(run, partial(products, self._trials[0])))
