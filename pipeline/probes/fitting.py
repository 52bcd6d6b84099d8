"""Finds the unit that best explains the experiments, knowing nothing of the GPU."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from pipeline.numerics.units import ROUNDINGS, BlockUnit, Fp64Unit, IntegerUnit, Unit
from pipeline.probes.instructions import Instruction
from pipeline.probes.tiles import Tiles, to_values

MOST_ALIGNMENT_BITS = 36
_PARTS = 3
Change = dict[str, Any]


def fit(experiments: Tiles) -> Unit:
    """Settle one property at a time, until none moves. Ties go to the plainer value."""
    instruction = experiments.instruction
    inputs, sums = instruction.inputs, instruction.sums
    a, b = (to_values(each[:, 0], inputs) for each in (experiments.a, experiments.b))
    c, d = (to_values(each[:, 0, 0], sums) for each in (experiments.c, experiments.d))

    @cache
    def missed(unit: Unit, part: int) -> int:
        at = slice(part, None, _PARTS)
        return int((unit.dot(a[at], b[at], c[at], inputs, sums) != d[at]).sum())

    def misses(unit: Unit) -> int:
        return sum(missed(unit, part) for part in range(_PARTS))

    def best_of(units: list[BlockUnit], to_beat: int) -> BlockUnit:
        """Most units are ruled out by the first part of the experiments."""
        return min((unit for unit in units if missed(unit, 0) <= to_beat), key=misses)

    def settled(unit: BlockUnit) -> BlockUnit:
        seen = set()
        while unit not in seen:
            seen.add(unit)
            for changes in _properties(instruction):
                unit = best_of([replace(unit, **change) for change in changes], misses(unit))
        return unit

    if inputs.is_integer:
        return min((IntegerUnit(), IntegerUnit(saturates=True)), key=misses)
    if inputs.name == "fp64":
        return min(map(Fp64Unit, (4, 2, 1)), key=misses)
    # One property can stand in for another and stall the search, so it may need several starts.
    best = BlockUnit()
    for rounding, alignment_bits in itertools.product(ROUNDINGS, (None, 24, 12)):
        best = min(
            best, settled(BlockUnit(None, None, alignment_bits, rounding=rounding)), key=misses
        )
        if not misses(best):
            break
    return best


def _properties(instruction: Instruction) -> Iterator[list[Change]]:
    """For each property, the values that it may take, plainest first."""
    sums = instruction.sums
    blocks = [size for size in (16, 8, 4, 2, 1) if size < instruction.depth]
    orders: list[tuple[int | None, int | None]] = [(block, None) for block in (None, *blocks)]
    orders += [(block, run) for block in blocks for run in blocks if run < block]
    yield [
        {"block": block, "run": run, "c_last": c_last}
        for c_last in (False, True)
        for block, run in orders
    ]
    yield [{"alignment_bits": bits} for bits in (None, *range(MOST_ALIGNMENT_BITS, 7, -1))]
    yield [{"accumulator_bits": bits} for bits in (None, *range(sums.precision - 1, 7, -1))]
    yield [{"rounding": rounding} for rounding in ROUNDINGS]
    yield [
        {"flushes_inputs": inputs, "flushes_sums": outputs}
        for inputs, outputs in itertools.product((False, True), repeat=2)
    ]
    if instruction.is_fp8:
        yield [{"as_fp16": False}, {"as_fp16": True}]
    least_bit = sums.min_exponent + 1 - sums.precision
    if 2 * (instruction.inputs.min_exponent + 1 - instruction.inputs.precision) < least_bit:
        yield [{"lowest_bit": bit} for bit in (None, *range(least_bit - 24, least_bit))]


def describe(unit: Unit, instruction: Instruction) -> dict[str, str]:
    """The table's columns."""
    depth, sums = instruction.depth, instruction.sums
    if isinstance(unit, IntegerUnit):
        overflow = "saturates" if unit.saturates else "wraps"
        return {"rounding": f"none; {overflow}", "accumulator bits": str(sums.bits)}
    if isinstance(unit, Fp64Unit):
        unit = BlockUnit(unit.block)
    if not isinstance(unit, BlockUnit):
        return {}
    flushing = {"inputs": unit.flushes_inputs, "sums": unit.flushes_sums}
    flushed = [name for name, flushes in flushing.items() if flushes]
    block = [str(min(unit.block or depth, depth))]
    block += [f"by {unit.run}s"] if unit.run else []
    block += ["C last"] if unit.c_last else []
    return {
        "block": ", ".join(block),
        "alignment bits": str(unit.alignment_bits or "all"),
        "rounding": unit.rounding,
        "subnormals": f"{' and '.join(flushed)} flushed" if flushed else "kept",
        "accumulator bits": str(unit.accumulator_bits or sums.precision),
    }
