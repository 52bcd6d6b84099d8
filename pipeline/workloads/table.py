"""Tables with columns M, N and K, in any order or case: aiter's, tritonbench's, DeepBench's."""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

from pipeline.problem import EPILOGUES
from pipeline.problem.request import LAYOUTS
from pipeline.workloads.gemm import Found, Gemm, Matrix
from pipeline.workloads.presets import find_format, presets
from pipeline.workloads.source import CUT_OFF, BadValue, Source, choice, flag, real, whole
from pipeline.workloads.tally import Tally

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # lines
_SPELLINGS = {
    "batch": "b batches batchcount batchsize",
    "calls": "count callcount",
    "name": "layer label",
    "transa": "at",
    "transb": "bt",
    "dtype": "datatype precision",
    "outdtype": "dtypeout outputdtype",
    **dict.fromkeys(("m", "n", "k", "layout", "epilogue", "bias", "alpha", "beta"), ""),
    **dict.fromkeys(("lda", "ldb", "ldc", "ldd", "atype", "btype", "qdtypew", "kernelname"), ""),
}
_COLUMNS = {each: key for key, others in _SPELLINGS.items() for each in (key, *others.split())}
_TRANSPOSED = dict.fromkeys(("0", "n", "false", "no", "0.0"), False)
_TRANSPOSED |= dict.fromkeys(("1", "t", "true", "yes", "1.0"), True)
_AITER_KIND = re.compile(r"a4w4|a8w8_blockscale|a8w8|^bf16_")
_SUMMARY = re.compile(r"\s*((sub|grand )?totals?|sum|average|(geo)?mean)\W*", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|##+$)|```")  # but not a spreadsheet's error
_EXPONENT = re.compile(r"(\d)\.(\d{1,12})e\+?(\d{1,2})", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}([\s'’_]\d{3})+")
_GROUPED_BY_COMMAS = re.compile(r"\d{1,3}(,\d{3})+")
_ZERO_FRACTION = re.compile(r"[.,](0|00|0000+)$")  # three zeros could be thousands

Cells = dict[str, str]


def recognises(head: str) -> bool:
    return any(_separator(line) for line in head.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN])


def read(source: Source, tally: Tally) -> None:
    header, separator = next(
        (line, found) for line in source.lines() if (found := _separator(line))
    )
    titles = _titles(header, separator)
    columns = _columns(titles)
    if unread := [title for title in titles if title and title not in _COLUMNS]:
        tally.note(f"Columns that were not read: {', '.join(unread)[:300]}.")
    if "transa" in columns or "transb" in columns:
        tally.note("The transpose columns mark a column-major table, so M and N were swapped.")
    keys = [key for key in columns if key not in ("calls", "name")]
    pick, sizes = itemgetter(*map(columns.get, keys)), [columns[key] for key in "mnk"]

    def parse(cells: tuple[str, ...]) -> Found:
        return _parse(dict(zip(keys, cells, strict=True)), separator, source.path.name.lower())

    add = tally.adder(parse)
    for row, has_newline in _rows(source, separator):
        missing = len(titles) - len(row)
        row += [""] * missing
        name = row[columns["name"]].strip() if "name" in columns else ""
        if _COMMENT.match(row[0]):
            continue
        if _SUMMARY.fullmatch(row[0]) or _SUMMARY.fullmatch(name):
            tally.note(f"Line {source.line} sums up the table, so it is not a GEMM.")
            continue
        if not row[sizes[0]].isdigit() and _is_filler(row, titles, sizes):
            continue
        if missing > 0 and not has_newline and titles[-1]:
            raise BadValue(CUT_OFF)
        if missing < 0 and "".join(row[missing:]).strip():
            raise BadValue(f"it has {len(row)} cells, but the header has {len(titles)}")
        calls = row[columns["calls"]].strip() if "calls" in columns else ""
        add(pick(row), _size("calls", calls, separator) if calls else 1, name)


def _rows(source: Source, separator: str) -> Iterator[tuple[list[str], bool]]:
    """The cells of each remaining row, and whether it ends in a newline."""
    reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    spanned: list[str] = []

    def lines() -> Iterator[str]:
        for line in source.lines():
            spanned.append(line.strip(" ") if separator == " " else line)
            yield spanned[-1]

    try:
        for row in reader(lines()):
            if len(spanned) > 1:  # a quotation mark left open would swallow the rows below it
                next(reader(spanned, strict=True))
            yield row, spanned[-1].endswith("\n")
            spanned.clear()
    except csv.Error as error:
        source.line -= len(spanned) - 1
        raise BadValue(f"{error}. Check its quotation marks.") from None


def _titles(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line.strip(" \n")], delimiter=separator, skipinitialspace=True), [])
    return [_plain(cell) for cell in cells]


def _plain(title: str) -> str:
    plain = re.sub(r"\(.*\)|\[\d*\]:?|[\W_]", "", title.lower())
    # hipBLASLt's d_type is the output's.
    return "outdtype" if title.strip().lower() == "d_type" else plain


def _separator(line: str) -> str | None:
    """What parts the cells, if this line is a header."""
    if len(line) > 10_000 or "\0" in line:
        return None
    for separator in _SEPARATORS:
        titles = set(_titles(line, separator))
        # A sentence may well mention M, N and K, so with spaces every word must be a column.
        if titles >= set("mnk") and (separator != " " or titles <= {"", *_COLUMNS}):
            return separator
    return None


