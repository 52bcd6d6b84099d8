"""Which products the edge sets hold: both ends of every range, and every code of a narrow format.

A trial is some values of A and some of B, each of which is multiplied by all of the other's.
Nothing here depends on a problem's shape.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pipeline.formats import FORMATS, Format
from pipeline.numerics.codec import round_to, value_table
from pipeline.numerics.edges.reach import SMOOTH_EXPONENT, Reach

ONE = np.ones(1)
WIDEST_BAND = 64  # exponents that one partner serves
SAMPLED_EXPONENTS = 12  # of a format that has too many codes to try them all


@dataclass(frozen=True)
class Trial:
    """Of an operand's elements and its scales, only one has several values."""

    elements: tuple[np.ndarray, np.ndarray]
    scales: tuple[np.ndarray, np.ndarray] = (ONE, ONE)

    def size(self, side: int) -> int:
        return max(len(self.elements[side]), len(self.scales[side]))


Pair = tuple[np.ndarray, np.ndarray]


@functools.cache
def element_trials(format_a: str, format_b: str, reach: Reach) -> list[Trial]:
    """The most telling come first."""
    formats = FORMATS[format_a], FORMATS[format_b]
    a, b = (magnitudes(each, reach) for each in formats)
    pairs = [*_corners(a, b, formats), *_output_ends(a, b, formats, reach)]
    if reach.headroom > 1:  # a launch holds one of these, and they must all be of one size
        pairs = [(left[-1:], right[-1:]) for left, right in pairs if len(left) and len(right)]
        return _fair([Trial(pair) for pair in pairs], reach)
    pairs += [*_sweep(0, a, formats[1], reach), *_sweep(1, b, formats[0], reach)]
    trials = _fair([Trial(pair) for pair in pairs], reach)
    trials = [signed for trial in trials for signed in _with_signs(trial, reach)]
    return [*trials, Trial((-0.0 * ONE, ONE)), Trial((ONE, -0.0 * ONE))]


