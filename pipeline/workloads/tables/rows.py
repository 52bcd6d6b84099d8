"""A row of any table but CUTLASS's: a user's, aiter's, DeepBench's, or a ROCm tool's results."""

from dataclasses import replace

from pipeline.problem import EPILOGUES
from pipeline.problem.dtypes import SCALINGS
from pipeline.problem.request import LAYOUTS
from pipeline.workloads.gemm import Found, Gemm, Matrix
from pipeline.workloads.logs import rocm_calls
from pipeline.workloads.presets import presets
from pipeline.workloads.source import BadValue, choice, flag
from pipeline.workloads.tables import aiter
from pipeline.workloads.tables.cells import TIME_UNITS_US, Numbers

_STORAGE = [f"{prefix}{name}" for prefix in ("ld", "stride_") for name in "abcd"]
_EPILOGUE_OPTIONS = ("activation_type", "bias_vector", "bias_source", "gradient", "use_e")
_SPELLINGS = {
    "batch": "b batches batchcount batchsize",
    "calls": "count callcount",
    "name": "layer label",
    "transa": "at transposea",
    "transb": "bt transposeb",
    "dtype": "datatype precision inputtype",
    "outdtype": "dtypeout outputdtype outputtype",
    **dict.fromkeys(("m", "n", "k", "layout", "epilogue", "bias", "alpha", "beta"), ""),
    **dict.fromkeys(("a_type", "b_type", "c_type", "compute_type", "scalea", "scaleb"), ""),
    **dict.fromkeys(("function", "grouped_gemm", "q_dtype_w", "kernelname"), ""),
    **dict.fromkeys((*_STORAGE, *_EPILOGUE_OPTIONS), ""),
}
COLUMNS = {
    title: key
    for key, others in _SPELLINGS.items()
    for title in (key.replace("_", ""), *others.split())
} | {title: title for title in TIME_UNITS_US}
_TRANSPOSED = dict.fromkeys(("0", "n", "false", "no"), False)
_TRANSPOSED |= dict.fromkeys(("1", "t", "c", "true", "yes"), True)

Cells = dict[str, str]  # those that are not empty, in lower case


def is_column_major(columns: set[str]) -> bool:
    return bool(columns & {"transa", "transb"})


def parse(cells: Cells, columns: set[str], numbers: Numbers, file_name: str) -> Found:
    if "function" in cells and "transa" in columns:
        rocm_calls.require_gemm(cells["function"])
    m, n, k = (numbers.size(key.upper(), cells.get(key, "")) for key in "mnk")
    sizes = {key: numbers.size(key, cells[key]) for key in ("batch", *_STORAGE) if key in cells}
    scalars = {key: numbers.scalar(key, cells[key]) for key in ("alpha", "beta") if key in cells}
    is_blas = is_column_major(columns)
    orders: list[bool | None] = [None, None, None]
    if is_blas:
        orders = [not choice(key, cells.get(key, "n"), _TRANSPOSED) for key in ("transa", "transb")]
        orders.append(True)
    elif "layout" in cells:
        layouts = {name: [letter == "t" for letter in name] for name in LAYOUTS}
        orders[:2] = choice("layout", cells["layout"], layouts)

    def stored(matrix: Matrix, order: bool | None, name: str, twin: str = "") -> Matrix:
        ld, stride = (sizes.get(key + name) or sizes.get(key + twin) for key in ("ld", "stride_"))
        return replace(matrix, column_major=order, ld=ld, batch_stride=stride)

    a, b, output, assumptions = _types(cells, file_name)
    gemm = Gemm(
        m,
        n,
        k,
        a=stored(a, orders[0], "a"),
        b=stored(b, orders[1], "b"),
        c=stored(Matrix(cells.get("c_type", output)), orders[2], "c", "d"),
        d=stored(Matrix(output), orders[2], "d", "c"),
        batch=sizes.get("batch"),
        alpha=scalars.get("alpha"),
        beta=scalars.get("beta"),
        epilogue=_epilogue(cells, "bias" in columns, m if is_blas else n, numbers),
        tf32=rocm_calls.is_tf32(cells),
        fast_accumulation=cells.get("dtype") == "fp8_fast",
    )
    assumptions += rocm_calls.differences(cells, gemm)
    return (gemm.swapped() if is_blas else gemm).found(*assumptions)


def _epilogue(cells: Cells, has_bias_column: bool, width: int, numbers: Numbers) -> str | None:
    epilogue = cells.get("epilogue")
    if epilogue:
        choice("epilogue", epilogue, EPILOGUES)
    elif cells.keys() & _EPILOGUE_OPTIONS:
        epilogue = rocm_calls.epilogue(cells)
    if not has_bias_column:
        return epilogue
    bias = cells.get("bias", "")
    if bias[:1].isdigit():  # tritonbench gives the bias's length
        length = numbers.size("bias", bias)
        if length not in (0, 1, width):
            raise BadValue(f"the bias has length {length}, but the output is {width} wide")
        bias = str(min(length, 1))
    if not flag("bias", bias) or "bias" in (epilogue or ""):
        return epilogue or "none"
    return "bias" if epilogue in (None, "none") else f"bias_{epilogue}"


def _types(cells: Cells, file_name: str) -> tuple[Matrix, Matrix, str | None, list[str]]:
    """A, B, the output's type, and what was assumed."""
    name = cells.get("a_type") or cells.get("dtype")
    output = cells.get("outdtype") or cells.get("c_type")
    family = aiter.family(cells.get("kernelname", ""), file_name)
    if "q_dtype_w" in cells or (family and not name):
        a, b, assumed = aiter.operands(family or "a8w8", cells.get("q_dtype_w"))
        return a, b, output, assumed
    assumptions: list[str] = []
    if output and not name:
        name = output
        assumptions.append("the operands have the output's type")
    elif "b_type" in cells and not name:
        name = cells["b_type"]
        assumptions.append("A has B's type")
    a, b = _operand(cells, "a", name), _operand(cells, "b", cells.get("b_type", name))
    return a, b, output, assumptions


def _operand(cells: Cells, side: str, name: str | None) -> Matrix:
    """A preset's name brings its scales, unless a column states them."""
    matrix = Matrix(name)
    if preset := presets().get(name or ""):
        matrix = Matrix(getattr(preset, side), scaling=getattr(preset, f"scale_{side}"))
    if mode := cells.get(f"scale{side}"):
        return replace(matrix, scaling=mode if mode in SCALINGS else rocm_calls.scaling(mode))
    return matrix
