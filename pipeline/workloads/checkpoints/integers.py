"""Reading layers of integer codes. N counts a layer's outputs, K its inputs and G its groups."""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.errors import UsageError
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

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight columns lies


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


def _integers(
    tensors: Tensors,
    config: Config,
    names: tuple[str, str],
    bits: int,
    arrays: dict[str, np.ndarray],
) -> StoredWeight:
    """From unsigned codes. `names` are those of the scales, and of the index if there is one."""
    k = len(arrays["b"])
    widths = [each for key in ("bits", "w_bit", "num_bits") for each in values_of(config, key)]
    if widths and bits not in widths:
        raise UsageError(
            f"The tensor {names[0]} goes with {bits}-bit codes, but the config says {widths[0]}."
        )
    stated = values_of(config, "group_size") + values_of(config, "q_group_size")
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


def read_gptq(stores_less: bool, config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """Codes are packed along K, and zero points along N. The first format stores those less one."""
    words, n = tensors.shape(f"{layer}.qweight", 2)
    groups, zero_words = tensors.shape(f"{layer}.qzeros", 2)
    bits = _bits(f"{layer}.qzeros", zero_words, n)
    zeros = tensors.array(f"{layer}.qzeros", "I32", (groups, zero_words)).view(np.uint32)
    if stores_less:  # whole words, so that a borrow from the next zero point is undone
        zeros = zeros + np.uint32(0x11111111 if bits == 4 else 0x01010101)
    arrays = {
        "b": unpacked(tensors.array(f"{layer}.qweight", "I32", (words, n)).T, bits).T,
        "zero_b": unpacked(zeros, bits)[:, :n],
        "scale_b": tensors.array(f"{layer}.scales", FLOATS, (groups, n)),
    }
    return _integers(tensors, config, (f"{layer}.scales", f"{layer}.g_idx"), bits, arrays)


def read_awq(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """Codes and zero points are both packed along N, the even columns first."""
    (k, words), groups = (
        tensors.shape(f"{layer}.qweight", 2),
        tensors.shape(f"{layer}.qzeros", 2)[0],
    )

    def columns(name: str, rows: int) -> np.ndarray:
        codes = unpacked(tensors.array(f"{layer}.{name}", "I32", (rows, words)), 4)
        return codes.reshape(rows, words, 8)[..., AWQ_NIBBLES].reshape(rows, -1)

    arrays = {"b": columns("qweight", k), "zero_b": columns("qzeros", groups)}
    arrays["scale_b"] = tensors.array(f"{layer}.scales", FLOATS, (groups, 8 * words))
    return _integers(tensors, config, (f"{layer}.scales", ""), 4, arrays)


def read_packed_integers(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """compressed-tensors: codes along K and zero points along N, both raised by half the range."""
    stem = f"{layer}.weight"
    n, k = tensors.array(f"{stem}_shape", "I32 I64", (2,)).tolist()
    words, groups = tensors.shape(f"{stem}_packed", 2)[1], tensors.shape(f"{stem}_scale", 2)[1]
    bits = _bits(f"{stem}_packed", words, k)
    arrays = {
        "b": unpacked(tensors.array(f"{stem}_packed", "I32", (n, words)), bits)[:, :k].T,
        "scale_b": tensors.array(f"{stem}_scale", FLOATS, (n, groups)).T,
    }
    if f"{stem}_zero_point" in tensors or set(values_of(config, "symmetric")) == {False}:
        zeros = tensors.array(f"{stem}_zero_point", "I32", (ceil_div(n * bits, 32), groups))
        arrays["zero_b"] = unpacked(zeros.T, bits)[:, :n]
    return _integers(tensors, config, (f"{stem}_scale", f"{stem}_g_idx"), bits, arrays)


def read_int8(config: Config, tensors: Tensors, layer: str) -> StoredWeight:
    """One signed code a byte, even where it has 4 bits, with scales for a tensor, row or group."""
    stem = f"{layer}.weight"
    n, k = tensors.shape(stem, 2)
    codes, count = tensors.array(stem, "I8", (n, k)).T, tensors.count(f"{stem}_scale")
    shape = (1, 1) if count == 1 else (n, max(1, count // n))

    def by_group(name: str, kinds: str) -> np.ndarray:
        return np.broadcast_to(tensors.array(name, kinds, shape), (n, shape[1])).T

    scales, has_zeros = by_group(f"{stem}_scale", FLOATS), f"{stem}_zero_point" in tensors
    zeros = by_group(f"{stem}_zero_point", "I8") if has_zeros else np.zeros_like(scales, np.int8)
    fits = all(each.min() >= -8 and each.max() < 8 for each in (codes, zeros))
    bits = 4 if fits and 4 in values_of(config, "num_bits") else 8
    is_plain = bits == 8 and len(scales) == 1 and not zeros.any()
    if is_plain and rounds_activations(config, "int", 8) is not False:
        return StoredWeight(presets()["w8a8"], {"b": codes, "scale_b": scales})
    middle = np.uint8(1 << bits - 1)
    arrays = {"b": codes.view(np.uint8) + middle, "zero_b": zeros.view(np.uint8) + middle}
    arrays["scale_b"] = scales
    return _integers(tensors, config, (f"{stem}_scale", f"{stem}_g_idx"), bits, arrays)
