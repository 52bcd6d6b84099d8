"""The `[Trace]` lines of cuBLASLt's log, and hipBLASLt's, which look alike. One line is a call."""

import re
from dataclasses import replace

from pipeline.errors import UsageError
from pipeline.workloads.gemm import Found, Gemm, Matrix, Unusable
from pipeline.workloads.source import CUT_OFF, BadValue, Source, choice, flag, real, whole
from pipeline.workloads.tally import Tally

_SIGN = re.compile(r"\]\[(cublaslt|hipblaslt)\]\[\d+\]\[", re.IGNORECASE)
_TAG = re.compile(r"\[Trace\]\[(?:cublasLt\w*Matmul|rocblaslt_matmul)\]")
_CALL = re.compile(
    r"Adesc=\[([^\]]*)\][^\[]*\[([^\]]*)\]\s+C=(\w+)[^\[]*\[([^\]]*)\][^\[]*\[([^\]]*)\]"
    r"\s+computeDesc=\[([^\]]*)\]"
)
_ADDRESS = re.compile(r"=0[xX]0*[1-9a-fA-F]\w*")
_NULL = ("0x0", "0", "nullptr")
_SCALE_MODES = {
    "scalar_32f": "tensor",
    "outer_vec_32f": "row",
    "vec128_32f": "1x128",
    "blk128x128_32f": "128x128",
    "vec32_ue8m0": "mx",
    "vec16_ue4m3": "nvfp4",
}
_EPILOGUES = {
    "default": "none",
    "relu_bias": "bias_relu",
    "gelu_bias": "bias_gelu",
    "relu_aux_bias": "bias_relu_aux",
    "gelu_aux_bias": "bias_gelu_aux",
    "bgrada": "bgrad_a",
    "bgradb": "bgrad_b",
}
_TRANSPOSED = {"op_n": False, "op_t": True, "op_c": True}
_PLAIN_COMPUTE = re.compile(r"compute_(32f|64f|32i)(_pedantic|_fast_[tx]f32)?")

Fields = dict[str, str]


def recognises(head: str) -> bool:
    return bool(_SIGN.search(head) or _TAG.search(head))


def read(source: Source, tally: Tally) -> None:
    add, seen = tally.adder(_parse), False
    for line in source.lines():
        tag = _TAG.search(line)
        if not tag:
            if seen and line[0] == "[" and line[-1] != "\n" and line.count("]") < 5:
                raise BadValue(CUT_OFF)
            continue
        seen, call = True, _CALL.search(line, tag.end())
        scalars = line.rfind("beta=")
        if not call or scalars < 0 or "stream=" not in line[scalars:]:
            raise BadValue(CUT_OFF)
        # Addresses differ from call to call, and only whether they are null matters.
        a, b, c_address, c, d, compute = call.groups()
        if "=0" in compute:
            compute = _ADDRESS.sub("=set", compute)
        alpha = line.find("alpha=", call.end())
        tail = line[scalars if alpha < 0 else min(alpha, scalars) :].rpartition("stream=")[0]
        add((a, b, c, d, compute, tail, c_address.lower() not in _NULL))
    if not seen:
        raise UsageError(
            f"{source.path} has no [Trace] line of a matmul. Record with CUBLASLT_LOG_LEVEL=2, "
            "or HIPBLASLT_LOG_MASK=32 on AMD."
        )


def _parse(call: tuple[str, str, str, str, str, str, bool]) -> Found:
    a, b, c, d, compute, scalars = (_fields(text) for text in call[:6])
    options, assumptions = compute | scalars, []
    trans_a, trans_b = (
        choice(key, options.get(key, "op_n"), _TRANSPOSED) for key in ("transa", "transb")
    )
    m, n = _shape(d, False)
    (a_rows, k), b_shape = _shape(a, trans_a), _shape(b, trans_b)
    if (a_rows, b_shape) != (m, (k, n)):
        raise Unusable("the sizes of A, B and D do not fit together")
    if any(each.get("batchmode", "0") not in ("0", "batch_mode_strided") for each in (a, b, d)):
        assumptions.append("a batch given as pointers is stored at even strides")
    compute_type = options.get("computetype", "compute_32f")
    if not _PLAIN_COMPUTE.fullmatch(compute_type):
        assumptions.append(f"{compute_type.upper()} runs with the types' usual accumulator")

    def scalar(name: str) -> float | None:
        if options.get(name) == "?":
            assumptions.append(f"{name} has its default, as the log could not read it")
        return None if options.get(name, "?") == "?" else real(name, options[name])

    alpha, beta = scalar("alpha"), scalar("beta") if call[6] else 0.0
    epilogue = options.get("epilogue", "default").removeprefix("epilogue_")
    gemm = Gemm(
        m,
        n,
        k,
        a=replace(_matrix(a, trans_a), scaling=_scaling(options, "a")),
        b=replace(_matrix(b, trans_b), scaling=_scaling(options, "b")),
        c=_matrix(c, False) if beta else None,
        d=_matrix(d, False),
        batch=whole("batchCount", d.get("batchcount", 1)),
        alpha=alpha,
        beta=beta,
        epilogue=_EPILOGUES.get(epilogue, epilogue),
        tf32=compute_type.endswith(("_tf32", "_xf32")),
        fast_accumulation=flag("fastAccumulationFlag", options.get("fastaccumulationflag", "0")),
    )
    if gemm.d.column_major:
        gemm = gemm.swapped()
    elif "bias" in epilogue or "bgrad" in epilogue:
        raise Unusable("with a row-major D the bias runs along M, and here it runs along N")
    return gemm.found(*assumptions)


def _fields(text: str) -> Fields:
    return dict(pair.partition("=")[::2] for pair in text.lower().split())


def _shape(layout: Fields, transposed: bool) -> tuple[int, int]:
    rows, cols = (whole(key, layout.get(key, "")) for key in ("rows", "cols"))
    return (cols, rows) if transposed else (rows, cols)


def _matrix(layout: Fields, transposed: bool) -> Matrix:
    order = layout.get("order", "order_col")
    if order not in ("order_col", "order_row"):
        raise Unusable(f"the tiled storage {order.upper()} has no counterpart here")
    stride = layout.get("stridedbatchoffset")
    return Matrix(
        layout.get("type", "?").upper(),
        (order == "order_col") != transposed,
        whole("ld", layout.get("ld", "")),
        None if stride is None else whole("stridedBatchOffset", stride),
    )


def _scaling(options: Fields, operand: str) -> str:
    mode = options.get(f"{operand}scalemode")
    if mode is None:
        return "none" if options.get(f"{operand}scalepointer", "0") in _NULL else "tensor"
    for ending, scaling in _SCALE_MODES.items():
        if mode.endswith(ending):
            return scaling
    raise Unusable(f"the scale mode {mode.upper()} has no counterpart here")
