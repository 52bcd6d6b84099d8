"""The measured times of variants, and the library's own estimates of them."""

import ctypes
import json
import lzma
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cost_model.kernels import ARCH, problem_of
from pipeline.backends.abi import c_problem
from pipeline.compiler.cache import build_library
from pipeline.workloads.drawn import CLASSES

HERE = Path(__file__).parent
MEASUREMENTS = HERE / "measurements.jsonl.xz"
DENSE, WEIGHT_ONLY = HERE / "bridge.cu", HERE / "weights_bridge.cu"
HELD_OUT_EVERY = 4
LEVEL_WEIGHT = 0.3  # of an error that all of a case's variants share, which changes no choice
EVERY_FAMILY = dict.fromkeys(("dense", "batches", "microscaled"), 1.0)
THICKEST_BATCH = 256  # as in is_thin_batch of correction.h
MICROSCALED = ("mxfp4", "mxfp8", "nvfp4")


def family_of(fields: Mapping[str, Any]) -> str:
    """Names the network that corrects a case's estimates."""
    if fields["dtype"] in MICROSCALED:
        return "microscaled"
    is_thin = min(fields[side] for side in "mnk") <= THICKEST_BATCH
    return "batches" if fields.get("batch", 1) > 1 and is_thin else "dense"


@dataclass(frozen=True)
class Case:
    fields: dict[str, Any]
    held_out: bool
    points: slice
    variants: list[str]

    @property
    def group(self) -> str:
        if "groups" in self.fields:
            kind = "experts"
        elif self.fields.get("batch", 1) > 1:
            kind = "attention"
        elif "layout" in self.fields or "epilogue" in self.fields:
            kind = "training"
        else:
            fitting = (name for name, (_, most) in CLASSES.items() if self.fields["m"] <= most)
            kind = next(fitting, "large")
        return f"{self.fields['dtype']} {kind}"


def read_rows(files: Sequence[Path]) -> Iterator[dict[str, Any]]:
    for file in files:
        with (lzma.open if file.suffix == ".xz" else open)(file, "rt") as lines:
            yield from map(json.loads, lines)


class Points:
    """One for each measured variant of each case, if the bridge's model knows it."""

    def __init__(
        self, files: Sequence[Path], bridge: Path, shares: Mapping[str, float] = EVERY_FAMILY
    ) -> None:
        """`shares` names the families to take, and how much a case of each counts."""
        self._bridge = ctypes.CDLL(str(build_library([bridge], ARCH).path))
        self._bridge.clear_points()  # a process loads it only once, so earlier Points end here
        self._bridge.add_point.restype = ctypes.c_bool
        self._problems: list[object] = []  # which the bridge points into
        self.cases: list[Case] = []
        times_us: list[float] = []
        for row in read_rows(files):
            if family_of(row["case"]) not in shares:
                continue
            self._problems.append(problem := ctypes.byref(c_problem(problem_of(row["case"]))))
            timed = {name: time for name, time in row["times_us"].items() if time}
            ours = [name for name in timed if self._bridge.add_point(problem, name.encode())]
            if not ours:
                continue
            points = slice(len(times_us), len(times_us) + len(ours))
            times_us += [timed[name] for name in ours]
            held_out = row["draw"] is not None and row["draw"] % HELD_OUT_EVERY == 0
            self.cases.append(Case(row["case"], held_out, points, ours))
        self.times_us = np.array(times_us)

        # A choice is made among a case's fastest variants, so those count most.
        self._case_of, self.weights = np.zeros(len(times_us), int), np.zeros(len(times_us))
        for index, case in enumerate(self.cases):
            own_us = self.times_us[case.points]
            self._case_of[case.points] = index
            share = 0 if case.held_out else shares[family_of(case.fields)]
            self.weights[case.points] = share * (0.2 + (own_us.min() / own_us) ** 8)
        self._totals = np.maximum(np.bincount(self._case_of, self.weights), 1e-9)

    def estimate(self, constants: Mapping[str, float]) -> tuple[np.ndarray, np.ndarray]:
        """Times in microseconds, and traits. The constants are in their header's order."""
        times_us = np.empty_like(self.times_us)
        traits = np.empty((len(times_us), self._bridge.count_traits()), np.float32)
        values = np.array(list(constants.values()))
        self._bridge.estimate_points(values.ctypes, times_us.ctypes, traits.ctypes)
        return times_us, traits

    def ranked_us(self) -> np.ndarray:
        """The times by which the library ranks, with the model that it was compiled with."""
        times_us = np.empty_like(self.times_us)
        self._bridge.rank_points(times_us.ctypes)
        return times_us

    def levelled(self, errors: np.ndarray) -> np.ndarray:
        """Without most of each case's mean error."""
        levels = np.bincount(self._case_of, self.weights * errors) / self._totals
        return np.asarray(errors - (1 - LEVEL_WEIGHT) * levels[self._case_of])
