"""PyTorch's own products: mm, bmm, addmm, the int8 product and the scaled one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pipeline.kernels.python.widened import separate_pass

from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported
from pipeline.formats import FORMATS
from pipeline.problem import Activation, Precision, Problem, Role
from pipeline.records.device import DeviceInfo

SCALINGS = {("tensor", "tensor"), ("row", "row"), ("1x128", "128x128"), ("mx", "mx")}
MX_LINES, MX_BLOCKS = 128, 4
MOST_SPLITS = 16


def _refuse_the_rest(problem: Problem) -> None:
    a, b, d, roles = problem.a, problem.b, problem.d, problem.tensors.keys()
    known = {Role.A, Role.B, Role.C, Role.D, Role.BIAS, Role.SCALE_A, Role.SCALE_B}
    known |= {Role.TENSOR_SCALE_A, Role.TENSOR_SCALE_B}
    is_plain = problem.alpha == 1 and not problem.beta and problem.batch == 1
    if problem.is_weight_only or problem.has_integer_weights:
        raise Unsupported("torch.mm and torch._int_mm take no quantised weights")
    if roles - known or problem.activation not in (Activation.IDENTITY, Activation.SWIGLU):
        raise Unsupported("torch has no single call for groups or for this epilogue")
    if problem.activation is Activation.SWIGLU and FORMATS[d.format].bits == 8:
        raise Unsupported("torch has no silu for an 8-bit output")
    if problem.beta and Role.BIAS in roles:
        raise Unsupported("torch.addmm adds either C or a bias, not both")
    if a.format == "int8":
        if not is_plain or Role.BIAS in roles:
            raise Unsupported("torch._int_mm takes no batch, alpha, beta or bias")
    elif FORMATS[a.format].bits <= 8:
        if (a.scaling, b.scaling) not in SCALINGS or "e2m1" in (a.format, b.format):
            raise Unsupported("torch._scaled_mm is given 8-bit operands with matching scales only")
        if not is_plain:
            raise Unsupported("torch._scaled_mm takes no batch, alpha or beta")
    elif len({FORMATS[each.format].numpy_name for each in (a, b, problem.c, d)}) > 1:
        raise Unsupported("torch.mm takes one format for A, B, C and D")


def _gemm(a: Any, b: Any, d: Any, problem: Problem, **given: Any) -> None:
    """SwiGLU goes as in an eager model, but for allocating nothing beside the sums."""
    import torch

    if problem.activation is not Activation.SWIGLU:
        return _product(a, b, d, problem, **given)
    sums = d.new_empty((*d.shape[:-1], problem.n))
    _product(a, b, sums, problem, **given)
    gate, up = sums.chunk(2, -1)
    torch.ops.aten.silu.out(gate, out=d).mul_(up)


def _product(a: Any, b: Any, d: Any, problem: Problem, **given: Any) -> None:
    import torch

    addend = given.get("c", given.get("bias"))
    if a.element_size() == 1:
        try:
            if problem.a.format == "int8":
                torch._int_mm(_with_plain_strides(a), _with_plain_strides(b), out=d)
            else:
                scales = given["scale_a"], given["scale_b"]
                if problem.a.scaling == "row":  # torch looks at the stride of the axis of one
                    scales = scales[0].view(-1)[:, None], scales[1].view(-1)[None]
                elif problem.a.scaling == "mx":
                    tiled = not torch.version.hip
                    scales = mx_scales(scales[0], tiled), mx_scales(scales[1].T, tiled)
                fast = problem.accumulator == "fp32_fast"
                torch._scaled_mm(a, b, *scales, addend, None, d.dtype, fast, out=d)
        except (RuntimeError, ValueError) as error:  # torch states its limits only when called
            raise Unsupported(str(error).splitlines()[0]) from error
    elif addend is None and problem.alpha == 1:
        (torch.mm if d.ndim == 2 else torch.bmm)(a, b, out=d)
    else:
        beta = 0 if addend is None else problem.beta or 1
        multiply = torch.addmm if d.ndim == 2 else torch.baddbmm
        multiply(d if addend is None else addend, a, b, beta=beta, alpha=problem.alpha, out=d)


def _with_plain_strides(matrix: Any) -> Any:
    """On a CPU, torch._int_mm writes nothing for a single row whose own stride is 1."""
    is_odd = matrix.shape[0] == 1 and matrix.stride() == (1, 1)
    return matrix.as_strided(matrix.shape, (matrix.shape[1], 1)) if is_odd else matrix


def mx_scales(scales: Any, tiled: bool) -> Any:
    """From [lines, blocks] to what torch._scaled_mm takes: padded to 128 lines and 4 blocks.

    NVIDIA reads tiles of that size, in which the four blocks of lines 32 apart lie side by side.
    """
    import torch

    lines, blocks = scales.shape
    if not tiled and (lines % MX_LINES or blocks % MX_BLOCKS):
        raise Unsupported("on AMD, torch takes MX scales only if M, N and K are multiples of 128")
    codes = scales.view(torch.uint8)
    if lines % MX_LINES or blocks % MX_BLOCKS:
        codes = torch.nn.functional.pad(codes, (0, -blocks % MX_BLOCKS, 0, -lines % MX_LINES))
    if tiled:
        tiles = codes.reshape(-1, MX_LINES // 32, 32, codes.shape[1] // MX_BLOCKS, MX_BLOCKS)
        codes = tiles.permute(0, 3, 2, 1, 4).reshape(codes.shape)
    return codes.contiguous().view(scales.dtype)


@contextmanager
def full_precision(torch: Any, problem: Problem) -> Iterator[None]:
    """torch's switches are global, and a user's kernel must find them as it left them."""
    cuda = torch.backends.cuda.matmul
    tf32 = problem.a.format == "tf32"
    # Left on, these let the library round split-K partial sums, or all sums, to 16 bits.
    wanted: list[tuple[Any, str, object]] = [
        (cuda, "allow_bf16_reduced_precision_reduction", False),
        (cuda, "allow_fp16_reduced_precision_reduction", False),
        (cuda, "allow_fp16_accumulation", False),
    ]
    if hasattr(cuda, "fp32_precision"):  # once anyone has set this, reading allow_tf32 raises
        wanted.append((cuda, "fp32_precision", "tf32" if tf32 else "ieee"))
        wanted.append((torch.backends.mkldnn.matmul, "fp32_precision", "ieee"))
    else:
        wanted.append((cuda, "allow_tf32", tf32))
    changed = [
        (owner, name, value, before)
        for owner, name, value in wanted
        if (before := getattr(owner, name, value)) != value and (before, value) != ("none", "ieee")
    ]
    try:
        for owner, name, value, _ in changed:
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, _, before in changed:
            if name == "fp32_precision":  # it may have been inherited from a wider setting
                setattr(owner, name, "none")
            if getattr(owner, name) != before:
                setattr(owner, name, before)


def _precision(problem: Problem, device: DeviceInfo) -> Precision:
    precision = Precision.default(problem.accumulator)
    is_fp8 = problem.a.format in ("e4m3", "e5m2") and device.kind == "cuda"
    if is_fp8 and problem.accumulator == "fp32":
        precision = precision.lowered("fp8_promoted")
    if device.kind == "cuda" and problem.batch > 1 and problem.d.format in ("bf16", "fp16"):
        # Its batched products ignore the switch, and the library may split a long K.
        bits = FORMATS[problem.d.format].precision
        precision = precision.lowered(f"partial_bits={bits} partials={MOST_SPLITS}")
    if problem.activation is Activation.SWIGLU and FORMATS[problem.d.format].bits == 16:
        precision = precision.lowered(f"epilogue_bits={FORMATS[problem.d.format].precision}")
    if device.kind == "cpu" and FORMATS[problem.d.format].bits == 8:
        precision = precision.lowered("overflow")  # its casts do not saturate
    # By AMD's descriptions of their matrix units.
    flushed = ("fp16", "bf16") if device.arch == "gfx90a" else ("bf16",)
    if device.arch.startswith(("gfx90a", "gfx11")) and problem.a.format in flushed:
        precision = precision.lowered("flush_subnormals")
    return precision


def load(device: Device, options: Mapping[str, object]) -> PythonBackend:
    wrap = torch_wrapper(device)
    import torch

    def gemm(a: Any, b: Any, d: Any, problem: Problem, **given: Any) -> None:
        if device.info.kind == "cpu" and problem.a.format not in ("fp32", "tf32"):
            return _gemm(a, b, d, problem, **given)  # no switch applies, and they take time
        with full_precision(torch, problem):
            return _gemm(a, b, d, problem, **given)

    return PythonBackend(
        gemm,
        wrap,
        precision=lambda problem: _precision(problem, device.info),
        prepare=_refuse_the_rest,
        version=f"torch {torch.__version__}",
        route=separate_pass,
    )