@functools.cache
def scale_trials(
    elements: tuple[str, str], scales: tuple[str | None, str | None], reach: Reach, longer: int
) -> list[Trial]:
    """None for an operand without such scales. `longer` is 0 if A has more lines than B, or 1."""
    formats = FORMATS[scales[0] or "bit"], FORMATS[scales[1] or "bit"]
    a, b = (_scale_values(each, reach) for each in scales)
    sign = np.copysign(ONE, reach.alpha)  # so that ReLU hides nothing
    trials = [Trial((ONE, sign), (a[[i]], b[[j]])) for i, j in ((0, -1), (-1, 0))]
    if reach.headroom > 1:
        return _fair(trials, reach)

    # The scales take the product to an end of D's range, and one side's elements take it across.
    near_one = magnitudes(crossing := FORMATS[elements[longer]], reach)
    if crossing.bits > 8:  # its sample may have none
        near_one = _admitted(np.array([0.5, 0.75, 1, 1.5, 2 - 2.0**-7, 4]), crossing, reach)
    near_one = near_one[(near_one >= 2.0**-10) & (near_one < 16)]
    near_one = near_one[np.unique(np.linspace(0, len(near_one) - 1, 24).astype(int))]
    near_one = np.insert(_ends_first(near_one), 1, near_one[near_one < 2][-1])  # it rounds up
    if not reach.activation.hides_negatives:
        near_one[2::3] *= -1
    output = reach.output
    for end in (_exponent(output.largest), output.min_exponent + 1 - output.precision):
        target = reach.sum_exponent(end) - _exponent(abs(reach.alpha) or 1)
        target = min(max(target, reach.sums.min_exponent), _exponent(reach.sums.largest))
        left = _nearest_power(target // 2 if scales[1] else target, formats[0])
        right = _nearest_power(target - _exponent(left[0]), formats[1])
        trials.append(Trial((sign, near_one) if longer else (near_one, sign), (left, right)))

    pairs = [(a[-1:], b[-1:]), (a[:1], b[:1])] if "e4m3" in scales else []
    for side, values in enumerate((a, b)):
        if scales[side] in ("e8m0", "e4m3"):
            pairs += _sweep(side, values, formats[1 - side], reach)
        if scales[side] == "e4m3":
            pairs.append((0 * ONE, ONE) if side == 0 else (ONE, 0 * ONE))
    return _fair(trials + [Trial((ONE, sign), pair) for pair in pairs], reach)


@functools.cache
def addend_values(format: str, factor: float, reach: Reach) -> np.ndarray:
    """Magnitudes for C or the bias, which `factor` multiplies."""
    values = magnitudes(FORMATS[format], reach)
    return _ends_first(values[replace(reach, alpha=factor).is_fair(values, ONE, ONE, ONE)])


def magnitudes(format: Format, reach: Reach) -> np.ndarray:
    """Ascending: every positive value of a narrow format, or a sample with both ends."""
    if format.bits <= 8:
        values = value_table(format.name)
    else:
        low, high, bits = format.min_exponent, _exponent(format.largest), format.precision
        exponents = {low + 1 - bits, low + 1 - min(bits, 8), low - 2, low - 1, low, high}
        exponents |= set(np.linspace(low, high, SAMPLED_EXPONENTS).astype(int).tolist())
        # The last significand is the largest, and the one before survives rounded inputs.
        significands = np.array([1, 1.5, 2 - 2.0**-7, 2 - 2.0 ** (1 - bits)])
        values = np.ldexp(significands, np.array(sorted(exponents))[:, None]).ravel()
        values = np.append(values, 2.0**low * (1 - 2.0 ** (1 - bits)))
        values = round_to(values, format.name)
    values = np.unique(values[np.isfinite(values) & (values > 0)])
    values = values[reach.admits(values, format)]
    return np.asarray(values[values <= reach.sums.largest / reach.headroom])


def _scale_values(format: str | None, reach: Reach) -> np.ndarray:
    if format != "fp32":
        return magnitudes(FORMATS[format], reach) if format else ONE
    # Kernels multiply these by alpha first.
    margin = math.ceil(abs(math.log2(abs(reach.alpha) or 1)) + math.log2(reach.headroom))
    margin = min(126, margin + bool(margin))
    top = 1.875 if reach.input_bits >= 4 and reach.headroom == 1 else 1
    return np.array([2.0 ** (margin - 126), 1, top * 2.0 ** (127 - margin)])


def _corners(a: np.ndarray, b: np.ndarray, formats: tuple[Format, Format]) -> Iterator[Pair]:
    top_a, top_b = (
        _nearest_power(_exponent(x[-1]), f) for x, f in zip((a, b), formats, strict=True)
    )
    yield from ((a[:1], top_b), (top_a, b[:1]))
    yield from ((a[-1:], b[-1:]), (a[:1], b[:1]))
    # The largest of each, brought back into range.
    yield a[-1:], _nearest_power(-_exponent(a[-1]), formats[1])
    yield _nearest_power(-_exponent(b[-1]), formats[0]), b[-1:]


def _output_ends(
    a: np.ndarray, b: np.ndarray, formats: tuple[Format, Format], reach: Reach
) -> Iterator[Pair]:
    """Products around D's largest value, and among and under its subnormals."""
    output, shift = reach.output, _exponent(abs(reach.alpha) or 1)
    high, low = _exponent(output.largest), output.min_exponent
    lowest = low + 1 - output.precision
    significands = np.array([1, 1.5, 1.75, 2 - 2.0 ** (1 - formats[0].precision)])
    for end in (high + 2, low - 1, high, lowest, lowest - 1, high + 1):
        target = reach.sum_exponent(end) - shift
        # About half of the exponent from each side, where their normal ranges allow it.
        right = np.clip(target // 2, formats[1].min_exponent, _exponent(b[-1]))
        left = np.clip(target - right, formats[0].min_exponent, _exponent(a[-1]))
        values = _admitted(np.ldexp(significands, left), formats[0], reach)
        yield values, _nearest_power(target - left, formats[1])

    # The closest products on either side of the value from which D overflows.
    limit = np.longdouble(output.largest) + 2.0 ** (high - output.precision)
    limit /= abs(reach.alpha) or 1
    exponent = min(_exponent(a[-1]) - 1, (high - shift) // 2)
    lefts = _admitted(np.ldexp(1 + np.arange(128) / 128, exponent), formats[0], reach)
    with np.errstate(over="ignore"):
        rights = round_to((limit / lefts).astype(float), formats[1].name)
    usable = np.isfinite(rights) & (rights > 0)
    usable[usable] = reach.admits(rights[usable], formats[1])
    gaps = lefts.astype(np.longdouble) * rights - limit
    for side in (gaps < 0, gaps >= 0):
        if (usable & side).any():
            best = [np.argmin(np.where(usable & side, np.abs(gaps), np.inf))]
            yield lefts[best], rights[best]


def _sweep(side: int, values: np.ndarray, partner: Format, reach: Reach) -> Iterator[Pair]:
    """Bands of an operand's values, each with the power of two that brings it into D's range."""
    output = reach.output
    low, high = map(reach.sum_exponent, (output.min_exponent, _exponent(output.largest) - 1))
    if reach.narrow_sums:
        low, high = max(low, -14), min(high, 14)
    if reach.activation.is_smooth:
        low, high = max(low, -SMOOTH_EXPONENT), min(high, SMOOTH_EXPONENT)
    width = min(WIDEST_BAND, high - low - 2)
    centre = (low + high) // 2 - _exponent(abs(reach.alpha) or 1)
    exponents = np.frexp(values)[1] - 1
    bands = (exponents - exponents[0]) // width
    for band in _ends_first(np.unique(bands)):
        chosen = bands == band
        middle = (exponents[chosen].min() + exponents[chosen].max()) // 2
        pair = _ends_first(values[chosen]), _nearest_power(centre - middle, partner)
        yield pair if side == 0 else (pair[1], pair[0])


def _fair(trials: list[Trial], reach: Reach) -> list[Trial]:
    """Without the values that an honest kernel could get wrong. One side has a single value."""
    kept = []
    for trial in trials:
        factors = (*trial.elements, *trial.scales)
        if all(map(len, factors)) and (fair := reach.is_fair(*factors)).any():
            a, b, scale_a, scale_b = (each[fair] if len(each) > 1 else each for each in factors)
            kept.append(Trial((a, b), (scale_a, scale_b)))
    return kept


def _with_signs(trial: Trial, reach: Reach) -> Iterator[Trial]:
    a, b = trial.elements
    if reach.activation.hides_negatives:
        b = b * math.copysign(1, reach.alpha)
        yield from (Trial((a, b)), Trial((-a, -b)), Trial((-a[:1], b[:1])))
    elif len(b) > 1:
        yield Trial((a, np.stack([b, -b], 1).ravel()))
    else:
        yield Trial((np.stack([a, -a], 1).ravel(), b))


def _admitted(values: np.ndarray, format: Format, reach: Reach) -> np.ndarray:
    values = np.unique(round_to(values, format.name))
    values = values[np.isfinite(values) & (values > 0)]
    return np.asarray(values[reach.admits(values, format)])


def _ends_first(values: np.ndarray) -> np.ndarray:
    """The first, the last, the second and so on, for a shape that has no room for them all."""
    return np.stack([values, values[::-1]], 1).ravel()[: len(values)]


def _nearest_power(exponent: int, format: Format) -> np.ndarray:
    """Of two, among the format's numbers that are normal in fp32 too."""
    least = max(format.min_exponent, -1022 if format.bits == 64 else -126)
    return np.ldexp(ONE, min(max(int(exponent), least), _exponent(format.largest)))


def _exponent(value: float) -> int:
    return math.frexp(value)[1] - 1
