"""Shapes that are slow for a reason that padding or another size would remove."""

import math
import re
from dataclasses import dataclass

import numpy as np

from pipeline.formats import FORMATS
from pipeline.problem.tensors import ceil_div
from pipeline.records.results import Result
from pipeline.reporting import wording
from pipeline.reporting.model.disturbance import is_disturbed
from pipeline.reporting.model.labels import NamedResult, grouped, leading_dimensions, shape, unit

ALIGNMENT_BITS = 128  # what vector loads and TMA need of a row's pitch
USUAL_TILE = (128, 128)
NEAR_OCTAVES = 1.5  # summed over M, N, K and the batch
MISALIGNED_KEEPS = 0.75  # of a neighbour's speed, or less, for a cliff
LAST_WAVE_KEEPS = 0.9
POOR_SHARE = 0.5  # of the roofline, where there is no neighbour to go by
LAUNCH_BOUND_US = 5  # at the roofline; less work than this never gets near it
SLOW_ANYWAY = 0.5  # a backend this far behind the baseline is slow on any shape


@dataclass(frozen=True)
class Cliff:
    entry: NamedResult
    cause: str
    evidence: str

    def __str__(self) -> str:
        return f"{self.entry.title}: {self.evidence}. {self.cause}."


def find_cliffs(entries: list[NamedResult]) -> list[Cliff]:
    """A cause in the shape counts only where the measurements show its cost."""
    timed = (entry for entry in entries if entry.row.tflops and not is_disturbed(entry.row))
    families = grouped(
        timed, lambda e: (e.backend, e.row.dtype, e.row.layout, e.row.timing, unit(e.row))
    )
    found = [cliff for family in families.values() for cliff in _in_family(family)]
    return sorted(found, key=lambda cliff: -(cliff.entry.row.time_us or 0) * cliff.entry.row.calls)


def _in_family(family: list[NamedResult]) -> list[Cliff]:
    causes = [(_misalignment(entry.row), _last_wave(entry.row)) for entry in family]
    sound = [entry.row for entry, cause in zip(family, causes, strict=True) if not any(cause)]
    positions = np.log2([_sizes(row) for row in sound]).reshape(-1, 4)
    found = []
    for entry, (misalignment, last_wave) in zip(family, causes, strict=True):
        if not (cause := misalignment or last_wave):
            continue
        octaves = np.abs(positions - np.log2(_sizes(entry.row))).sum(axis=1)
        if sound and octaves.min() <= NEAR_OCTAVES:
            keeps = MISALIGNED_KEEPS if misalignment else LAST_WAVE_KEEPS
            evidence = _against_neighbour(entry.row, sound[int(octaves.argmin())], keeps)
        else:
            evidence = _against_roofline(entry.row)
        if evidence:
            found.append(Cliff(entry, cause, evidence))
    return found


def _sizes(row: Result) -> list[float]:
    return [float(size) for size in (row.m, row.n, row.k, row.batch)]


def _against_neighbour(row: Result, neighbour: Result, keeps: float) -> str | None:
    if (row.tflops or 0) > keeps * (neighbour.tflops or 0):
        return None
    return (
        f"{wording.figure(row.tflops)} TFLOP/s, against {wording.figure(neighbour.tflops)} "
        f"at {shape(neighbour)}"
    )


def _against_roofline(row: Result) -> str | None:
    share = row.roofline_share or 0
    if row.hw == "cpu" or share * (row.time_us or 0) < LAUNCH_BOUND_US:
        return None
    if share > POOR_SHARE or (row.speedup or 1) < SLOW_ANYWAY:
        return None
    return f"{wording.percent(row.roofline_share)} of the roofline"


def _misalignment(row: Result) -> str | None:
    pitches = leading_dimensions(row)
    faults = []
    for operand in "abd":
        if stored := FORMATS.get(row.formats.get(operand, row.dtype)):
            ld, _ = pitches[f"ld{operand}"]
            step = ALIGNMENT_BITS // stored.bits
            if ld % step and ld > 1:
                faults.append(f"ld{operand}={ld} to {ceil_div(ld, step) * step}")
    if not faults:
        return None
    return f"Alignment: rows do not start on 16 bytes, so pad {', '.join(faults)}"


def _last_wave(row: Result) -> str | None:
    cores = row.environment.get("cores", "")
    if row.hw == "cpu" or row.groups or not cores.isdecimal() or not int(cores):
        return None
    named = re.search(r"([1-9]\d+)x([1-9]\d+)", row.variant or "")
    tile_m, tile_n = map(int, named.groups()) if named else USUAL_TILE
    if tile_m * tile_n < math.prod(USUAL_TILE):
        return None  # several small tiles share an SM, so they form no waves of this size
    if row.backend == "cublaslt" and row.out_layout == "n":
        tile_m, tile_n = tile_n, tile_m  # it computes a row-major D as its transpose
    tiles = ceil_div(row.m, tile_m) * ceil_div(row.n, tile_n) * row.batch
    full_waves, rest = divmod(tiles, int(cores))
    # After many full waves an empty one costs too little to matter.
    if not (1 <= full_waves <= 6 and 0 < rest <= int(cores) / 4):
        return None
    return (
        f"Nearly empty last wave: {tiles} tiles of {tile_m}x{tile_n}{'' if named else ' (assumed)'}"
        f" on {cores} SMs leave {rest} for wave {full_waves + 1}"
    )
