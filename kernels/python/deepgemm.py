"""DeepGEMM as a backend. It is also the model for plugging in any other library."""

import importlib
from collections.abc import Mapping
from typing import Any

from pipeline.backends.base import Plan
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import Precision, Problem

BF16 = ("bf16", "none", "bf16", "none")
BLOCK_FP8 = ("e4m3", "1x128", "e4m3", "128x128")
LINE_ALIGNMENT_BITS = 128  # of its tensor maps


def load(device: Device, options: Mapping[str, object]) -> "DeepGemm":
    try:
        library = importlib.import_module("deep_gemm")
    except ImportError as error:
        is_absent = error.name == "deep_gemm"
        cause = "is not installed" if is_absent else f"could not be imported: {error}"
        raise Unsupported(f"DeepGEMM (the package deep_gemm) {cause}") from error
    return DeepGemm(library, device)


class DeepGemm:
    capturable = True

    def __init__(self, library: Any, device: Device) -> None:
        self.version = f"DeepGEMM {getattr(library, '__version__', '')}".strip()
        wrap = torch_wrapper(device)

        def bf16(a: Any, b: Any, d: Any) -> None:
            library.bf16_gemm_nt(a, b.T, d)

        def fp8(a: Any, b: Any, d: Any, scale_a: Any, scale_b: Any) -> None:
            library.fp8_gemm_nt((a, scale_a), (b.T, scale_b), d)

        self._bf16 = PythonBackend(bf16, wrap)
        self._fp8 = PythonBackend(
            fp8,
            wrap,
            precision=lambda problem: Precision().lowered("fp8_promoted"),
            # A checkpoint holds them as [N/128, K/128], without our padding.
            prepare_weights=lambda scale_b: scale_b.T.contiguous(),
        )

    def variants(self, problem: Problem) -> list[str]:
        return self._for(problem).variants(problem)

    def plan(self, problem: Problem, variant: str) -> Plan:
        return self._for(problem).plan(problem, variant)

    def _for(self, problem: Problem) -> PythonBackend:
        a, b, d = problem.a, problem.b, problem.d
        recipe = (a.format, a.scaling, b.format, b.scaling)
        if recipe not in (BF16, BLOCK_FP8) or d.format != "bf16":
            raise Unsupported("it is given dtype=bf16 and dtype=fp8_block, with bf16 output")
        if problem.epilogue != "none" or problem.alpha != 1 or problem.beta:
            raise Unsupported("it has no epilogue, alpha or beta")
        if problem.batch > 1 or problem.groups:
            raise Unsupported("it is given one matrix at a time, without batch= or groups=")
        if d.column_major or (recipe == BLOCK_FP8 and problem.layout != "nt"):
            raise Unsupported("it needs a row-major output, and layout=nt in fp8")
        if any(each.ld * FORMATS[each.format].bits % LINE_ALIGNMENT_BITS for each in (a, b, d)):
            raise Unsupported("every leading dimension must be a multiple of 16 bytes")
        return self._fp8 if recipe == BLOCK_FP8 else self._bf16
