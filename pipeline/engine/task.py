"""What the engine is asked to measure."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.backends.loading import BuiltBackend
from pipeline.problem import Case
from pipeline.records.runs import Measurement
from pipeline.settings import BackendSpec, Settings


@dataclass(frozen=True)
class CaseTask:
    settings: Settings
    case: Case
    backends: list[BuiltBackend]
    finished: list[Measurement] = field(default_factory=list)  # they stopped, and stay stopped
    folder: Path | None = None  # for failing tensors and profiles; None to keep nothing
    saved_inputs: Path | None = None  # the timed ones, if they were generated beforehand
    keep_outputs: Path | None = None  # for a `validate` stage that runs by itself
    is_timed: bool = True


def options_for(spec: BackendSpec, settings: Settings) -> dict[str, object]:
    tune = settings.tune
    return {**spec.options, "search": spec.search or tune.search, "candidates": tune.candidates}
