"""Naming the usual mistakes in a SwiGLU kernel, by the output that each would give."""

from collections.abc import Iterator

import numpy as np

from pipeline.numerics.bounds import gelu, sigmoid

MATCHING_ERROR = 0.02  # relative to the output's norm: a few roundings to 16 bits
BETTER_FIT = 4  # times closer than the right answer


def swiglu_hint(sums: np.ndarray, bias: np.ndarray | None, got: np.ndarray) -> str | None:
    """`sums` are some rows of all N columns, with the bias in them."""
    with np.errstate(over="ignore", invalid="ignore"):
        right = np.linalg.norm(got - _swiglu(sums))
        errors = {hint: np.linalg.norm(got - values) for hint, values in _mistakes(sums, bias)}
        allowed = min(MATCHING_ERROR * np.linalg.norm(got), right / BETTER_FIT)
    hint = min(errors, key=lambda each: errors[each])
    return hint if errors[hint] < allowed else None


def _swiglu(sums: np.ndarray) -> np.ndarray:
    gate, up = np.split(sums, 2, axis=-1)
    return np.asarray(gate * sigmoid(gate) * up)


def _mistakes(sums: np.ndarray, bias: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
    gate, up = np.split(sums, 2, axis=-1)
    yield "gate and up are swapped: the gate is the first N/2 columns", _swiglu(np.c_[up, gate])
    yield (
        "it takes gate and up as alternate columns, but they are the two halves of N",
        _swiglu(np.c_[sums[:, ::2], sums[:, 1::2]]),
    )
    others = {"GELU": gelu(gate), "a sigmoid": sigmoid(gate), "ReLU": np.maximum(gate, 0)}
    for name, activated in (others | {"nothing": gate}).items():
        yield f"it applies {name} to the gate, and not silu", activated * up
    if bias is not None:
        first, second = np.split(bias, 2, axis=-1)
        yield "the bias is missing", _swiglu(sums - bias)
        yield "the gate's half of the bias is missing", _swiglu(np.c_[gate - first, up])
        yield "up's half of the bias is missing", _swiglu(np.c_[gate, up - second])
        yield "up has the gate's half of the bias", _swiglu(np.c_[gate, up - second + first])
