"""What the options of hipblaslt-bench and rocblas-bench mean. Logs and result tables share them."""

import re

from pipeline.workloads.gemm import Found, Gemm, Matrix, Unusable
from pipeline.workloads.source import BadValue, choice, flag, real, whole

Options = dict[str, str]  # in lower case, under the options' long names

_TRANSPOSED = {"n": False, "t": True, "c": True}
_SCALINGS = {"0": "none", "1": "tensor", "2": "row", "3": "mx", "1001": "mx"}
_SCALINGS |= {"false": "none", "true": "tensor", "s": "tensor", "v": "row"}  # older releases
_PLAIN_COMPUTE = ("f32_r", "xf32_r", "f64_r", "i32_r")
_LETTERS = {"h": "f16_r", "s": "f32_r", "d": "f64_r", "c": "f32_c", "z": "f64_c", "x": "xf32_r"}
_ROCBLAS_GEMM = re.compile(
    r"(?:rocblas_)?(?P<letter>[hsdcz])?gemm(?P<batched>(_strided)?_batched)?(?P<ex>_ex3?)?(_64)?"
)


def hipblaslt_call(options: Options) -> Found:
    if options.get("function", "matmul") != "matmul":
        raise Unusable(f"the function {options['function']} is not a GEMM")
    return _call({"precision": "f16_r", "compute_type": "f32_r"} | options)


def rocblas_call(options: Options) -> Found:
    if "function" not in options:
        raise Unusable("the command names no function")
    function = _ROCBLAS_GEMM.fullmatch(options["function"])
    if not function:
        raise Unusable(f"the function {options['function']} is not a GEMM")
    precision, ignored = options.get("precision", "f32_r"), set()
    if not function["ex"]:  # one type for everything, and C is the output
        precision = function["letter"] or options.get("a_type", precision)
        ignored = {"a_type", "b_type", "c_type", "d_type", "compute_type", "ldd", "stride_d"}
    if not function["batched"]:
        ignored.add("batch_count")
    if function["batched"] != "_strided_batched":
        ignored |= {f"stride_{name}" for name in "abcd"}
    stated = {key: value for key, value in options.items() if key not in ignored}
    defaults = {"compute_type": precision}
    defaults |= {f"{key}d": stated[f"{key}c"] for key in ("ld", "stride_") if f"{key}c" in stated}
    stated = defaults | stated | {"precision": precision}
    if stated.get("math_mode") == "1" and _long(stated["compute_type"]) == "f32_r":
        stated["compute_type"] = "xf32_r"
    assumptions = []
    if function["batched"] == "_batched":
        assumptions.append("a batch given as pointers is stored at even strides")
    if short := _short_leading_dimensions(stated):
        assumptions.append("a leading dimension that is too small is raised, as rocblas-bench does")
    return _call({key: value for key, value in stated.items() if key not in short}, *assumptions)


def _short_leading_dimensions(options: Options) -> list[str]:
    lengths = {
        "lda": "m" if options.get("transa", "n") == "n" else "k",
        "ldb": "k" if options.get("transb", "n") == "n" else "n",
        "ldc": "m",
        "ldd": "m",
    }
    return [
        ld
        for ld, size in lengths.items()
        if ld in options and size in options and whole(ld, options[ld]) < whole(size, options[size])
    ]


def require_gemm(function: str) -> None:
    if function != "matmul" and not _ROCBLAS_GEMM.fullmatch(function):
        raise Unusable(f"the function {function} is not a GEMM")


def _long(type_name: str) -> str:
    return _LETTERS.get(type_name, type_name)


def _call(options: Options, *assumptions: str) -> Found:
    def size(key: str) -> int | None:
        return whole(key, options[key]) if key in options else None

    def matrix(name: str) -> Matrix:
        type_name = _long(options.get(f"{name}_type") or options["precision"])
        if type_name.endswith("_c"):
            raise Unusable(f"the complex type {type_name} has no counterpart here")
        return Matrix(
            type_name,
            not choice(f"trans{name.upper()}", options.get(f"trans{name}", "n"), _TRANSPOSED),
            size(f"ld{name}"),
            size(f"stride_{name}"),
            scaling(options.get(f"scale{name}", "0")) if name in "ab" else None,
        )

    if missing := [key.upper() for key in "mnk" if key not in options]:
        raise BadValue(f"this GEMM has no {' or '.join(missing)}. Add it, or remove the line.")
    m, n, k = (whole(key, options[key]) for key in "mnk")
    gemm = Gemm(
        m,
        n,
        k,
        a=matrix("a"),
        b=matrix("b"),
        c=matrix("c"),
        d=matrix("d"),
        batch=whole("batch_count", options.get("batch_count", 1)),
        alpha=real("alpha", options.get("alpha", "1")),
        beta=real("beta", options.get("beta", "0")),
        epilogue=epilogue(options),
        tf32=is_tf32(options),
    )
    return gemm.swapped().found(*assumptions, *differences(options, gemm))


def scaling(mode: str) -> str:
    if mode not in _SCALINGS:
        raise Unusable(f"the scale mode {mode} has no counterpart here")
    return _SCALINGS[mode]


def is_tf32(options: Options) -> bool:
    return _compute_type(options) == "xf32_r"


def _compute_type(options: Options) -> str:
    return _long(options.get("compute_type", "f32_r").removeprefix("c_"))


def differences(options: Options, gemm: Gemm) -> list[str]:
    """How the case differs from the call. Raises Unusable where no case would be like it."""
    if options.get("grouped_gemm", "0") not in ("0", "false"):
        raise Unusable("hipBLASLt's grouped GEMM lets every size vary, and here only M does")
    assumptions = []
    if (compute := _compute_type(options)) not in _PLAIN_COMPUTE:
        assumptions.append(f"the compute type {compute} runs with the types' usual accumulator")
    if {gemm.a.type, gemm.b.type} & {"f8_r", "bf8_r"}:
        assumptions.append("f8_r and bf8_r are OCP's e4m3 and e5m2; on gfx942 they may be fnuz")
    return assumptions


def epilogue(options: Options) -> str:
    bias, gradient, aux = (
        flag(key, options.get(key, "0")) for key in ("bias_vector", "gradient", "use_e")
    )
    activation = options.get("activation_type", "none").removeprefix("none")
    if gradient and activation:
        return f"d{activation}_bgrad" if bias else f"d{activation}"
    if gradient and bias:
        return f"bgrad_{options.get('bias_source', 'd')}"
    parts = ["bias" if bias else "", activation, "aux" if aux and activation else ""]
    return "_".join(filter(None, parts)) or "none"
