"""One call as a library saw it, and its translation into a row-major `Request`."""

from dataclasses import dataclass, replace

from pipeline.formats import FORMATS
from pipeline.problem import EPILOGUES, Request
from pipeline.problem.dtypes import usual_c_format
from pipeline.workloads.presets import INPUT_FORMATS, OUTPUT_FORMATS, find_format, name_dtype


class Unusable(Exception):
    """The line is a GEMM, but not one that can be run here. It is counted under this reason."""


@dataclass(frozen=True)
class Found:
    request: Request
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Matrix:
    """How an operand is stored, as it enters the product. None is whatever the file leaves out."""

    type: str | None  # in the file's own spelling
    column_major: bool | None = True
    ld: int | None = None
    batch_stride: int | None = None
    scaling: str | None = None

    def transposed(self) -> "Matrix":
        return replace(self, column_major=not self.column_major)


@dataclass(frozen=True)
class Gemm:
    """D[m,n] = A[m,k]·B[k,n], each matrix in either order."""

    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    d: Matrix
    c: Matrix | None = None  # None is stored as D is
    batch: int | None = 1
    alpha: float | None = None
    beta: float | None = None
    epilogue: str | None = "none"
    tf32: bool = False  # fp32 operands are multiplied as tf32
    fast_accumulation: bool = False

    def swapped(self) -> "Gemm":
        """The same bytes read as Dᵀ = Bᵀ·Aᵀ, which turns BLAS's column-major D row-major.

        BLAS's bias runs down D's columns, so it arrives along N, where ours lies.
        """
        gradients = {"bgrad_a": "bgrad_b", "bgrad_b": "bgrad_a"}
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b.transposed(),
            b=self.a.transposed(),
            c=self.c and self.c.transposed(),
            d=self.d.transposed(),
            epilogue=gradients.get(self.epilogue or "", self.epilogue),
        )

    def found(self, *assumptions: str) -> Found:
        if self.epilogue and self.epilogue not in EPILOGUES:
            raise Unusable(f"the epilogue {self.epilogue} has no counterpart here")
        c = self.c if self.c and self.beta else self.d
        if c.column_major != self.d.column_major:
            raise Unusable("C and D are stored in different orders")
        width = EPILOGUES[self.epilogue or "none"].activation.output_columns(self.n)
        if c is self.d and width != self.n:
            c = replace(c, ld=None, batch_stride=None)
        stored = [
            self._storage(self.a, self.m, self.k),
            self._storage(self.b, self.k, self.n),
            self._storage(c, self.m, self.n),
            self._storage(self.d, self.m, width),
        ]
        (lda, ldb, ldc, ldd), strides, overlaps = zip(*stored, strict=True)
        if any(overlaps):
            assumptions += (
                "a batch's matrices lie one after another; here they interleave or repeat",
            )
        dtype, overrides = name_dtype(self._formats(c)) if self.a.type else (None, ())
        orders = [_ORDERS[each.column_major] for each in (self.a, self.b, self.d)]
        request = Request(
            self.m,
            self.n,
            self.k,
            batch=self.batch,
            layout=orders[0] + orders[1] if orders[0] and orders[1] else None,
            out_layout=orders[2] or None,
            epilogue=self.epilogue,
            alpha=self.alpha,
            beta=self.beta,
            lda=lda,
            ldb=ldb,
            ldc=ldc,
            ldd=ldd,
            stride_a=strides[0],
            stride_b=strides[1],
            stride_c=strides[2],
            stride_d=strides[3],
            dtype=dtype,
            dtype_overrides=overrides,
        )
        return Found(request, assumptions)

    def _storage(self, matrix: Matrix, rows: int, cols: int) -> tuple[int | None, int | None, bool]:
        """The leading dimension, the batch stride if it is padded, and whether batches overlap."""
        lines, length = (cols, rows) if matrix.column_major else (rows, cols)
        ld = matrix.ld
        if ld is not None and lines == 1:  # nothing steps by it, so libraries log any value
            ld = max(ld, length)
        if matrix.batch_stride is None or self.batch in (None, 1):
            return ld, None, False
        spare = matrix.batch_stride - lines * (ld or length)
        return ld, matrix.batch_stride if spare > 0 else None, spare < 0

    def _formats(self, c: Matrix) -> dict[str, str]:
        stated = {}
        for key, matrix in (("a", self.a), ("b", self.b)):
            is_presets = matrix.scaling == "group"  # no file's own words can say that
            format = (
                str(matrix.type) if is_presets else _format(matrix.type, INPUT_FORMATS, "input")
            )
            stated[key] = "tf32" if self.tf32 and format == "fp32" else format
            if matrix.scaling and (FORMATS[format].bits <= 8 or matrix.scaling != "tensor"):
                stated[f"scale_{key}"] = matrix.scaling
        if self.d.type:
            stated["d"] = _format(self.d.type, OUTPUT_FORMATS, "output")
            usual_c = usual_c_format(stated["d"])
            if c is not self.d and (format := _format(c.type, OUTPUT_FORMATS, "C")) != usual_c:
                stated["c"] = format
        if self.fast_accumulation and stated["a"].startswith(("e4m3", "e5m2")):
            stated["accumulator"] = "fp32_fast"
        return stated


_ORDERS = {None: "", False: "n", True: "t"}


def _format(name: str | None, allowed: frozenset[str], role: str) -> str:
    format = find_format(name or "")
    if format is None or format not in allowed:
        raise Unusable(f"the {role} type {name} has no counterpart here")
    return format
