"""From arrays as they lie in memory to the problem that they pose. Raises ValueError."""

from typing import Any, get_args

from pipeline.api.frameworks import Framework, framework_of
from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.problem import EPILOGUES, Activation, Dtype, Problem, Request, Role, make_problem
from pipeline.problem.dtypes import OutputFormat

FORMAT_NAMED = {
    each.numpy_name: each.name
    for each in FORMATS.values()
    if each.bits >= 8 and each.name not in ("tf32", "e8m0")
}
OUTPUT_FORMATS = get_args(OutputFormat)


def format_of(array: Any) -> str:
    name = str(array.dtype).removeprefix("torch.")
    if name not in FORMAT_NAMED:
        raise ValueError(f"gemm takes {', '.join(FORMAT_NAMED)}, not {name}")
    return FORMAT_NAMED[name]


def require_plain_arrays(framework: Framework, arrays: dict[str, Any]) -> None:
    """Raises TypeError too."""
    for name, array in arrays.items():
        if framework_of(type(array)) is not framework:
            raise TypeError(f"all of gemm's arrays must come from one library, and {name} does not")
        framework.require_plain(name, array)


def usual_output(a: Any) -> str:
    """numpy's name for the type of a product that has no `out`."""
    format = format_of(a)
    is_fp8 = FORMATS[format].bits == 8 and format != "int8"
    return "bfloat16" if is_fp8 else "int32" if format == "int8" else FORMATS[format].numpy_name


def activation_named(activation: str | None) -> Activation:
    if activation not in (None, "relu", "gelu", "swiglu"):
        raise ValueError(f'activation is "relu", "gelu", "swiglu" or None, not {activation!r}')
    return EPILOGUES[activation or "none"].activation


def output_shape(a: Any, b: Any, activation: str | None = None) -> tuple[int, ...]:
    left, right = tuple(a.shape), tuple(b.shape)
    alike = len(left) == len(right) in (2, 3) and left[:-2] == right[:-2]
    if not (alike and left[-1] == right[-2]):
        raise ValueError(
            f"gemm multiplies [M,K] by [K,N], or a batch of each, and got {left} and {right}"
        )
    if 0 in left + right:
        raise ValueError(f"gemm takes no empty arrays, and got {left} and {right}")
    return (*left[:-1], activation_named(activation).output_columns(right[-1]))


def problem_of(
    framework: Framework,
    arrays: dict[str, Any],
    alpha: float,
    beta: float,
    activation: str | None,
) -> tuple[Problem, list[Role]]:
    """Also the role of each of `arrays`, which holds a, b, out and whatever else was given."""
    a, b, out = arrays["a"], arrays["b"], arrays["out"]
    *batch, m, n = shape = output_shape(a, b)
    if bool(beta) != ("c" in arrays):
        raise ValueError("c and a beta other than 0 go together")
    for name, wanted in (("out", output_shape(a, b, activation)), ("c", shape)):
        if name in arrays and tuple(arrays[name].shape) != wanted:
            what = "the product" if wanted == shape else "swiglu's result"
            raise ValueError(f"{name} is {tuple(arrays[name].shape)}, but {what} is {wanted}")
    if len({framework.ordinal(array) for array in arrays.values()}) > 1:
        raise ValueError("the arrays are on different devices")

    fields: dict[str, Any] = {}
    orders = {}
    for letter, name in (("a", "a"), ("b", "b"), ("c", "c"), ("d", "out")):
        if name in arrays:
            orders[letter], fields[f"ld{letter}"], stride = _storage(framework, name, arrays[name])
            fields[f"stride_{letter}"] = stride
    if orders.get("c", orders["d"]) != orders["d"]:
        raise ValueError("c and out must both be row-major or both column-major")
    formats: dict[str, Any] = {"a": format_of(a), "b": format_of(b), "d": format_of(out)}
    formats |= {"c": format_of(arrays["c"])} if beta else {}
    for name, outer in (("scale_a", -2), ("scale_b", -1)):
        if name in arrays:
            formats[name] = _scaling(name, tuple(arrays[name].shape), shape[outer], outer)
    _check_formats(formats)
    in_fp64 = "fp64" in formats.values()
    formats["accumulator"] = "int32" if formats["a"] == "int8" else "fp64" if in_fp64 else "fp32"
    request = Request(
        *(m, n, a.shape[-1], batch[0] if batch else 1),
        layout=orders["a"] + orders["b"],
        out_layout=orders["d"],
        epilogue="_".join(filter(None, ("bias" if "bias" in arrays else "", activation))) or "none",
        alpha=alpha,
        beta=beta,
        **fields,
    )
    try:
        problem = make_problem(request, Dtype("", **formats))
    except UsageError as error:
        raise ValueError(str(error)) from None
    if problem.why_undefined:
        raise ValueError(problem.why_undefined)

    roles = [_role(problem, name) for name in arrays]
    for role, (name, array) in zip(roles, arrays.items(), strict=True):
        if role > Role.D:
            _require_stored_as(framework, name, array, problem, role)
    return problem, roles


