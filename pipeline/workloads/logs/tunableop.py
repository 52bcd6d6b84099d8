"""PyTorch TunableOp's CSV files, tuned or untuned: `op,params[,solution,ms]`, column-major."""

import re

from pipeline.workloads.gemm import Found, Gemm, Matrix, Unusable
from pipeline.workloads.presets import find_format
from pipeline.workloads.source import CUT_OFF, BadValue, Source, duration_us, whole
from pipeline.workloads.tally import Tally

_CELL = r"[^\s,;|\"']"
_ROW = re.compile(rf"\W*({_CELL}*)[\s,;|\"']*({_CELL}*)")
_TIME_MS = re.compile(rf"[\s,;|\"']+{_CELL}+[\s,;|\"']+(\d+,\d+(?:e[-+]?\d+)?|{_CELL}+)")
_SIGN = re.compile(r"^[^\w\n]*(\w{0,30}tunableop_|validator\W+pt_version)", re.I | re.M)
_OP = re.compile(r"(\w*?)tunableop_(.+)_[nt]{2}")
_PARAMS = re.compile(
    r"(?P<trans>[nt]{2})_(?P<m>[^_]+)_(?P<n>[^_]+)_(?P<k>[^_]+)(_b_(?P<batch>[^_]+))?"
    r"(_ld_(?P<lda>[^_]+)_(?P<ldb>[^_]+)_(?P<ldc>[^_]+))?"
    r"(_rw_(?P<rowwise>[01])(_bias_(?P<bias>.+))?)?"
)
_TYPE = re.compile(r"float8_[^_]+|float4_e2m1fn_x2|[^_]+")


def recognises(head: str) -> bool:
    return bool(_SIGN.search(head))


def read(source: Source, tally: Tally) -> None:
    tally.note("TunableOp lists a GEMM once however often it ran, so `calls` counts lines.")
    add, with_ld = tally.adder(_parse), False
    for line in source.lines():
        line = line.lower()
        row = _ROW.match(line)
        if not row or not ("tunableop_" in row[1] or _PARAMS.fullmatch(row[2])):
            continue  # a Validator line, a title or a blank
        op, params = row.groups()
        if row.end() == len(line) and _is_cut_off(params, with_ld):
            raise BadValue(CUT_OFF)
        with_ld = "_ld_" in params
        time = _TIME_MS.match(line, row.end())  # it follows the solution
        time_us = duration_us(time[1].replace(",", "."), 1000) if time else None
        if time and not time_us:
            tally.ignore_time()
        add((op, params), time_us=time_us)


def _is_cut_off(params: str, with_ld: bool) -> bool:
    """A last line cut at the wrong place still parses, as an older release's shorter form."""
    fields = _PARAMS.fullmatch(params)
    if not fields or not fields["ldc"]:
        return with_ld or not fields
    if fields["bias"]:
        return fields["bias"] != "none" and not find_format(fields["bias"])
    return whole("ldc", fields["ldc"]) < whole("m", fields["m"])


def _parse(row: tuple[str, str]) -> Found:
    op, fields = _OP.fullmatch(row[0]), _PARAMS.fullmatch(row[1])
    if op and op[1] not in ("gemm", "gemmandbias", "gemmstridedbatched", "scaledgemm"):
        raise Unusable(f"the operator {op[1]} is unknown")
    if not op or not fields or (op[1] == "gemmstridedbatched") != bool(fields["batch"]):
        raise BadValue(
            f"{','.join(row)[:100]!r} is cut off or is not like GemmTunableOp_Half_TN,tn_64_32_16"
        )
    sizes = {
        key: whole(key, fields[key])
        for key in ("m", "n", "k", "batch", "lda", "ldb", "ldc")
        if fields[key]
    }
    scaling, types = None, [op[2], op[2], "float" if op[2] == "tf32" else op[2]]
    if op[1] == "scaledgemm":
        scaling, types = "row" if fields["rowwise"] == "1" else "tensor", _TYPE.findall(op[2])
        if len(types) != 3:
            raise BadValue(f"{row[0][:100]!r} must name the types of A, B and the output")
    has_bias = op[1] == "gemmandbias" or fields["bias"] not in (None, "none")
    # The operator's name lists the types in PyTorch's order, while the parameters are in BLAS's.
    gemm = Gemm(
        sizes["m"],
        sizes["n"],
        sizes["k"],
        a=Matrix(types[1], fields["trans"][0] == "n", sizes.get("lda"), scaling=scaling),
        b=Matrix(types[0], fields["trans"][1] == "n", sizes.get("ldb"), scaling=scaling),
        d=Matrix(types[2], ld=sizes.get("ldc")),
        batch=sizes.get("batch", 1),
        epilogue="bias" if has_bias else "none",
    )
    return gemm.swapped().found()
