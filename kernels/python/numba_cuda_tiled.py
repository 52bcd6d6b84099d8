"""A shared-memory GEMM in numba.cuda, on the ordinary fp32 units: for fp32 and the simulator.

A block of SIDE×SIDE threads owns a square tile of D. It steps along K a slab at a time: all
threads copy the slabs of A and B to shared memory, each along its contiguous axis, and then every
thread multiplies a REACH×REACH patch out of registers. Operands arrive flat with their strides, so
one kernel serves all layouts. bf16 travels as uint16, which the simulator can run too.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np

from pipeline.backends.base import Arguments, Launch, Plan
from pipeline.backends.views import View, as_numpy, dlpack_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.problem import OPERAND_ROLES, Activation, Precision, Problem, Role
from pipeline.problem.tensors import ceil_div

STORAGE = {"bf16": "uint16", "fp16": "float16", "fp32": "float32"}
DEPTH = 16
LARGEST_GRID_Y = 65535

# Threads along a block's side, and outputs along a thread's. The simulator gives each CUDA thread
# a Python one, so it gets a small block.
GPU_TILE, SIMULATOR_TILE = (16, 8), (4, 4)

cuda: Any = None  # set by `import_cuda`; the simulator swaps this global while a kernel runs


def import_cuda() -> None:
    global cuda
    try:
        import numba_cuda  # noqa: F401  (numba's own CUDA target is deprecated)
        from numba import cuda as module
    except ImportError as error:
        raise Unsupported("numba-cuda is not installed: install the [cuda] extra") from error
    cuda = module


def _conversions(format: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """To fp32 and back."""

    def from_bf16(code: Any) -> Any:
        return np.uint32(np.uint32(code) << 16).view(np.float32)

    def to_bf16(value: Any) -> Any:
        bits = np.float32(value).view(np.uint32)
        return np.uint16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16)

    def as_fp32(value: Any) -> Any:
        return np.float32(value)

    pair = (from_bf16, to_bf16) if format == "bf16" else (as_fp32, as_fp32)
    return cuda.jit(device=True, inline=True)(pair[0]), cuda.jit(device=True, inline=True)(pair[1])


@functools.cache
def make_kernel(input_format: str, output_format: str, tile: tuple[int, int]) -> Any:
    widen, narrow = _conversions(input_format)[0], _conversions(output_format)[1]
    side, reach = tile
    edge, threads = side * reach, side * side
    pitch = edge + 1  # odd, so that a column of a slab spreads over the banks

    @cuda.jit(device=True, inline=True)
    def fetch(
        slab: Any, data: Any, strides: Any, first: Any, size: Any, front: Any, k: Any
    ) -> None:
        start = cuda.blockIdx.y * strides[0]
        for index in range(cuda.threadIdx.x, edge * DEPTH, threads):
            if strides[2] == 1:
                line, step = index // DEPTH, index % DEPTH
            else:
                line, step = index % edge, index // edge
            value = np.float32(0)
            if first + line < size and front + step < k:
                value = widen(
                    data[start + (first + line) * strides[1] + (front + step) * strides[2]]
                )
            slab[step, line] = value

    @cuda.jit
    def kernel(
        a: Any, b: Any, d: Any, a_strides: Any, b_strides: Any, d_strides: Any, sizes: Any
    ) -> None:
        m, n, k = sizes
        a_slab = cuda.shared.array((DEPTH, pitch), numba.float32)
        b_slab = cuda.shared.array((DEPTH, pitch), numba.float32)
        sums = cuda.local.array((reach, reach), numba.float32)
        b_line = cuda.local.array(reach, numba.float32)
        tiles_n = (n + edge - 1) // edge
        top, left = cuda.blockIdx.x // tiles_n * edge, cuda.blockIdx.x % tiles_n * edge
        down, across = cuda.threadIdx.x // side, cuda.threadIdx.x % side
        for i in range(reach):
            for j in range(reach):
                sums[i, j] = 0

        for front in range(0, k, DEPTH):
            fetch(a_slab, a, a_strides, top, m, front, k)
            fetch(b_slab, b, b_strides, left, n, front, k)
            cuda.syncthreads()
            for step in range(DEPTH):
                for j in range(reach):
                    b_line[j] = b_slab[step, across + j * side]
                for i in range(reach):
                    a_value = a_slab[step, down + i * side]
                    for j in range(reach):
                        sums[i, j] += a_value * b_line[j]
            cuda.syncthreads()  # nobody refills a slab that another thread still reads

        start = cuda.blockIdx.y * d_strides[0]
        for i in range(reach):
            for j in range(reach):
                row, col = top + down + i * side, left + across + j * side
                if row < m and col < n:
                    d[start + row * d_strides[1] + col * d_strides[2]] = narrow(sums[i, j])

    return kernel


def signature(input_format: str, output_format: str) -> tuple[Any, ...]:
    formats = (input_format, input_format, output_format)
    arrays = [getattr(numba.types, STORAGE[format])[::1] for format in formats]
    return (*arrays, *[numba.types.UniTuple(numba.int64, 3)] * 4)


class TiledBackend:
    capturable = True

    def __init__(self, device: Device) -> None:
        import_cuda()
        self._device, self._simulated = device, device.info.kind == "cpu"
        if self._simulated and not numba.config.ENABLE_CUDASIM:
            raise Unsupported("it needs an NVIDIA GPU, or NUMBA_ENABLE_CUDASIM=1 for the simulator")
        if not self._simulated:
            cuda.select_device(device.ordinal)
            cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False
        self._tile = SIMULATOR_TILE if self._simulated else GPU_TILE
        self._edge = self._tile[0] * self._tile[1]
        self.version = f"numba {numba.__version__}"

    def variants(self, problem: Problem) -> list[str]:
        if problem.a.format != problem.b.format or {problem.a.format, problem.d.format} - {
            *STORAGE
        }:
            raise Unsupported("it takes bf16, fp16 and fp32, with A and B alike")
        is_plain = problem.alpha == 1 and problem.activation is Activation.IDENTITY
        if (
            not is_plain
            or len(problem.tensors) > len(OPERAND_ROLES)
            or problem.accumulator == "fp64"
        ):
            raise Unsupported("it computes a plain A·B in fp32: no alpha, beta, groups or epilogue")
        if problem.batch > LARGEST_GRID_Y:
            raise Unsupported(f"it takes batches of up to {LARGEST_GRID_Y}")
        return [f"{self._edge}x{self._edge}x{DEPTH}"]

    def plan(self, problem: Problem, variant: str) -> Plan:
        if [variant] != (known := self.variants(problem)):
            raise Unsupported(f"it has no variant {variant}, only {known[0]}")
        kernel = make_kernel(problem.a.format, problem.d.format, self._tile)
        if not self._simulated:
            kernel.compile(signature(problem.a.format, problem.d.format))
        a, b, d = (problem.tensors[role].strides for role in OPERAND_ROLES)
        scalars = (a, (b[0], b[2], b[1]), d, (problem.m, problem.n, problem.k))
        grid = (ceil_div(problem.m, self._edge) * ceil_div(problem.n, self._edge), problem.batch)
        stream = 0 if self._simulated else cuda.external_stream(self._device.stream)
        configured = kernel[grid, self._tile[0] ** 2, stream]

        def bind(arguments: Arguments) -> Launch:
            arrays = [self._flat(problem, role, arguments.data[role]) for role in OPERAND_ROLES]
            return functools.partial(configured, *arrays, *scalars)

        return Plan(Precision(block=0), bind)

    def _flat(self, problem: Problem, role: Role, address: int) -> Any:
        tensor = problem.tensors[role]
        dtype = np.dtype(STORAGE[tensor.format])
        view = View(address, (tensor.stored_elements,), (1,), dtype, tensor.stored_bytes)
        if self._simulated:
            return as_numpy(view)
        return cuda.as_cuda_array(dlpack_wrapper(self._device)(view), sync=False)


def load(device: Device, options: Mapping[str, object]) -> TiledBackend:
    return TiledBackend(device)
