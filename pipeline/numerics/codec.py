"""Between values and the raw codes of a format. Codes are unsigned integers, one an element."""

import functools

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.float_mode import default_float_mode


@functools.cache
def value_type(format: str) -> np.dtype:
    # Registers the narrow types with numpy. It takes half a second, and only the worker needs it.
    import ml_dtypes  # noqa: F401

    return np.dtype(FORMATS[format].numpy_name)


def code_type(format: str) -> np.dtype:
    return np.dtype(f"u{max(1, FORMATS[format].bits // 8)}")


def half_gap(values: np.ndarray, format: str) -> np.ndarray:
    """Half the distance between the format's neighbours around each value."""
    spec = FORMATS[format]
    if spec.is_integer:
        return np.full(np.shape(values), 0.5)
    exponent = np.where(values == 0, spec.min_exponent, np.frexp(values)[1] - 1)
    return np.asarray(np.ldexp(1.0, np.maximum(exponent, spec.min_exponent) - spec.precision))


def round_to(values: np.ndarray, format: str) -> np.ndarray:
    """Round once, to nearest even. Casts from float64 round twice in some ml_dtypes releases."""
    spec = FORMATS[format]
    if spec.is_integer:
        return np.asarray(np.clip(np.rint(values), spec.lowest, spec.largest))
    if format == "fp64":
        return values
    with np.errstate(invalid="ignore"):
        gap = 2 * half_gap(values, format)
        rounded = np.rint(values / gap) * gap
        beyond = spec.largest if spec.saturates else np.inf
        return np.where(np.abs(rounded) > spec.largest, np.copysign(beyond, rounded), rounded)


def encode(values: np.ndarray, format: str) -> np.ndarray:
    spec = FORMATS[format]
    if spec.is_integer or format == "tf32" or (values.dtype == np.float64 and spec.bits < 32):
        values = round_to(values, format)
    elif spec.saturates:
        values = np.clip(values, -spec.largest, spec.largest)  # the cast would give NaN
    if spec.is_integer and spec.bits == 4:
        return values.astype(np.int8).view(np.uint8) & 15
    with np.errstate(over="ignore"):
        return values.astype(value_type(format)).view(code_type(format))


def decode(codes: np.ndarray, format: str) -> np.ndarray:
    """As float64, which holds every format exactly."""
    if FORMATS[format].bits <= 16:
        return value_table(format).take(codes)
    with np.errstate(invalid="ignore"):
        return codes.view(value_type(format)).astype(np.float64)


@functools.cache
@default_float_mode()
def value_table(format: str) -> np.ndarray:
    """The value of every code of a format of up to 16 bits."""
    codes = np.arange(2 ** FORMATS[format].bits).astype(code_type(format))
    with np.errstate(invalid="ignore"):
        return codes.view(value_type(format)).astype(np.float64)


def padding_code(format: str) -> int:
    """NaN where the format has one, so that reading an input's padding shows in the output."""
    spec = FORMATS[format]
    filler = spec.largest if spec.is_integer or format == "e2m1" else np.nan
    return int(np.array(filler).astype(value_type(format)).view(code_type(format)))
