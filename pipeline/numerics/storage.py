"""A tensor on the host, laid out bit for bit as a kernel sees it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pipeline.formats import FORMATS
from pipeline.numerics.codec import code_type, decode, encode, padding_code
from pipeline.problem import Tensor

POISON = 0xFF  # fills outputs before a launch; NaN in every floating-point output format


def logical_view(flat: np.ndarray, tensor: Tensor) -> np.ndarray:
    """[batch, rows, cols], from one item an element in storage order."""
    return as_strided(flat, tensor.shape, [step * flat.itemsize for step in tensor.strides])


@dataclass(frozen=True)
class Stored:
    tensor: Tensor
    flat: np.ndarray  # one code an element, padding included

    @classmethod
    def blank(cls, tensor: Tensor) -> "Stored":
        flat = np.empty(tensor.stored_elements, code_type(tensor.format))
        if not tensor.is_tight:
            flat.fill(padding_code(tensor.format))
        return cls(tensor, flat)

    @classmethod
    def of_values(cls, tensor: Tensor, values: np.ndarray) -> "Stored":
        stored = cls.blank(tensor)
        stored.codes[...] = encode(values, tensor.format)
        return stored

    @classmethod
    def of_bytes(cls, tensor: Tensor, packed: np.ndarray) -> "Stored":
        bits = FORMATS[tensor.format].bits
        if bits == 1:
            return cls(tensor, np.unpackbits(packed, bitorder="little"))
        if bits == 4:
            return cls(tensor, np.stack([packed & 15, packed >> 4], axis=1).reshape(-1))
        return cls(tensor, packed.view(code_type(tensor.format)))

    @cached_property
    def packed(self) -> np.ndarray:
        """The bytes for a device. Read it only once the codes are final."""
        bits = FORMATS[self.tensor.format].bits
        if bits == 1:
            return np.packbits(self.flat, bitorder="little")
        if bits == 4:
            return np.asarray(self.flat[0::2] | self.flat[1::2] << 4)
        return self.flat.view(np.uint8)

    @cached_property
    def codes(self) -> np.ndarray:
        return logical_view(self.flat, self.tensor)

    def values(self, *index: int | slice | np.ndarray) -> np.ndarray:
        return decode(self.codes[index], self.tensor.format)

    def changed_padding(self) -> int:
        """How many elements of an output's padding no longer hold the poison."""
        # Masks are written a word at a time, so their padding is the kernel's to use.
        if self.tensor.is_tight or self.tensor.format == "bit":
            return 0
        changed = self.flat != np.iinfo(self.flat.dtype).max
        logical_view(changed, self.tensor)[...] = False
        return int(np.count_nonzero(changed))


def padding_bytes(format: str, size_bytes: int) -> np.ndarray:
    """What surrounds an input. Only e8m0's equals the poison, so a copy shows among the outputs."""
    count = size_bytes * 8 // FORMATS[format].bits
    codes = np.full(count, padding_code(format), code_type(format))
    return Stored(Tensor.dense(format, (1, 1, count)), codes).packed


def negate_columns(packed: np.ndarray, tensor: Tensor, mask: int) -> None:
    """In place, negate each of the first 32 columns whose bit is set in `mask`."""
    bits, width = FORMATS[tensor.format].bits, min(tensor.cols, 32)
    chosen = mask >> np.arange(width) & 1
    if bits == 4:
        index = np.indices((tensor.batch, tensor.rows, width), sparse=True)
        offsets = np.asarray(sum(i * step for i, step in zip(index, tensor.strides, strict=True)))
        np.bitwise_xor.at(packed, offsets // 2, (chosen << 3 + 4 * (offsets % 2)).astype(np.uint8))
        return
    codes = logical_view(packed.view(code_type(tensor.format)), tensor)[..., :width]
    if tensor.format == "int8":
        np.negative(codes, out=codes, where=chosen.astype(bool))
        return
    signs = chosen.astype(codes.dtype) << bits - 1
    codes ^= signs * (codes != 0) if tensor.format.endswith("fnuz") else signs
