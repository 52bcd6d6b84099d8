"""`pipeline.gemm`: plan once for each kind of call, then only hand over addresses."""

import math
import operator
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.api.describe import SCALES, Options, problem_of, require_plain_arrays, usual_output
from pipeline.api.frameworks import CPU, Allocate, Framework, framework_of
from pipeline.api.launcher import GPU_ALIGNMENT, Launch, launcher
from pipeline.api.matrices import Matrix, matrices_of, packed_along
from pipeline.api.overlap import OUT, Extent, refuse_overlap
from pipeline.api.plans import MOST_PLANS, planning
from pipeline.problem import Role

_OPERANDS = ("a", "b", "out")
_EXTRAS = ("c", "bias", *SCALES)
_NUMBERS = (int, float)


@dataclass(frozen=True, slots=True, eq=False)
class Call:
    launch: Launch
    extents: tuple[Extent, ...]
    new_output: Allocate
    alignment: int
    offsets: Any  # the first row of each group, on the device


_calls: dict[tuple[Any, ...], Call] = {}
_captured: set[Call] = set()  # a graph reads their offsets for as long as it lives


def gemm(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    alpha: float = 1,
    beta: float = 0,
    c: Any = None,
    bias: Any = None,
    activation: str | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    tensor_scale_a: Any = None,
    tensor_scale_b: Any = None,
    zero_b: Any = None,
    groups: Any = None,
    variant: str | None = None,
) -> Any:
    """out = activation(alpha · a @ b + beta · c + bias), on the caller's current stream.

    Takes torch, CuPy or numpy arrays, row-major or column-major, where they lie. `b` may come from
    `pipeline.quantize`. With `groups`, each that many rows of `a` meet the next matrix of `b`. Runs
    `hopper` on an H100 or H200, `numba_cuda` on other NVIDIA cards and `native` on a CPU, and
    raises Unsupported for what they cannot do.
    """
    framework = framework_of(type(a))
    if type(alpha) not in _NUMBERS or type(beta) not in _NUMBERS:
        alpha, beta = _number("alpha", alpha), _number("beta", beta)
    options: tuple[Any, ...] = (alpha, beta, activation, variant)
    names: tuple[str, ...] = ()
    arrays, prepared = [a, b], 0
    if not (c is bias is scale_a is scale_b is tensor_scale_a is tensor_scale_b is zero_b is None):
        given = zip(_EXTRAS, (c, bias, scale_a, scale_b, tensor_scale_a, tensor_scale_b, zero_b))  # noqa: B905
        extras = {name: each for name, each in given if each is not None}
        names = tuple(extras)
        if scale_a is not None or scale_b is not None:
            arrays = [packed_along(-1, a), packed_along(-2, b)]
        # A numpy scalar has no lasting address.
        arrays += [np.asarray(x) if isinstance(x, np.generic) else x for x in extras.values()]
    if type(b) is not type(a) and (packed := _quantized(b)):
        if groups is not None or {"scale_b", "tensor_scale_b", "zero_b"} & {*names}:
            raise ValueError("a b from pipeline.quantize has its own scales, and no groups")
        (weights, packed_for, its_names), (arrays[1], *scales) = packed.as_operand, packed.stored
        if (held := packed.prepared_for(activation)) is not None:
            prepared = held.data_ptr()
        options = (alpha, beta, activation, packed_for or variant, (), weights)
        arrays, names = arrays + scales, names + its_names
    elif groups is not None:
        options += (_row_counts(groups),)
    if out is not None:
        arrays.insert(OUT, out)
    try:
        call = _calls.get(key := (options, names, *map(framework.signature, arrays)))
    except (AttributeError, RuntimeError):
        require_plain_arrays(framework, _named(arrays, names))
        raise
    if call is None:
        call = _planned(framework, _named(arrays, names), Options(*options), bool(prepared))
        if len(_calls) >= MOST_PLANS:
            _calls.clear()
        _calls[key] = call

    if framework.needs_gradient(arrays):
        warnings.warn(
            "gemm records no gradients, and one of its tensors requires them. Use pipeline.linear, "
            "or call gemm under torch.no_grad() if none are wanted.",
            stacklevel=2,
        )
    if is_new := out is None:
        arrays.insert(OUT, out := call.new_output(a))
    addresses = list(map(framework.address, arrays))
    if 0 in addresses:
        raise ValueError(f"{call.extents[addresses.index(0)].name} has no memory behind it")
    if math.gcd(*addresses) % call.alignment:
        raise ValueError("on a GPU every array must start at a multiple of 16 bytes")
    if not is_new:
        refuse_overlap(call.extents, addresses)
        framework.mark_written(out)
    if call.offsets is not None:
        addresses.append(framework.address(call.offsets))
        if call.alignment > 1 and framework.is_capturing():
            _captured.add(call)
    call.launch(*addresses, prepared=prepared)
    return out


def _quantized(b: Any) -> Any:
    """What pipeline.quantize made, if b is that or its transpose. Its class needs torch."""
    name = type(b).__name__
    return b if name == "QuantizedWeight" else b.T if name == "TransposedWeight" else None


def _named(arrays: list[Any], extras: tuple[str, ...]) -> dict[str, Any]:
    return dict(zip((*_OPERANDS[: len(arrays) - len(extras)], *extras), arrays, strict=True))


def _number(name: str, value: Any) -> float:
    """An array's value as it is now, since the array may change before the next call."""
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be one number, not {value!r}")
    return float(value.item() if hasattr(value, "item") else value)


def _row_counts(groups: Any) -> tuple[int, ...]:
    try:
        counts = tuple(
            map(operator.index, groups.tolist() if hasattr(groups, "tolist") else groups)
        )
    except TypeError:
        raise TypeError(f"groups must list whole numbers of rows, not {groups!r}") from None
    if not counts or min(counts) < 0:
        raise ValueError(f"groups must list one or more counts of 0 rows or more, not {groups!r}")
    return counts


def _planned(
    framework: Framework, arrays: dict[str, Any], options: Options, is_prepared: bool
) -> Call:
    require_plain_arrays(framework, arrays)
    if len({framework.ordinal(array) for array in arrays.values()}) > 1:
        raise ValueError("the arrays are on different devices")
    a, ordinal, given = arrays["a"], framework.ordinal(arrays["a"]), matrices_of(framework, arrays)
    if options.weights:
        given |= {
            role.key: Matrix.like(each)
            for role, each in options.weights.inputs.items()
            if role is not Role.A
        }
    if (out := arrays.get("out")) is None:
        shape, dtype = usual_output(given, options)
        out = framework.allocator(shape, framework.dtype_named(dtype), a.dtype)(a)
        given = {"a": given["a"], "b": given["b"], "out": Matrix.of(framework, out)} | given
    if not getattr(getattr(out, "flags", None), "writeable", True):
        raise ValueError("out is read-only")
    problem, roles = problem_of(given, options)
    extents = tuple(
        Extent.of(name, problem.tensors[role]) for name, role in zip(given, roles, strict=True)
    )
    offsets = None
    with planning(framework, ordinal) as kernels:
        plan = kernels.backend.own_plan(problem, options.variant or kernels.best_variant(problem))
        if options.groups:
            offsets = framework.uploaded(np.cumsum([0, *options.groups], dtype=np.int32), a)
            roles.append(Role.GROUP_OFFSETS)
    launch = launcher(framework, kernels, plan, roles, is_prepared)
    alignment = 1 if ordinal == CPU else GPU_ALIGNMENT
    new_output = framework.allocator(tuple(out.shape), out.dtype, a.dtype)
    return Call(launch, extents, new_output, alignment, offsets)