def _check_formats(formats: dict[str, str]) -> None:
    for letter, name in (("c", "c"), ("d", "out")):
        if letter in formats and formats[letter] not in OUTPUT_FORMATS:
            known = ", ".join(FORMATS[each].numpy_name for each in OUTPUT_FORMATS)
            raise ValueError(
                f"{name} is {FORMATS[formats[letter]].numpy_name}, but must be one of {known}"
            )
    integers = {"a": "int8", "b": "int8", "c": "int32", "d": "int32"}
    if (
        any(each.startswith("int") for each in formats.values())
        and not formats.items() <= integers.items()
    ):
        raise ValueError(
            "an integer product takes int8 for a and b, int32 for c and out, and no scales"
        )
    for name in "ab":
        if f"scale_{name}" in formats and FORMATS[formats[name]].bits > 8:
            raise ValueError(f"scale_{name} goes with an fp8 {name}; for a wider type use alpha")


def _role(problem: Problem, name: str) -> Role:
    role = Role.D if name == "out" else Role[name.upper()]
    return role if role in problem.tensors else Role[f"TENSOR_{role.name}"]


def _strides(framework: Framework, array: Any) -> list[float]:
    """In elements."""
    unit = FORMATS[format_of(array)].bits // 8 if framework.strides_count_bytes else 1
    return [step / unit for step in framework.signature(array)[1]]


def _storage(framework: Framework, name: str, array: Any) -> tuple[str, int | None, int | None]:
    """The order, the leading dimension and the batch stride. A stride of one line is no matter."""
    *batch, rows, cols = array.shape
    *between, down, across = strides = _strides(framework, array)
    stride = int(between[0]) if batch and batch[0] > 1 else None
    for order, lines, length, ld, step in (
        ("n", rows, cols, down, across),
        ("t", cols, rows, across, down),
    ):
        is_whole = not any(each % 1 for each in strides)
        if is_whole and (length == 1 or step == 1) and (lines == 1 or ld >= length):
            if stride is not None and stride < lines * (ld if lines > 1 else length):
                raise ValueError(
                    f"{name}'s matrices are broadcast, interleaved or in reverse order, and gemm "
                    "copies nothing. Make it contiguous first."
                )
            return order, int(ld) if lines > 1 else None, stride
    raise ValueError(
        f"{name} is neither row-major nor column-major, and gemm copies nothing. "
        "Make it contiguous first."
    )


def _scaling(name: str, shape: tuple[int, ...], outer_size: int, outer: int) -> str:
    if all(size == 1 for size in shape):
        return "tensor"
    if len(shape) < 2:
        raise ValueError(f"{name} needs both axes, such as [M,1] for A's rows or [1,N] for B's")
    if shape[outer] != outer_size:
        return "128x128"
    return "row" if shape[-3 - outer] == 1 else "1x128"


def _require_stored_as(
    framework: Framework, name: str, array: Any, problem: Problem, role: Role
) -> None:
    tensor = problem.tensors[role]
    wanted = [pair for pair in zip(tensor.shape, tensor.strides, strict=True) if pair[0] > 1]
    given = [
        each for each in zip(array.shape, _strides(framework, array), strict=True) if each[0] > 1
    ]
    if given != wanted or format_of(array) != tensor.format:
        raise ValueError(
            f"{name} must be {FORMATS[tensor.format].numpy_name} of shape {tensor.shape[1:]} with "
            f"strides {tensor.strides[1:]}, counted in elements"
        )
