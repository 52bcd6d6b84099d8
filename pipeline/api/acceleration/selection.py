"""What each site is to run: as races decide, or as a file says."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from torch import nn

from pipeline.api.acceleration.choices import Choice, Kind
from pipeline.api.acceleration.race import Race, choices_of, race_kind
from pipeline.api.acceleration.recording import Call, Recording
from pipeline.api.acceleration.sites import Site


@dataclass
class Selection:
    choices: dict[Site, list[Choice]] = field(default_factory=lambda: defaultdict(list))
    races: dict[Site, list[tuple[Kind, Race]]] = field(default_factory=lambda: defaultdict(list))


def raced(recording: Recording, weights: str | None, cuda_graphs: bool) -> Selection:
    """The larger gains are tried first, and a call that one of them serves is raced no further."""
    found, calls = Selection(), recording.calls
    for format in [weights, None] if weights else [None]:
        for is_fused in (True, False):
            alike: dict[Kind, Counter[Call]] = defaultdict(Counter)
            for call, count in calls.items():
                kind = call.site.kind(call.dtype, call.is_training, format)
                if kind and bool(kind.fusion) == is_fused:
                    alike[kind][call] = count
            for kind, its_calls in alike.items():
                _race(found, kind, its_calls, recording, cuda_graphs)
            calls = _not_served(calls, found)
    return found


def from_file(sites: list[Site], saved: list[Choice]) -> Selection:
    found = Selection()
    for site in sites:
        for each in saved:
            if each.kind == site.kind(each.kind.dtype, each.kind.is_training, each.kind.weights):
                found.choices[site].append(each)
    return found


def _race(
    found: Selection, kind: Kind, calls: Counter[Call], recording: Recording, cuda_graphs: bool
) -> None:
    sites = list(dict.fromkeys(call.site for call in calls))
    by_m: Counter[int] = Counter()
    for call, count in calls.items():
        by_m[call.m] += count
    races = race_kind(kind, sites, recording.input_of(next(iter(calls))), by_m, cuda_graphs)
    for site in sites:
        found.races[site] += [(kind, race) for race in races]
        found.choices[site] += choices_of(kind, races)


def _not_served(calls: Counter[Call], found: Selection) -> Counter[Call]:
    of_layer: dict[nn.Module, list[Choice]] = defaultdict(list)
    for site, choices in found.choices.items():
        for layer in site.layers:
            of_layer[layer] += choices

    def is_served(call: Call) -> bool:
        return any(
            each.least_m <= call.m <= each.most_m
            and (each.kind.dtype, each.kind.is_training) == (call.dtype, call.is_training)
            for layer in call.site.layers
            for each in of_layer[layer]
        )

    return Counter({call: count for call, count in calls.items() if not is_served(call)})
