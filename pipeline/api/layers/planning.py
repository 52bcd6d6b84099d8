"""The launch for a layer's product. A model meets ever new numbers of rows, so these are cheap."""

import ctypes
import functools
from contextlib import suppress
from typing import NamedTuple

import torch

from pipeline.api.frameworks import CPU, framework_of
from pipeline.api.launcher import Launch, Plan, launcher
from pipeline.api.plans import MOST_PLANS, Kernels, planning
from pipeline.backends.library import LibraryPlan
from pipeline.errors import KernelError, Unsupported
from pipeline.problem import Dtype, Problem, Request, Role, make_problem
from pipeline.problem.tensors import round_up
from pipeline.workloads.presets import presets

TORCH = framework_of(torch.Tensor)
DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}
ROLES = (Role.A, Role.B, Role.D, Role.BIAS)
FINEST_STEP, STEPS_AN_OCTAVE = 8, 4


class Product(NamedTuple):
    """D is row-major and tight. Each ld is None where its operand is tight."""

    m: int
    n: int
    k: int
    dtype: torch.dtype | Dtype
    has_bias: bool
    activation: str | None
    ordinal: int
    layout: str = "nt"
    lda: int | None = None
    ldb: int | None = None

    @property
    def problem(self) -> Problem:
        epilogue = "_".join(filter(None, ("bias" if self.has_bias else "", self.activation)))
        sizes = self.m, self.n, self.k
        request = Request(*sizes, layout=self.layout, epilogue=epilogue, lda=self.lda, ldb=self.ldb)
        dtype = self.dtype if isinstance(self.dtype, Dtype) else _preset(self.dtype)
        return make_problem(request, dtype)

    def rounded(self) -> "Product":
        """With its tokens rounded up. They are M, or K in a weight's gradient."""
        if self.layout[0] == "n":
            return self._replace(m=_rounded(self.m))
        return self._replace(k=_rounded(self.k)) if self.layout == "tn" else self


_latest: dict[tuple[Kernels, Product, str], Plan] = {}  # of products that differ only in M


@functools.lru_cache(MOST_PLANS)
def launch_of(product: Product, kernel: str, roles: tuple[Role, ...] = ROLES) -> Launch:
    """`kernel` is "BACKEND:VARIANT", "BACKEND" for its usual choice, or "" for ours."""
    backend, _, variant = kernel.partition(":")
    with planning(TORCH, product.ordinal, backend) as kernels:
        family, plan = (kernels, product.rounded(), variant), None
        if product.layout[0] == "n" and isinstance(like := _latest.get(family), LibraryPlan):
            with suppress(Unsupported, KernelError):  # the variant does not fit, or needs compiling
                plan = like.with_rows(product.m)
        if plan is None:
            if len(_latest) >= MOST_PLANS:
                _latest.clear()
            plan = _latest[family] = plan_of(kernels, product, variant)
        return launcher(TORCH, kernels, plan, roles, openmp=_openmp())


def plan_of(kernels: Kernels, product: Product, variant: str = "") -> Plan:
    """Ranking the variants takes a millisecond or two, so products of nearly one size share it."""
    problem = product.problem
    try:
        return kernels.backend.own_plan(
            problem, variant or usual_variant(kernels, product.rounded())
        )
    except Unsupported:  # at this very size, or with these strides
        if variant and product.ordinal == CPU:  # it names how the weights were packed
            raise
        return kernels.backend.own_plan(problem, kernels.best_variant(problem))


@functools.lru_cache(MOST_PLANS)
def usual_variant(kernels: Kernels, product: Product) -> str:
    return kernels.best_variant(product.problem)


@functools.cache
def _openmp() -> int:
    """The address of the function that runs torch's own CPU threads, or 0 if it has none."""
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0 if parallel else 0


@functools.cache
def _preset(dtype: torch.dtype) -> Dtype:
    return presets()[DTYPE_NAMES[dtype]]


def _rounded(tokens: int) -> int:
    if tokens == 1:  # so common that it deserves its own choice
        return 1
    return round_up(tokens, max(FINEST_STEP, (1 << tokens.bit_length() - 1) // STEPS_AN_OCTAVE))
