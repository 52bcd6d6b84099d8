"""From `gemm`'s arguments to the problem that they pose. Raises ValueError."""

from typing import Any, NamedTuple, get_args

from pipeline.api.frameworks import Framework, framework_of
from pipeline.api.matrices import Matrix
from pipeline.api.recipes import recipe_of
from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.problem import EPILOGUES, Activation, Dtype, Problem, Request, Role, make_problem
from pipeline.problem.dtypes import OutputFormat

OUTPUT_FORMATS = get_args(OutputFormat)
SCALES = ("scale_a", "scale_b", "tensor_scale_a", "tensor_scale_b", "zero_b")


class Options(NamedTuple):
    """The arguments that are no arrays."""

    alpha: float
    beta: float
    activation: str | None
    variant: str | None
    groups: tuple[int, ...] = ()
    weights: Problem | None = None  # one with the same B, where that is from pipeline.quantize


def require_plain_arrays(framework: Framework, arrays: dict[str, Any]) -> None:
    """Raises TypeError too."""
    for name, array in arrays.items():
        if framework_of(type(array)) is not framework:
            raise TypeError(f"all of gemm's arrays must come from one library, and {name} does not")
        framework.require_plain(name, array)


def activation_named(activation: str | None) -> Activation:
    if activation not in (None, "relu", "gelu", "swiglu"):
        raise ValueError(f'activation is "relu", "gelu", "swiglu" or None, not {activation!r}')
    return EPILOGUES[activation or "none"].activation


def usual_output(given: dict[str, Matrix], options: Options) -> tuple[tuple[int, ...], str]:
    """The shape of a product that has no `out`, and numpy's name for its type."""
    *leading, n = _sums_shape(given, options.groups)
    shape = (*leading, activation_named(options.activation).output_columns(n))
    format = FORMATS[given["a"].format]
    if format.name == "int8" and not given.keys() & SCALES:
        return shape, "int32"
    return shape, "bfloat16" if format.bits <= 8 else format.numpy_name


def problem_of(given: dict[str, Matrix], options: Options) -> tuple[Problem, list[Role]]:
    """Also the role of each of `given`, which holds a, b, out and whatever else there is."""
    *batch, m, n = shape = _sums_shape(given, options.groups)
    k = given["a"].shape[-1]
    if bool(options.beta) != ("c" in given):
        raise ValueError("c and a beta other than 0 go together")
    for name, wanted in (("out", usual_output(given, options)[0]), ("c", shape)):
        if name in given and given[name].shape != wanted:
            what = "the product" if wanted == shape else "swiglu's result"
            raise ValueError(f"{name} is {given[name].shape}, but {what} is {wanted}")

    fields: dict[str, Any] = {}
    orders, formats = {}, {}
    for letter, name in (("a", "a"), ("b", "b"), ("c", "c"), ("d", "out")):
        if name in given:
            formats[letter] = given[name].format
            storage = given[name].storage(name)
            orders[letter], fields[f"ld{letter}"], fields[f"stride_{letter}"] = storage
    if orders.get("c", orders["d"]) != orders["d"]:
        raise ValueError("c and out must both be row-major or both column-major")
    scales = {name: (given[name].format, given[name].shape) for name in SCALES if name in given}
    _check_formats(formats, set(scales))
    recipe = recipe_of(formats, scales, m, n, k)
    if weights := options.weights:
        if formats["a"] != weights.a.format:
            raise ValueError(f"b was quantised for an a of {FORMATS[weights.a.format].numpy_name}")
        group = weights.b.group if weights.b.group < k else "row"
        recipe |= {"scale_b": weights.b.scaling, "group": group}
        orders["b"] = "t"
    epilogue = "_".join(filter(None, ("bias" if "bias" in given else "", options.activation)))
    request = Request(
        *(m, n, k, batch[0] if batch else 1, options.groups),
        layout=orders["a"] + orders["b"],
        out_layout=orders["d"],
        epilogue=epilogue,
        alpha=options.alpha,
        beta=options.beta,
        **fields,
    )
    try:
        problem = make_problem(request, Dtype(**recipe))
    except UsageError as error:
        raise ValueError(str(error)) from None
    if problem.why_undefined:
        raise ValueError(problem.why_undefined)
    return problem, _roles(problem, given)


def _sums_shape(given: dict[str, Matrix], groups: tuple[int, ...]) -> tuple[int, ...]:
    left, right = given["a"].shape, given["b"].shape
    if groups:
        if not (len(left) == 2 and right[:-1] == (len(groups), left[1]) and sum(groups) == left[0]):
            raise ValueError(
                f"with {len(groups)} groups of {sum(groups)} rows in all, gemm multiplies "
                f"[{sum(groups)},K] by [{len(groups)},K,N], and got {left} and {right}"
            )
    elif not (len(left) == len(right) in (2, 3) and left[:-2] + left[-1:] == right[:-1]):
        raise ValueError(
            f"gemm multiplies [M,K] by [K,N], or a batch of each, and got {left} and {right}"
        )
    if 0 in left + right:
        raise ValueError(f"gemm takes no empty arrays, and got {left} and {right}")
    return (*left[:-1], right[-1])


def _check_formats(formats: dict[str, str], scales: set[str]) -> None:
    for letter, name in (("c", "c"), ("d", "out")):
        if letter in formats and formats[letter] not in OUTPUT_FORMATS:
            known = ", ".join(FORMATS[each].numpy_name for each in OUTPUT_FORMATS)
            raise ValueError(
                f"{name} is {FORMATS[formats[letter]].numpy_name}, but must be one of {known}"
            )
    if formats["a"] in ("uint8", "e8m0") or formats["b"] == "e8m0":
        raise ValueError(
            "unsigned bytes are 4-bit codes and need their scales, and e8m0 is a scale"
        )
    integers = {"a": "int8", "b": "int8", "c": "int32", "d": "int32"}
    has_integers = any(FORMATS[each].is_integer for each in formats.values())
    if has_integers and not scales and not formats.items() <= integers.items():
        raise ValueError(
            "without scales, an integer product takes int8 for a and b, and int32 for c and out"
        )
    for name in "ab":
        if f"scale_{name}" in scales and FORMATS[formats[name]].bits > 8:
            raise ValueError(
                f"scale_{name} goes with an 8-bit or 4-bit {name}; for others use alpha"
            )


def _roles(problem: Problem, given: dict[str, Matrix]) -> list[Role]:
    roles = []
    for name, matrix in given.items():
        role = Role.D if name == "out" else Role[name.upper()]
        if role in (Role.SCALE_A, Role.SCALE_B) and role not in problem.tensors:
            role = Role[f"TENSOR_{role.name}"]
        if role not in problem.tensors:
            raise ValueError(f"{name} has no use with these operands")
        if role > Role.D:
            matrix.require_stored_as(name, problem.tensors[role])
        roles.append(role)
    if missing := problem.tensors.keys() - {*roles, Role.GROUP_OFFSETS}:
        raise ValueError(f"these operands also need {min(missing).key}")
    return roles