def _columns(titles: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for index, title in enumerate(titles):
        if title in _COLUMNS and columns.setdefault(_COLUMNS[title], index) != index:
            raise BadValue(f"two columns give {_COLUMNS[title]}. Rename or remove one.")
    return columns


def _is_filler(row: list[str], titles: list[str], sizes: list[int]) -> bool:
    """A blank row, a ruled line, or the header again where files were joined."""
    if not any(row[index].strip(" \t:-=") for index in sizes):
        return True
    again = [_plain(cell) for cell in row]
    if not set(again) >= set("mnk"):
        return False
    pairs = zip(again, titles, strict=False)
    if any(new and _COLUMNS.get(new) != _COLUMNS.get(old) for new, old in pairs):
        raise BadValue("this header's columns differ from the first one's. Make them the same.")
    return True


def _size(name: str, text: str, separator: str) -> int:
    """Spreadsheets add thousands marks and decimals. With semicolons, a comma is a decimal mark."""
    digits = _ZERO_FRACTION.sub("", text)
    if _GROUPED.fullmatch(digits) or (separator != ";" and _GROUPED_BY_COMMAS.fullmatch(digits)):
        digits = re.sub(r"\D", "", digits)
    elif (parts := _EXPONENT.fullmatch(text)) and len(parts[2]) >= int(parts[3]):
        # With fewer digits, as in 1.53E+05, the size may have been rounded.
        digits = str(float(text)).removesuffix(".0")
    return whole(name, digits if digits.isdigit() else text)


def _parse(row: Cells, separator: str, file_name: str) -> Found:
    cells = {key: text.strip().lower() for key, text in row.items() if text.strip()}
    m, n, k = (_size(key.upper(), cells.get(key, ""), separator) for key in "mnk")
    batch, lda, ldb, ldc, ldd = (
        _size(key, cells[key], separator) if key in cells else None
        for key in ("batch", "lda", "ldb", "ldc", "ldd")
    )
    alpha, beta = (
        real(key, cells[key].replace(",", ".")) if key in cells else None
        for key in ("alpha", "beta")
    )
    is_blas = "transa" in row or "transb" in row
    orders: list[bool | None] = [None, None, None]
    if is_blas:
        orders = [not choice(key, cells.get(key, "n"), _TRANSPOSED) for key in ("transa", "transb")]
        orders.append(True)
    elif "layout" in cells:
        layouts = {name: [letter == "t" for letter in name] for name in LAYOUTS}
        orders[:2] = choice("layout", cells["layout"], layouts)
    a, b, output, assumptions = _types(cells, file_name)
    gemm = Gemm(
        m,
        n,
        k,
        a=replace(a, column_major=orders[0], ld=lda),
        b=replace(b, column_major=orders[1], ld=ldb),
        c=Matrix(output, orders[2], ldc or ldd),
        d=Matrix(output, orders[2], ldd or ldc),
        batch=batch,
        alpha=alpha,
        beta=beta,
        epilogue=_epilogue(cells, "bias" in row, m if is_blas else n, separator),
        fast_accumulation=cells.get("dtype") == "fp8_fast",
    )
    return (gemm.swapped() if is_blas else gemm).found(*assumptions)


def _epilogue(cells: Cells, has_bias_column: bool, width: int, separator: str) -> str | None:
    epilogue = cells.get("epilogue")
    if epilogue:
        choice("epilogue", epilogue, EPILOGUES)
    if not has_bias_column:
        return epilogue
    bias = cells.get("bias", "")
    if bias[:1].isdigit():  # tritonbench gives the bias's length
        length = _size("bias", bias, separator)
        if length not in (0, 1, width):
            raise BadValue(f"the bias has length {length}, but the output is {width} wide")
        bias = str(min(length, 1))
    if not flag("bias", bias) or "bias" in (epilogue or ""):
        return epilogue or "none"
    return "bias" if epilogue in (None, "none") else f"bias_{epilogue}"


def _types(cells: Cells, file_name: str) -> tuple[Matrix, Matrix, str | None, list[str]]:
    """A, B, the output's type, and what was assumed."""
    name, output = cells.get("atype") or cells.get("dtype"), cells.get("outdtype")
    assumptions: list[str] = []
    kind = _AITER_KIND.search(cells.get("kernelname", "")) or _AITER_KIND.search(file_name)
    if "qdtypew" in cells or (kind and not name):
        return _aiter_types(kind[0] if kind else "a8w8", cells.get("qdtypew"))
    if output and not name:
        name = output
        assumptions.append("the operands have the output's type")
    elif "btype" in cells and not name:
        name = cells["btype"]
        assumptions.append("A has B's type")
    return _operand("a", name), _operand("b", cells.get("btype", name)), output, assumptions


def _operand(side: str, name: str | None) -> Matrix:
    """A preset's name brings its scales."""
    if preset := presets().get(name or ""):
        return Matrix(getattr(preset, side), scaling=getattr(preset, f"scale_{side}"))
    return Matrix(name)


def _aiter_types(kind: str, weights: str | None) -> tuple[Matrix, Matrix, None, list[str]]:
    """aiter keeps one file for each family of kernels, and says the formats in their names."""
    format, scale_a, scale_b = {
        "bf16_": ("bf16", "none", "none"),
        "a4w4": ("e2m1", "mx", "mx"),
        "a8w8_blockscale": (weights or "e4m3", "1x128", "128x128"),
        "a8w8": (weights or "int8", "row", "row"),
    }[kind]
    assumption = f"{kind.strip('_')} in the kernel's or the file's name means {format} operands"
    if find_format(format) == "int8":
        scale_a = scale_b = "none"
        assumption += ", run without scales into int32"
    assumptions = [] if kind == "bf16_" else [assumption]
    return Matrix(format, scaling=scale_a), Matrix(format, scaling=scale_b), None, assumptions
