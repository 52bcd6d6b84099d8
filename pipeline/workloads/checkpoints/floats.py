"""Reading layers of 4-bit and 8-bit floats. N counts a layer's outputs, and K its inputs."""

from dataclasses import replace

import numpy as np

from pipeline.errors import UsageError
from pipeline.numerics.codec import decode
from pipeline.problem.tensors import ceil_div
from pipeline.workloads.checkpoints.files import Tensors
from pipeline.workloads.checkpoints.stored import (
    FLOATS,
    Config,
    StoredWeight,
    rounds_activations,
    unpacked,
    values_of,
)
from pipeline.workloads.presets import presets

BLOCK = 128
POWERS_OF_TWO = "U8 F8_E8M0"


def _fp4_codes(tensors: Tensors, name: str) -> np.ndarray:
    return unpacked(tensors.array(name, "U8", tensors.shape(name, 2)), 4).T


def _powers_of_two(name: str, codes: np.ndarray) -> np.ndarray:
    if (codes == 255).any():
        raise UsageError(f"The tensor {name} holds 255, which is NaN.")
    return codes


def _microscaled(tensors: Tensors, name: str, codes: np.ndarray, dtype: str) -> StoredWeight:
    k, n = codes.shape
    scales = _powers_of_two(name, tensors.array(name, POWERS_OF_TWO, (n, ceil_div(k, 32))))
    return StoredWeight(presets()[dtype], {"b": codes, "scale_b": scales.T})


def _nvfp4(tensors: Tensors, layer: str, codes: np.ndarray, whole: np.ndarray) -> StoredWeight:
    k, n = codes.shape
    scales = tensors.array(f"{layer}.weight_scale", "F8_E4M3", (n, ceil_div(k, 16))).T
    both = any(f"{layer}.input_{name}" in tensors for name in ("scale", "global_scale"))
    arrays = {"b": codes, "scale_b": scales, "tensor_scale_b": whole}
    return StoredWeight(presets()["nvfp4" if both else "nvfp4_a16"], arrays)


def read_packed_fp4(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """compressed-tensors, whose NVFP4 divides by its global scale."""
    codes, scale = _fp4_codes(tensors, f"{layer}.weight_packed"), f"{layer}.weight_scale"
    if tensors.kind(scale) in POWERS_OF_TWO.split():
        dtype = "mxfp4" if rounds_activations(config, "float", 4) else "mxfp4_a16"
        return _microscaled(tensors, scale, codes, dtype)
    if not (divisor := tensors.array(f"{layer}.weight_global_scale", FLOATS, (1,))).all():
        raise UsageError(f"The tensor {layer}.weight_global_scale is zero.")
    return _nvfp4(tensors, layer, codes, 1 / divisor)


def read_modelopt_nvfp4(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    whole = tensors.array(f"{layer}.weight_scale_2", FLOATS, (1,))
    return _nvfp4(tensors, layer, _fp4_codes(tensors, f"{layer}.weight"), whole)


def read_fp8(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """DeepSeek's weight_scale_inv multiplies, as the other name does."""
    n, k = tensors.shape(f"{layer}.weight", 2)
    codes = tensors.array(f"{layer}.weight", "F8_E4M3", (n, k)).T
    name = f"{layer}.weight_scale"
    if f"{name}_inv" in tensors or (name not in tensors and "weight_block_size" in config):
        name += "_inv"
    count, blocks = tensors.count(name), (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    is_coded = tensors.kind(name) in POWERS_OF_TWO.split()
    if is_coded and count == n * ceil_div(k, 32):
        return _microscaled(tensors, name, codes, "mxfp8")
    in_blocks = config.get("weight_block_size") or any(values_of(config, "block_structure"))
    if count not in (1, n) or (in_blocks and tensors.shape(name) == blocks):
        dtype, shape = presets()["fp8_block"], blocks
    elif rounds_activations(config, "float", 8) is False:
        dtype, shape = presets()["fp8_a16"], (count, 1)
    elif count == 1:
        dtype, shape = presets()["fp8"], (1, 1)
    else:
        dtype, shape = replace(presets()["fp8"], scale_a="row", scale_b="row"), (n, 1)
    scales = tensors.array(name, f"{FLOATS} {POWERS_OF_TWO}", shape).T
    if is_coded:
        scales = decode(_powers_of_two(name, scales), "e8m0").astype(np.float32)
    if dtype.scale_b == "row":
        scales = np.broadcast_to(scales, (1, n))
    return StoredWeight(dtype, {"b": codes, "scale_b": scales})


def read_gpt_oss(tensors: Tensors, stem: str, expert: int) -> StoredWeight:
    experts, n, blocks, _ = tensors.shape(f"{stem}_blocks", 4)
    codes = tensors.array(f"{stem}_blocks", "U8", (experts, n, blocks, 16))[expert]
    scales = tensors.array(f"{stem}_scales", "U8", (experts, n, blocks))[expert]
    arrays = {"b": unpacked(codes.reshape(n, -1), 4).T}
    arrays["scale_b"] = _powers_of_two(f"{stem}_scales", scales).T
    return StoredWeight(presets()["mxfp4_a16"], arrays)
