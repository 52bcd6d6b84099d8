"""The whole GEMM on numpy arrays around one plain product: widen, multiply, finish, round."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.formats import FORMATS
from pipeline.numerics.codec import value_type
from pipeline.problem import Activation, Problem, Role

# Fills out[M,N] from a[M,K] and b[K,N], which have its type and may have a batch axis.
Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray], object]

FORMAT_OF_TYPE = {value_type(name): format for name, format in FORMATS.items() if name != "tf32"}
GELU_SLOPE, GELU_CUBIC = 0.7978845608028654, 0.044715


def separate_pass(problem: Problem) -> str | None:
    """For a result's `route`."""
    return "swiglu in a separate pass" if problem.activation is Activation.SWIGLU else None


def whole_gemm(multiply: Multiply) -> Callable[..., None]:
    def gemm(a: np.ndarray, b: np.ndarray, d: np.ndarray, problem: Problem, **given: Any) -> None:
        # float64 holds int8's sums exactly, and has a BLAS behind it.
        wide = np.float32 if problem.accumulator.startswith("fp32") else np.float64
        a = _widen(a, wide, problem, Role.SCALE_A, given)
        b = _widen(b, wide, problem, Role.SCALE_B, given)
        shape = (*d.shape[:-1], problem.n)
        x = d if (d.dtype, d.shape) == (wide, shape) else np.empty(shape, wide)
        if problem.groups:
            for weights, (first, last) in zip(b, pairwise(given["group_offsets"]), strict=True):
                multiply(a[first:last], weights, x[first:last])
        else:
            multiply(a, b, x)
        if problem.alpha != 1:
            x *= problem.alpha
        if problem.beta:
            x += problem.beta * given["c"].astype(wide)
        if "bias" in given:
            x += given["bias"].astype(wide)
        if given.get("activation") == "swiglu":
            x = _swiglu(x, d if d.dtype == wide else np.empty_like(d, wide))
        _activate(x, given)
        for name, terms, axis in (("sum_d", x, -2), ("sum_a", a, -1), ("sum_b", b, -2)):
            if name in given:
                _store(given[name], terms.sum(axis))
        if x is not d:
            _store(d, x)

    return gemm


def _widen(
    codes: np.ndarray, wide: type, problem: Problem, role: Role, given: dict[str, Any]
) -> np.ndarray:
    values: np.ndarray = codes.astype(wide, copy=False)

    def by_element(blocks: np.ndarray) -> np.ndarray:
        blocks = blocks.astype(wide)
        if role not in problem.tensors:
            return blocks
        if "scale_index" in given:
            return np.take_along_axis(blocks, given["scale_index"][..., None], -2)
        (down, across), (rows, cols) = problem.tensors[role].block, values.shape[-2:]
        return blocks.repeat(down, -2)[..., :rows, :].repeat(across, -1)[..., :cols]

    if role is Role.SCALE_B and "zero_b" in given:
        values -= by_element(given["zero_b"])
    if role.key in given:
        values *= by_element(given[role.key])
    if f"tensor_{role.key}" in given:
        values *= given[f"tensor_{role.key}"]
    return values


def _activate(x: np.ndarray, given: dict[str, Any]) -> None:
    activation, saved = given.get("activation"), given.get("aux_out")
    if activation == "relu":
        if saved is not None:
            saved[...] = np.packbits(x > 0, axis=-1, bitorder="little")
        np.maximum(x, 0, out=x)
    elif activation == "gelu":
        if saved is not None:
            _store(saved, x)
        x *= 0.5 + 0.5 * np.tanh(GELU_SLOPE * (x + GELU_CUBIC * x * x * x))
    elif activation == "drelu":
        x *= np.unpackbits(given["aux_in"], axis=-1, count=x.shape[-1], bitorder="little")
    elif activation == "dgelu":
        z = given["aux_in"].astype(x.dtype)
        t = np.tanh(GELU_SLOPE * (z + GELU_CUBIC * z * z * z))
        x *= 0.5 + 0.5 * t + 0.5 * z * (1 - t * t) * GELU_SLOPE * (1 + 3 * GELU_CUBIC * z * z)


def _swiglu(x: np.ndarray, out: np.ndarray) -> np.ndarray:
    gate, up = np.split(x, 2, axis=-1)
    with np.errstate(over="ignore"):
        np.exp(np.negative(gate, out=out), out=out)
    out += 1
    np.divide(gate, out, out=out)
    out *= up
    return out


def _store(target: np.ndarray, values: np.ndarray) -> None:
    format = FORMAT_OF_TYPE[target.dtype]
    with np.errstate(over="ignore"):
        target[...] = values.clip(-format.largest, format.largest) if format.saturates else values
