"""What `accelerate` did to each layer, and why."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pipeline.api.acceleration.choices import EVERY_M, Choice, Kind, write_choices
from pipeline.api.acceleration.race import Race
from pipeline.api.acceleration.turns import Timing


@dataclass(frozen=True)
class Layer:
    name: str
    choices: tuple[Choice, ...]  # where it now runs our kernels
    reason: str | None  # why it runs none
    races: tuple[tuple[Kind, Race], ...] = ()


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a summary in which like layers share an entry."""

    verdict: str
    layers: list[Layer]
    step: Timing | None = None  # of the whole step, with torch and with the winners swapped in
    difference: float | None = None  # the relative error between the two steps' results
    quantization_error: float | None = None  # the same, between the original and quantised weights

    @property
    def applied(self) -> bool:
        """Whether any layer now runs our kernels."""
        return any(layer.choices for layer in self.layers)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the choices, for accelerate(model, choices=path)."""
        choices = dict.fromkeys(each for layer in self.layers for each in layer.choices)
        write_choices(Path(path).expanduser(), list(choices))

    def __repr__(self) -> str:
        alike = defaultdict(list)
        for layer in self.layers:
            alike[layer.choices, layer.reason, layer.races].append(layer.name)
        lines = [self.verdict]
        for (choices, reason, races), names in alike.items():
            others = f" and {len(names) - 1} like it" if len(names) > 1 else ""
            ours = "; ".join(map(_choice, choices))
            lines += ["", f"{names[0]}{others}: {ours if choices else f'torch, as {reason}'}"]
            lines += [f"  {kind}, M = {race.m}: {_result(race)}" for kind, race in races]
        return "\n".join(lines)


def times(timing: Timing, rival: str = "ours") -> str:
    unit, scale = ("ms", 1000) if timing.torch_us >= 1000 else ("µs", 1)
    return (
        f"torch {timing.torch_us / scale:.1f} {unit}, "
        f"{rival} {timing.ours_us / scale:.1f} {unit}, {timing.speed_up:.2f}×"
    )


def _choice(choice: Choice) -> str:
    end = f" to {choice.most_m}" if choice.most_m > choice.least_m else ""
    rows = "any M" if choice.most_m == EVERY_M[1] else f"M = {choice.least_m}{end}"
    how = filter(None, (choice.kernel, choice.kind.weights, choice.kind.fusion))
    return f"{' '.join(how)} for {rows}" + (" in training" if choice.kind.is_training else "")


def _result(race: Race) -> str:
    if race.fault or race.timing is None:
        return f"{race.backend} is out, {race.fault}"
    return f"{times(race.timing, race.backend)}, {'won' if race.is_won else 'not clearly faster'}"
