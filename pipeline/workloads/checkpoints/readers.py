"""The stored codes of a layer that is already quantised, whichever library wrote it.

N counts a layer's outputs, K its inputs and G its groups. Words are packed lowest bits first.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.errors import UsageError
from pipeline.numerics.input_set import sides
from pipeline.numerics.reference import decoded
from pipeline.numerics.user_inputs import user_set
from pipeline.problem import Case, Dtype, Request, make_problem
from pipeline.problem.tensors import ceil_div
from pipeline.workloads.checkpoints.files import Tensors
from pipeline.workloads.presets import presets

FLOATS = "F16 BF16 F32"
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies
BLOCK = 128


@dataclass(frozen=True)
class StoredWeight:
    dtype: Dtype
    arrays: dict[str, np.ndarray]  # as `inputs=` takes them, so b is [K,N]

    def values(self) -> np.ndarray:
        """[N,K]"""
        k, n = self.arrays["b"].shape
        case = Case(make_problem(Request(1, n, k), self.dtype))
        inputs = user_set(case, self.arrays | {"a": np.zeros((1, k))}, with_error=False)
        return decoded(inputs, sides(case.problem)[1], 0, slice(0, n))


@dataclass(frozen=True)
class StoredLayer:
    parameter: str  # its name in a model that is not quantised
    tensors: list[str]  # those that take its place
    read: Callable[[int], StoredWeight]  # of one expert, or of 0
    experts: int = 0  # 0 for a plain matrix


def stored_layers(tensors: Tensors, config: dict[str, Any]) -> Iterator[StoredLayer]:
    """A layer's tensors tell its format. Only GPTQ and AWQ need the config to tell them apart."""
    beside: dict[str, list[str]] = {}
    for name in tensors.names:
        beside.setdefault(name.rpartition(".")[0], []).append(name)
    for name in tensors.names:
        layer, _, last = name.rpartition(".")
        if last.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            read = partial(_gpt_oss, tensors, stem)
            yield StoredLayer(stem, [name, f"{stem}_scales"], read, tensors.shape(name, 4)[0])
        elif reader := _reader(tensors, name, last, config):
            own = [each for each in beside[layer] if each != f"{layer}.bias"]
            yield StoredLayer(f"{layer}.weight", own, partial(_plain, reader, tensors, layer))


Reader = Callable[[Tensors, str], StoredWeight]


def _plain(reader: Reader, tensors: Tensors, layer: str, expert: int) -> StoredWeight:
    return reader(tensors, layer)


def _reader(tensors: Tensors, name: str, last: str, config: dict[str, Any]) -> Reader | None:
    kind, method = tensors.kind(name), str(config.get("quant_method", "gptq")).lower()
    if last == "qweight":
        layout = config.get("checkpoint_format") or config.get("format") or config.get("version")
        layout = str(layout or {"awq": "gemm"}.get(method, method)).lower()
        if (method, layout) == ("awq", "gemm"):
            return partial(_awq, config)
        if method == "gptq" and layout in ("gptq", "gptq_v2"):
            return partial(_gptq, config, layout == "gptq")
        raise UsageError(f"The tensor {name} is in {method}'s layout {layout}, which is not read.")
    if last == "weight_packed":
        return partial(_packed_integers, config) if kind == "I32" else _packed_fp4
    if last == "weight" and kind == "U8" and method != "bitsandbytes":
        return _modelopt_nvfp4
    if last == "weight" and kind in ("F8_E4M3", "I8") and method != "bitsandbytes":
        return _bytes
    if last == "weight" and kind not in (*FLOATS.split(), "F64"):
        raise UsageError(f"The tensor {name} holds {kind} in a layout that is not read.")
    return None


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


def _bits(name: str, words: int, codes: int) -> int:
    for bits in (4, 8):
        if ceil_div(codes * bits, 32) == words:
            return bits
    raise UsageError(
        f"The tensor {name} has {words} words for {codes} codes, which fits neither 4 nor 8 bits."
    )


