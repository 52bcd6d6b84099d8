"""How one tensor of a problem is stored. Mirrors gemm_role and gemm_tensor in kernels/abi.h."""

from dataclasses import dataclass
from enum import IntEnum

from pipeline.formats import FORMATS


class Role(IntEnum):
    A = 0
    B = 1
    C = 2
    D = 3
    SCALE_A = 4
    SCALE_B = 5
    TENSOR_SCALE_A = 6
    TENSOR_SCALE_B = 7
    BIAS = 8
    GROUP_OFFSETS = 9
    AUX_IN = 10
    AUX_OUT = 11
    SUM_D = 12
    SUM_A = 13
    SUM_B = 14
    ZERO_B = 15
    SCALE_INDEX = 16

    @property
    def key(self) -> str:
        """Its name in files and as a keyword argument."""
        return self.name.lower()


OPERAND_ROLES = (Role.A, Role.B, Role.D)  # those that every problem has
WEIGHT_ROLES = (Role.B, Role.SCALE_B, Role.ZERO_B, Role.SCALE_INDEX)  # one for each matrix of B
OUTPUT_ROLES = frozenset({Role.D, Role.AUX_OUT, Role.SUM_D, Role.SUM_A, Role.SUM_B})


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


@dataclass(frozen=True)
class Tensor:
    """A batch of matrices of logical shape [rows, cols]. Strides count elements."""

    format: str
    batch: int
    rows: int
    cols: int
    column_major: bool
    ld: int
    batch_stride: int
    block: tuple[int, int] = (1, 1)  # of a scale: the operand's rows and columns that share one

    @classmethod
    def dense(
        cls,
        format: str,
        shape: tuple[int, int, int],
        *,
        column_major: bool = False,
        ld_multiple: int = 1,
        block: tuple[int, int] = (1, 1),
    ) -> "Tensor":
        batch, rows, cols = shape
        lines, length = (cols, rows) if column_major else (rows, cols)
        ld = round_up(length, ld_multiple)
        return cls(format, batch, rows, cols, column_major, ld, lines * ld, block)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.rows, self.cols

    @property
    def strides(self) -> tuple[int, int, int]:
        between = self.batch_stride if self.batch > 1 else 0
        return (between, 1, self.ld) if self.column_major else (between, self.ld, 1)

    @property
    def elements(self) -> int:
        return self.batch * self.rows * self.cols

    @property
    def stored_elements(self) -> int:
        """Padding included."""
        lines = self.cols if self.column_major else self.rows
        return (self.batch - 1) * self.batch_stride + lines * self.ld

    @property
    def packed_bytes(self) -> int:
        return ceil_div(self.elements * FORMATS[self.format].bits, 8)

    @property
    def stored_bytes(self) -> int:
        return ceil_div(self.stored_elements * FORMATS[self.format].bits, 8)

    @property
    def is_tight(self) -> bool:
        return self.stored_elements == self.elements

    @property
    def is_padded(self) -> bool:
        """Whether its lines lie further apart than their length."""
        return self.ld != (self.rows if self.column_major else self.cols)
