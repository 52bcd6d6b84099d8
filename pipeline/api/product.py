"""`pipeline.assert_product`: holding an output that already exists to the error bound."""

from typing import Any

import numpy as np

from pipeline.api.describe import SCALES, activation_named
from pipeline.api.keywords import dtype_name
from pipeline.api.recipes import recipe_of
from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.numerics.check import check
from pipeline.numerics.codec import value_type
from pipeline.numerics.reference import cpu_reference
from pipeline.numerics.storage import Stored
from pipeline.numerics.user_inputs import user_set
from pipeline.presets import BuiltInPresets
from pipeline.problem import Case, Dtype, Precision, Request, Role, make_problem
from pipeline.problem.precision import likely_declarations

EXAMPLES = 4
FORMATS_BY_NUMPY_NAME = {each.numpy_name: name for name, each in FORMATS.items() if name != "tf32"}
OUTPUT_FORMATS = ("fp64", "fp32", "fp16", "bf16", "e4m3", "e5m2", "int32")
INPUT_FORMATS = (*OUTPUT_FORMATS[:-1], "e4m3fnuz", "e5m2fnuz", "e2m1", "int8")


def assert_product(
    a: Any,
    b: Any,
    d: Any,
    *,
    alpha: float = 1,
    beta: float = 0,
    activation: str | None = None,
    dtype: str | None = None,
    precision: str = "",
    **tensors: Any,
) -> None:
    """Raise an AssertionError unless d is activation(alpha · a @ b + beta · c + bias).

    Takes numpy, torch or CuPy arrays; leading axes broadcast as in matmul. `tensors` are c, bias
    and the scales, as `gemm` names them. Formats come from the arrays, and scale recipes from the
    scales' shapes unless `dtype` names a preset. Arguments that pose no product raise a ValueError.
    """
    __tracebackhide__ = True
    given = {"a": a, "b": b, "d": d} | {k: v for k, v in tensors.items() if v is not None}
    arrays = {name: _on_host(array) for name, array in given.items()}
    output = arrays.pop("d")
    if output.shape != (shape := _product_shape(arrays["a"].shape, arrays["b"].shape, activation)):
        raise AssertionError(f"d has shape {output.shape}, and the product has {shape}")
    if not output.size:
        return
    try:
        case, arrays = _case(arrays, output, dtype, alpha, beta, activation)
        inputs = user_set(case, {name: _widened(array) for name, array in arrays.items()})
    except UsageError as error:
        raise ValueError(str(error).removeprefix("inputs: ")) from None
    tensor = case.problem.tensors[Role.D]
    outputs = {Role.D: Stored.of_bytes(tensor, np.ascontiguousarray(output).reshape(-1).view("u1"))}
    declared = Precision.default(case.problem.accumulator).lowered(precision)
    finding = check(inputs, declared, outputs, cpu_reference)
    if not finding.reason:
        return
    lines = [finding.reason.replace(" on the timed inputs", "")]
    for wrong in finding.failure.examples[:EXAMPLES] if finding.failure else []:
        offset = (wrong.batch * tensor.rows + wrong.row) * tensor.cols + wrong.col
        index = ", ".join(map(str, np.unravel_index(offset, shape)))
        lines.append(f"  d[{index}]: expected {wrong.expected}, actual {wrong.actual}")
    for word in likely_declarations(case.problem):
        if not check(inputs, declared.lowered(word), outputs, cpu_reference).reason:
            lines.append(f"It passes with precision={f'{precision} {word}'.strip()!r}.")
            break
    raise AssertionError("\n".join(lines))


def _on_host(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # torch, whose narrow types numpy cannot be handed
        tensor, name = array.detach().cpu().resolve_neg(), str(array.dtype).removeprefix("torch.")
        kind = value_type(FORMATS_BY_NUMPY_NAME[name]) if name in FORMATS_BY_NUMPY_NAME else name
        return np.asarray((tensor.double() if tensor.is_floating_point() else tensor).numpy(), kind)
    return np.asarray(array.get() if hasattr(array, "__cuda_array_interface__") else array)


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.itemsize < 4 and array.dtype.kind != "u" else array


def _product_shape(
    a: tuple[int, ...], b: tuple[int, ...], activation: str | None
) -> tuple[int, ...]:
    if not (a and b and a[-1] == b[-min(len(b), 2)]):
        raise ValueError(f"a is {a} and b is {b}, but they must be [M,K] and [K,N]")
    if activation == "swiglu" and (len(b) < 2 or b[-1] % 2):
        raise ValueError(f"b is {b}, but swiglu needs an even N: the gate's columns and then up's")
    width = activation_named(activation).output_columns(b[-1])
    return (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *([width] if len(b) > 1 else []))


def _case(
    arrays: dict[str, np.ndarray],
    output: np.ndarray,
    dtype: str | None,
    alpha: float,
    beta: float,
    activation: str | None,
) -> tuple[Case, dict[str, np.ndarray]]:
    """Also the arrays, with all their leading axes made into one, or into A's rows."""
    if unknown := arrays.keys() - {"a", "b", "c", "bias", *SCALES}:
        raise TypeError(f"assert_product takes no keyword {min(unknown)}")
    if bool(beta) != ("c" in arrays):
        raise ValueError("c and a beta other than 0 go together")
    a, b = np.atleast_2d(arrays["a"]), arrays["b"]
    b = b[:, None] if b.ndim == 1 else b
    if b.ndim == 2:
        a = a.reshape(-1, a.shape[-1])
    leading = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, leading + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (a, b))
    (batch, m, k), n = a.shape, b.shape[-1]
    arrays = arrays | {"a": a, "b": b}
    if beta:
        shape = (*output.shape[:-1], n) if activation == "swiglu" else output.shape
        arrays["c"] = np.broadcast_to(arrays["c"], shape).reshape(batch, m, n)

    formats = {"d": _format("d", output, OUTPUT_FORMATS)}
    if dtype:
        fields = BuiltInPresets().group_file("dtype", dtype_name(dtype)) | formats
    else:
        formats["a"] = _format("a", arrays["a"], INPUT_FORMATS)
        formats["b"] = _format("b", arrays["b"], (*INPUT_FORMATS, "int4", "uint4", "uint8"))
        scales = {
            name: (FORMATS_BY_NUMPY_NAME.get(arrays[name].dtype.name, ""), arrays[name].shape)
            for name in arrays.keys() & SCALES
        }
        fields = recipe_of(formats, scales, m, n, k)
    if "bias" in arrays and not beta:  # as C, which unlike a bias may have a format of its own
        arrays["c"], beta = np.broadcast_to(arrays.pop("bias"), (batch, m, n)), 1
    if beta:
        fields["c"] = _format("c", arrays["c"], OUTPUT_FORMATS)
    epilogue = "_".join(filter(None, ("bias" if "bias" in arrays else None, activation))) or "none"
    request = Request(m, n, k, batch, layout="nn", epilogue=epilogue, alpha=alpha, beta=beta)
    problem = make_problem(request, Dtype(**fields))
    if problem.why_undefined:
        raise ValueError(problem.why_undefined)
    return Case(problem), arrays


def _format(name: str, array: np.ndarray, allowed: tuple[str, ...]) -> str:
    if (format := FORMATS_BY_NUMPY_NAME.get(array.dtype.name)) not in allowed:
        raise ValueError(f"{name} is {array.dtype.name}, and must be one of {', '.join(allowed)}")
    return str(format)
