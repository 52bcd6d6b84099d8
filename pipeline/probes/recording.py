"""Recordings: .npz files of raw bits, in the two layouts of docs/reference/probes.md."""

import re
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from tokenize import TokenError

import numpy as np

from pipeline.errors import UsageError
from pipeline.files import replacing
from pipeline.numerics.codec import code_type
from pipeline.probes.instructions import INPUT_TYPES, SUM_TYPES, Instruction
from pipeline.probes.tiles import Tiles
from pipeline.records.results import SCHEMA, require_schema

RECORDING = "recording.npz"
LARGEST_BYTES = 2**27  # unpacked
LARGEST_DEPTH = 256
_BY_INSTRUCTION = re.compile(r"((?:([a-z0-9]+)_)?([a-z0-9]+)_([a-z0-9]+))\.[cd]")
_BY_TYPE = re.compile(r"([a-z0-9]+)\.[cd]_([a-z0-9]+)")
_UNREADABLE = (ValueError, EOFError, RuntimeError, MemoryError, TokenError, zlib.error)


def write_recording(path: Path, recorded: Iterable[Tiles]) -> None:
    arrays = {
        f"{tiles.instruction.name}.{key}": getattr(tiles, key)
        for tiles in recorded
        for key in "abcd"
    }
    with replacing(path) as scratch:
        np.savez_compressed(scratch, schema=SCHEMA, **arrays)


def read_recording(path: Path) -> list[Tiles]:
    """Raises UsageError."""
    arrays = _load(path)
    if "schema" in arrays and arrays["schema"].size == 1:
        require_schema(arrays["schema"].item(), path)
    found: dict[Instruction, list[str]] = {}
    for key in arrays:
        if named := _BY_INSTRUCTION.fullmatch(key):
            instruction = Instruction(named[2] or "", named[3], named[4])
            found[instruction] = [f"{named[1]}.{each}" for each in "abcd"]
        elif named := _BY_TYPE.fullmatch(key):
            endings = ("a", "b", f"c_{named[2]}", f"d_{named[2]}")
            found[Instruction("", named[1], named[2])] = [f"{named[1]}.{each}" for each in endings]
    if not found:
        raise UsageError(
            f"{path} is not a recording: it has no array named like mma_f16_f32.d or f16.d_f32."
        )
    return [_tiles(path, instruction, keys, arrays) for instruction, keys in found.items()]


def _load(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Name a recording, such as a probe's {RECORDING}.")
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(each.file_size for each in archive.infolist()) > LARGEST_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of 128 MiB. Split it.")
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
                if name.endswith(".npy")
            }
    except (OSError, zipfile.BadZipFile, *_UNREADABLE) as error:
        raise UsageError(f"{path} is cut off, or is not an .npz file of numbers: {error}") from None


def _tiles(
    path: Path, instruction: Instruction, keys: list[str], arrays: dict[str, np.ndarray]
) -> Tiles:
    if instruction.input_type not in INPUT_TYPES or instruction.sum_type not in SUM_TYPES:
        raise UsageError(
            f"{path}: {keys[3]} names an unknown type. Inputs are {', '.join(INPUT_TYPES)}, "
            f"and sums are {', '.join(SUM_TYPES)}."
        )
    parts = []
    for key, format in zip(keys, [instruction.inputs] * 2 + [instruction.sums] * 2, strict=True):
        if key not in arrays:
            raise UsageError(f"{path} has no array {key}. Record all of {', '.join(keys)}.")
        array, wanted = arrays[key], code_type(format.name)
        if array.dtype.kind not in "uif" or array.itemsize != wanted.itemsize:
            raise UsageError(f"{path}: {key} is {array.dtype}. Store its raw bits as {wanted}.")
        parts.append(array.astype(array.dtype.newbyteorder("="), order="C").view(wanted))
    a, b, c, d = parts
    if (a.ndim, b.ndim, c.ndim, d.ndim) == (2, 2, 1, 1):  # one dot product a case
        a, b, c, d = a[:, None], b[:, None], c[:, None, None], d[:, None, None]
    if not (
        a.ndim == b.ndim == 3
        and a.shape[::2] == b.shape[::2]
        and c.shape == d.shape == (*a.shape[:2], b.shape[1])
        and d.size
        and 1 <= a.shape[2] <= LARGEST_DEPTH
    ):
        shapes = ", ".join(f"{key} {list(arrays[key].shape)}" for key in keys)
        raise UsageError(
            f"{path}: the shapes {shapes} do not give D = A·Bᵀ + C with K up to {LARGEST_DEPTH}."
        )
    return Tiles(instruction, a, b, c, d)
