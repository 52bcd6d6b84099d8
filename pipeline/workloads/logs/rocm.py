"""The logs of hipBLASLt and rocBLAS: a bench command for each call, or YAML with call counts."""

import re
from collections.abc import Iterator

import yaml

from pipeline.workloads.gemm import Found, Unusable
from pipeline.workloads.logs.rocm_calls import Options, hipblaslt_call, rocblas_call
from pipeline.workloads.source import CUT_OFF, LONGEST_LINE, BadValue, Source, whole
from pipeline.workloads.tally import Tally

_COMMAND = re.compile(r"(hipblaslt|rocblas)-bench(?:\.exe)?\s+(?=[-\\])")
_REPEATS = re.compile(r"\s*(\d+)\s+\S*")  # before the command, from `sort | uniq -c`
_OPTION = re.compile(r"(?:^|\s)--?([a-z]\w*)(?:[\s=]+(?!--?[a-z])([^\s\"']+))?")
_ALIASES = {"sizem": "m", "sizen": "n", "sizek": "k", "r": "precision", "f": "function"}
_ALIASES |= {"transposea": "transa", "transposeb": "transb", "batch": "batch_count"}
_SWITCHES = frozenset({"bias_vector", "gradient", "use_e", "scalea", "scaleb", "grouped_gemm"})
_ITEM = re.compile(r"( *)-(?:\s|$)")
_YAML_SIGN = re.compile(
    r"^ *-\s.*(\bfunction\W+matmul|rocblas_function)|^[ -]*\W?transA\W?:|^ *- *\{.*transA", re.M
)
_CALL_COUNT = re.compile(r"call_count: (\d+)(?=[\s,}])")


def library(head: str) -> str:
    """Which of the two a log is named after."""
    command = _COMMAND.search(head)
    is_rocblas = command[1] == "rocblas" if command else "rocblas_function" in head
    return "rocBLAS" if is_rocblas else "hipBLASLt"


def is_rocblas_trace(head: str) -> bool:
    return bool(re.search(r"^rocblas_\w+,", head, re.M))


def recognises_bench(head: str) -> bool:
    return bool(_COMMAND.search(head))


def read_bench(source: Source, tally: Tally) -> None:
    add, lines, tools = tally.adder(_parse_command), source.lines(), set()
    for line in lines:
        command = _COMMAND.search(line)
        if not command:
            if "call_count" in line:
                tally.skip_line("YAML among bench commands is taken to list the same calls again")
            continue
        if line.lstrip().startswith("#"):
            tally.skip_line("it is commented out")
            continue
        while line.rstrip().endswith("\\"):
            rest = next(lines, None)
            if rest is None or len(line) > LONGEST_LINE:
                raise BadValue(CUT_OFF)
            line = line.rstrip()[:-1] + " " + rest
        repeats = command.start() and _REPEATS.fullmatch(line, 0, command.start())
        tools.add(command[1])
        add((command[1], line[command.end() :]), whole("the count", repeats[1]) if repeats else 1)
    if len(tools) > 1:
        tally.note("A call that rocBLAS passed on to hipBLASLt is in both logs, and counts twice.")


def _parse_command(command: tuple[str, str]) -> Found:
    tool, text = command[0], command[1].lower().replace('"', " ").replace("'", " ")
    options = {
        _ALIASES.get(key, key): value or ("true" if key in _SWITCHES else "")
        for key, value in _OPTION.findall(text)
    }
    if _is_cut_off(tool, text, options):
        raise BadValue(CUT_OFF)
    if options.keys() & {"yaml", "help", "version"}:
        raise Unusable("the command states no sizes (for --yaml, name that file instead)")
    call = rocblas_call if tool == "rocblas" else hipblaslt_call
    found = call(dict.fromkeys("mnk", "128") | options)
    if options.keys() >= set("mnk"):
        return found
    return Found(found.request, (*found.assumptions, "a size that the command leaves out is 128"))


def _is_cut_off(tool: str, text: str, options: Options) -> bool:
    """Every option has a default, so a cut-off line would pass for another GEMM."""
    is_last = not text.endswith("\n")
    if tool == "hipblaslt":  # it starts with --api_method, and ends the types with --compute_type
        from_library = text.startswith("--api") and ("stride_a" in options or is_last)
        return from_library and not options.get("compute_type", "").endswith("_r")
    function = options.get("function", "")
    if not is_last or not function.startswith("gemm"):
        return False
    final = "batch_count" if "batched" in function else "ldc"
    needed = {"m", "n", "k"} | ({final} if "alpha" in options and "lda" in options else set())
    if "_ex" in function and "lda" in options:
        needed.add("compute_type")
    return not all(options.get(key) for key in needed)


def recognises_yaml(head: str) -> bool:
    return bool(_YAML_SIGN.search(head))


def read_yaml(source: Source, tally: Tally) -> None:
    add = tally.adder(_parse_item)
    for first_line, item in _items(source):
        reached, source.line = source.line, first_line
        count = _CALL_COUNT.search(item)
        if count:  # left out of the key, so that one problem from many logs is parsed once
            add(item.replace(count[0], "call_count: 1"), whole("call_count", count[1]))
        else:
            add(item, whole("call_count", _options(item).get("call_count", 1)))
        source.line = reached


def _items(source: Source) -> Iterator[tuple[int, str]]:
    """Each item of the list as a document of its own, as a log may hold other output between."""
    first_line, item, indent = 0, "", None
    for line in source.lines():
        start = _ITEM.match(line)
        if start and indent in (None, len(start[1])):
            if item:
                yield first_line, item
            first_line, item, indent = source.line, line, len(start[1])
        elif item and line[0] in " \t}" and len(item) < LONGEST_LINE:
            item += line
    if item:
        yield first_line, item


def _options(item: str) -> Options:
    # The base loader keeps every value as text: YAML 1.1 would read a transA of N as false.
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        fields = yaml.load(item, loader)[0] if item.count("[") + item.count("{") < 100 else None
    except yaml.YAMLError:
        fields = None if "{" in item or "\n" in item.strip() else "a line of other output"
    if isinstance(fields, str):
        return {}
    if not isinstance(fields, dict):
        raise BadValue("this item is cut off, or is not a YAML map. Complete it or remove it.")
    return {
        str(key).lower(): value.lower() if isinstance(value, str) else "a list or map"
        for key, value in fields.items()
    }


def _parse_item(item: str) -> Found:
    options = _options(item)
    if "rocblas_function" in options:
        return rocblas_call(options | {"function": options["rocblas_function"]})
    if not options.keys() & {"function", "transa", "m", "n", "k"}:
        raise Unusable("the item names no function and no sizes, so it is not a GEMM")
    return (rocblas_call if "gemm" in options.get("function", "") else hipblaslt_call)(options)