def _group(name: str, k: int, groups: int, stated: list[Any]) -> int:
    """The stated sizes come first, because the last group may be short."""
    sizes = [each for each in stated if isinstance(each, int) and each > 0]
    if groups == 1 and all(size >= k for size in sizes[:1]):
        return k
    for size in sizes or [k // groups]:
        if size and size % 16 == 0 and ceil_div(k, size) == groups:
            return size
    wanted = f"groups of {sizes[0]}" if sizes else "equal groups of a multiple of 16"
    raise UsageError(f"The tensor {name} has {groups} groups for {k} inputs, not {wanted}.")


def _values_of(fields: Any, key: str) -> list[Any]:
    """At any depth, because a config may give some layers settings of their own."""
    if not isinstance(fields, dict):
        return []
    own = [fields[key]] if key in fields else []
    return own + [value for each in fields.values() for value in _values_of(each, key)]


def _integers(
    tensors: Tensors,
    config: dict[str, Any],
    names: tuple[str, str],
    bits: int,
    arrays: dict[str, np.ndarray],
) -> StoredWeight:
    """From unsigned codes. `names` are those of the scales, and of the index if there is one."""
    k = len(arrays["b"])
    stated = _values_of(config, "group_size") + _values_of(config, "q_group_size")
    groups = len(arrays["scale_b"])
    is_mixed = len(stated) > 1 and groups == 1
    group = k if is_mixed else _group(names[0], k, groups, stated)
    in_order = np.arange(k) // group
    index = tensors.array(names[1], "I32 I64", (k,)) if names[1] in tensors else in_order
    if (np.sort(index) != in_order).any():
        raise UsageError(f"The tensor {names[1]} does not put {group} inputs in each group.")
    if (index != in_order).any():
        arrays["scale_index"] = index
    middle = 1 << bits - 1
    name, format = ("w4a16_zp", "uint4") if bits == 4 else ("w8a16", "uint8")
    if "zero_b" not in arrays or (arrays["zero_b"] == middle).all():
        arrays.pop("zero_b", None)
        arrays["b"] = (arrays["b"] - np.uint8(middle)).view(np.int8)
        name, format = name.removesuffix("_zp"), format.removeprefix("u")
    wide = "fp16" if tensors.kind(names[0]) == "F16" else "bf16"
    fields: dict[str, Any] = {"a": wide, "b": format, "d": wide}
    fields |= {"group": "row" if group == k else group, "reordered": "scale_index" in arrays}
    return StoredWeight(replace(presets()[name], **fields), arrays)


def _gptq(config: dict[str, Any], stores_less: bool, tensors: Tensors, layer: str) -> StoredWeight:
    """Codes are packed along K, and zero points along N. The first format stores those less one."""
    words, n = tensors.shape(f"{layer}.qweight", 2)
    groups, zero_words = tensors.shape(f"{layer}.qzeros", 2)
    bits = _bits(f"{layer}.qzeros", zero_words, n)
    zeros = tensors.array(f"{layer}.qzeros", "I32", (groups, zero_words)).view(np.uint32)
    if stores_less:  # whole words, so that a borrow from the next zero point is undone
        zeros = zeros + np.uint32(0x11111111 if bits == 4 else 0x01010101)
    arrays = {
        "b": _unpacked(tensors.array(f"{layer}.qweight", "I32", (words, n)).T, bits).T,
        "zero_b": _unpacked(zeros, bits)[:, :n],
        "scale_b": tensors.array(f"{layer}.scales", FLOATS, (groups, n)),
    }
    return _integers(tensors, config, (f"{layer}.scales", f"{layer}.g_idx"), bits, arrays)


def _awq(config: dict[str, Any], tensors: Tensors, layer: str) -> StoredWeight:
    """Codes and zero points are both packed along N, the even columns first."""
    (k, words), groups = (
        tensors.shape(f"{layer}.qweight", 2),
        tensors.shape(f"{layer}.qzeros", 2)[0],
    )

    def columns(name: str, rows: int) -> np.ndarray:
        codes = _unpacked(tensors.array(f"{layer}.{name}", "I32", (rows, words)), 4)
        return codes.reshape(rows, words, 8)[..., AWQ_NIBBLES].reshape(rows, -1)

    arrays = {"b": columns("qweight", k), "zero_b": columns("qzeros", groups)}
    arrays["scale_b"] = tensors.array(f"{layer}.scales", FLOATS, (groups, 8 * words))
    return _integers(tensors, config, (f"{layer}.scales", ""), 4, arrays)


def _packed_integers(config: dict[str, Any], tensors: Tensors, layer: str) -> StoredWeight:
    """compressed-tensors: codes along K and zero points along N, both raised by half the range."""
    stem = f"{layer}.weight"
    n, k = tensors.array(f"{stem}_shape", "I32 I64", (2,)).tolist()
    words, groups = tensors.shape(f"{stem}_packed", 2)[1], tensors.shape(f"{stem}_scale", 2)[1]
    bits = _bits(f"{stem}_packed", words, k)
    arrays = {
        "b": _unpacked(tensors.array(f"{stem}_packed", "I32", (n, words)), bits)[:, :k].T,
        "scale_b": tensors.array(f"{stem}_scale", FLOATS, (n, groups)).T,
    }
    if f"{stem}_zero_point" in tensors or set(_values_of(config, "symmetric")) == {False}:
        zeros = tensors.array(f"{stem}_zero_point", "I32", (ceil_div(n * bits, 32), groups))
        arrays["zero_b"] = _unpacked(zeros.T, bits)[:, :n]
    return _integers(tensors, config, (f"{stem}_scale", f"{stem}_g_idx"), bits, arrays)


def _fp4_codes(tensors: Tensors, name: str) -> np.ndarray:
    return _unpacked(tensors.array(name, "U8", tensors.shape(name, 2)), 4).T


def _mx_scales(name: str, codes: np.ndarray) -> np.ndarray:
    if (codes == 255).any():
        raise UsageError(f"The tensor {name} holds 255, which is NaN.")
    return codes


def _nvfp4(tensors: Tensors, layer: str, codes: np.ndarray, whole: np.ndarray) -> StoredWeight:
    k, n = codes.shape
    scales = tensors.array(f"{layer}.weight_scale", "F8_E4M3", (n, ceil_div(k, 16))).T
    both = any(f"{layer}.input_{name}" in tensors for name in ("scale", "global_scale"))
    arrays = {"b": codes, "scale_b": scales, "tensor_scale_b": whole}
    return StoredWeight(presets()["nvfp4" if both else "nvfp4_a16"], arrays)


def _packed_fp4(tensors: Tensors, layer: str) -> StoredWeight:
    """compressed-tensors, whose NVFP4 divides by its global scale."""
    codes, scale = _fp4_codes(tensors, f"{layer}.weight_packed"), f"{layer}.weight_scale"
    k, n = codes.shape
    if tensors.kind(scale) == "U8":
        scales = _mx_scales(scale, tensors.array(scale, "U8", (n, ceil_div(k, 32))))
        return StoredWeight(presets()["mxfp4_a16"], {"b": codes, "scale_b": scales.T})
    if not (divisor := tensors.array(f"{layer}.weight_global_scale", FLOATS, (1,))).all():
        raise UsageError(f"The tensor {layer}.weight_global_scale is zero.")
    return _nvfp4(tensors, layer, codes, 1 / divisor)


def _modelopt_nvfp4(tensors: Tensors, layer: str) -> StoredWeight:
    whole = tensors.array(f"{layer}.weight_scale_2", FLOATS, (1,))
    return _nvfp4(tensors, layer, _fp4_codes(tensors, f"{layer}.weight"), whole)


def _bytes(tensors: Tensors, layer: str) -> StoredWeight:
    """fp8 or int8. DeepSeek's weight_scale_inv multiplies, as the other name does."""
    n, k = tensors.shape(f"{layer}.weight", 2)
    codes = tensors.array(f"{layer}.weight", "F8_E4M3 I8", (n, k)).T
    is_deepseeks = f"{layer}.weight_scale_inv" in tensors
    name = f"{layer}.weight_scale{'_inv' if is_deepseeks else ''}"
    count = np.prod(tensors.shape(name))
    if codes.dtype == np.int8:
        dtype, shape = presets()["w8a8"], (n, 1)
    elif is_deepseeks or count not in (1, n):
        dtype, shape = presets()["fp8_block"], (ceil_div(n, BLOCK), ceil_div(k, BLOCK))
    elif count == n:
        dtype, shape = replace(presets()["fp8"], scale_a="row", scale_b="row"), (n, 1)
    else:
        dtype, shape = presets()["fp8"], (1, 1)
    return StoredWeight(dtype, {"b": codes, "scale_b": tensors.array(name, FLOATS, shape).T})


def _gpt_oss(tensors: Tensors, stem: str, expert: int) -> StoredWeight:
    experts, n, blocks, _ = tensors.shape(f"{stem}_blocks", 4)
    codes = tensors.array(f"{stem}_blocks", "U8", (experts, n, blocks, 16))[expert]
    scales = tensors.array(f"{stem}_scales", "U8", (experts, n, blocks))[expert]
    arrays = {"b": _unpacked(codes.reshape(n, -1), 4).T}
    arrays["scale_b"] = _mx_scales(f"{stem}_scales", scales).T
    return StoredWeight(presets()["mxfp4_a16"], arrays)
