"""The reference product on a GPU, with a sample of every slab recomputed on the CPU."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from pipeline.devices.gpu import THREADS, Gpu
from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.numerics.codec import value_table
from pipeline.numerics.input_set import InputSet, Side, parts, sides
from pipeline.numerics.reference import SLAB_ELEMENTS, Slab
from pipeline.numerics.threads import slices
from pipeline.problem.tensors import Role, ceil_div

TILE = 64  # of `product` in kernels/harness/reference.h
SAMPLED_ROWS, SAMPLED_COLUMNS = 4, 16
DECODED_ELEMENTS = 1 << 26


class _Factor(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("codes", "values", "scales", "zero_points", "groups"),
            *("bits", "offset", "outer_stride", "k_stride"),
            *("scale_outer", "scale_depth", "scale_pitch"),
        )
    )


class GpuReference:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._staging = np.empty((2, 0))

    def __call__(self, inputs: InputSet, with_squares: bool) -> Iterator[Slab]:
        gpu, problem = self._gpu, inputs.problem
        (side_a, side_b), n, k = sides(problem), problem.n, problem.k
        height = max(1, min(problem.m, SLAB_ELEMENTS // n, DECODED_ELEMENTS // k))
        if self._staging.shape[1] < height * n:
            elements = max(height * n, min(SLAB_ELEMENTS, 16 * height * n))
            self._staging = gpu.pinned(16 * elements).view(np.float64).reshape(2, -1)
        with ExitStack() as owned:
            a, b, sums, squares = (
                self._allocate(owned, 8 * size) for size in (height * k, n * k, *[height * n] * 2)
            )
            # Its own copy of the operands: the kernels under test can reach the others.
            factor_a, factor_b = (self._factor(owned, inputs, side) for side in (side_a, side_b))
            for part in parts(problem):
                self._select(factor_a, inputs, side_a, part.batch)
                self._select(factor_b, inputs, side_b, part.weights)
                self._decode(factor_b, slice(0, n), k, b)
                for rows in slices(part.rows.start, part.rows.stop, height):
                    m = rows.stop - rows.start
                    self._decode(factor_a, rows, k, a)
                    grid = (ceil_div(m, TILE) * ceil_div(n, TILE), 1)
                    gpu.launch(gpu.harness, "product", grid, THREADS, a, b, m, n, k, sums, squares)
                    host = [each[: m * n].reshape(m, n) for each in self._staging]
                    gpu.download_into(host[0], sums)
                    if with_squares:
                        gpu.download_into(host[1], squares)
                    slab = Slab(part.batch, rows, host[0], host[1] if with_squares else None)
                    _confirm(inputs, slab, part.weights)
                    yield slab

    def _allocate(self, owned: ExitStack, size_bytes: int) -> int:
        address = self._gpu.allocate(size_bytes)
        owned.callback(self._gpu.free, address)
        return address

    def _factor(self, owned: ExitStack, inputs: InputSet, side: Side) -> _Factor:
        def uploaded(array: np.ndarray) -> int:
            self._gpu.upload(address := self._allocate(owned, array.nbytes), array)
            return address

        stored, bits, scaling = inputs.stored[side.role], FORMATS[side.format].bits, side.scaling
        outer_stride, k_stride = stored.tensor.strides[1:]
        if side.role is Role.B:
            outer_stride, k_stride = k_stride, outer_stride
        scales = inputs.scales(side, 0)
        blocks = 0 if scales is None else scales.size
        return _Factor(
            codes=uploaded(stored.packed),
            values=uploaded(value_table(side.format)) if bits <= 16 else 0,
            scales=self._allocate(owned, 8 * blocks) if blocks else 0,
            zero_points=self._allocate(owned, blocks) if scaling.zero_points else 0,
            groups=self._allocate(owned, 4 * inputs.problem.k) if scaling.reordered else 0,
            bits=bits,
            outer_stride=outer_stride,
            k_stride=k_stride,
            scale_outer=scaling.outer if scaling.format else side.outer,
            scale_depth=scaling.depth or inputs.problem.k,
            scale_pitch=0 if scales is None else scales.shape[1],
        )

    def _select(self, factor: _Factor, inputs: InputSet, side: Side, batch: int) -> None:
        factor.offset = batch * inputs.stored[side.role].tensor.strides[0]
        if (scales := inputs.scales(side, batch)) is not None:
            self._gpu.upload(factor.scales, np.ascontiguousarray(scales))
        if factor.zero_points:
            zero_points = side.oriented(inputs.stored[Role.ZERO_B].codes)[batch]
            self._gpu.upload(factor.zero_points, np.ascontiguousarray(zero_points, np.uint8))
        if factor.groups:
            groups = inputs.stored[Role.SCALE_INDEX].codes[batch, 0]
            self._gpu.upload(factor.groups, np.ascontiguousarray(groups, np.int32))

    def _decode(self, factor: _Factor, rows: slice, k: int, target: int) -> None:
        gpu, count = self._gpu, rows.stop - rows.start
        grid = (min(ceil_div(count * k, THREADS), 16 * gpu.info.cores), 1)
        gpu.launch(gpu.harness, "decode", grid, THREADS, factor, rows.start, count, k, target)


def _confirm(inputs: InputSet, slab: Slab, weights: int) -> None:
    """A faulty GPU must not be able to vouch for itself."""
    side_a, side_b = sides(inputs.problem)
    rng = np.random.default_rng(slab.rows.start)
    rows, cols = (
        np.append(rng.integers(size, size=count - 1), size - 1)
        for size, count in zip(slab.sums.shape, (SAMPLED_ROWS, SAMPLED_COLUMNS), strict=True)
    )
    a, b = (
        inputs.real(side_a, slab.batch, rows + slab.rows.start),
        inputs.real(side_b, weights, cols),
    )
    terms = a[:, None] * b
    slack = 2.0**-50 * inputs.problem.k * np.abs(terms).sum(-1)
    if not (np.abs(slab.sums[np.ix_(rows, cols)] - terms.sum(-1)) <= slack).all():
        raise UsageError(
            "This GPU's float64 reference disagrees with the CPU's, so the GPU may be faulty. "
            "Run again with reference=cpu to judge its kernels."
        )
