"""Turns a log, trace, table or model config into GEMMs. See docs/reference/workloads.md."""

from collections.abc import Callable, Sequence
from pathlib import Path

from pipeline.errors import UsageError
from pipeline.workloads.huggingface import reader as model_config
from pipeline.workloads.logs import cublaslt, rocm, tunableop
from pipeline.workloads.source import SAVE_AS_UTF8, BadValue, Source, open_source
from pipeline.workloads.tables import reader as table
from pipeline.workloads.tally import Entry, Tally, Workload
from pipeline.workloads.traces import reader as torch_trace

__all__ = ["Entry", "Workload", "read_workload"]

# The first to recognise a file's head reads it. hipBLASLt can log one call in three forms at once,
# and TunableOp can end a line with hipBLASLt's YAML, so the order matters.
_RECORDINGS: dict[str, tuple[Callable[[str], bool], Callable[[Source, Tally], None]]] = {
    "PyTorch profiler trace": (torch_trace.recognises, torch_trace.read),
    "TunableOp CSV": (tunableop.recognises, tunableop.read),
    "{library} bench log": (rocm.recognises_bench, rocm.read_bench),
    "{library} YAML log": (rocm.recognises_yaml, rocm.read_yaml),
    "cuBLASLt log": (cublaslt.recognises, cublaslt.read),
    "table of shapes": (table.recognises, table.read),
}
_MODEL = "Hugging Face config"


def read_workload(
    path: Path, *, tokens: Sequence[int] | None = None, tp: int | None = None
) -> Workload:
    """`path` is a file or a model's folder, and `tokens` and `tp` size a model's GEMMs.

    Raises UsageError, naming the line at fault.
    """
    if path.is_dir():
        path = model_config.in_folder(path)
    with open_source(path) as source:
        kind, tally = _kind(source), Tally(source)
        name = kind.format(library=rocm.library(source.head))
        try:
            if kind == _MODEL:
                model_config.read(source, tally, tokens, tp)
            elif tokens is not None or tp is not None:
                raise UsageError(
                    f"tokens= and tp= size a model's config.json, but {path} is a {name}, "
                    "which states its own sizes. Leave them out."
                )
            else:
                _RECORDINGS[kind][1](source, tally)
        except BadValue as error:
            raise source.error(str(error)) from None
        if source.undecoded_line is not None:
            tally.note(f"Some of the file is not UTF-8, which may garble names. {SAVE_AS_UTF8}")
        return tally.workload(name)


def _kind(source: Source) -> str:
    if model_config.recognises(source.head) and not torch_trace.recognises(source.head):
        return _MODEL
    for kind, (recognises, _) in _RECORDINGS.items():
        if recognises(source.head):
            return kind
    if not source.head.strip():
        raise UsageError(f"{source.path} is empty. Name a file that holds GEMMs.")
    if "\0" in source.head:
        raise UsageError(f"{source.path}, line 1: this is not UTF-8 text. {SAVE_AS_UTF8}")
    if rocm.is_rocblas_trace(source.head):
        raise UsageError(
            f"{source.path} is rocBLAS's trace log, which is not read. "
            "Record with ROCBLAS_LAYER=2 or ROCBLAS_LAYER=4."
        )
    if missing := table.missing_size(source.head):
        raise UsageError(
            f"{source.path}, line {missing[0]}: this header has no column {missing[1]}. "
            "A table needs M, N and K."
        )
    number, line = next(
        (number, line) for number, line in enumerate(source.head.split("\n"), 1) if line.strip()
    )
    raise UsageError(
        f"{source.path}, line {number}: {line.strip()[:60]!r} begins no known kind of workload. "
        "Give a PyTorch profiler trace, a TunableOp CSV, a cuBLASLt, hipBLASLt or rocBLAS log, "
        "a Hugging Face config.json, or a CSV with columns M, N and K."
    )
