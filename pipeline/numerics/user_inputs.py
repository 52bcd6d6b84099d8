"""The user's own operands and scales, from an .npz or a .safetensors file."""

import re
import textwrap
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from pipeline.errors import UsageError
from pipeline.formats import FORMATS
from pipeline.numerics.codec import code_type, decode, value_table
from pipeline.numerics.input_set import TIMED, InputSet, Side, sides
from pipeline.numerics.quantization_error import Source, whole_error
from pipeline.numerics.storage import Stored
from pipeline.numerics.timed_set import other_inputs, rounded_operand
from pipeline.problem import OUTPUT_ROLES, WEIGHT_ROLES, Case, Role, Tensor

LARGEST_FILE_BYTES = 64 << 30
NARROW_FLOATS = {"BF16": "bf16", "F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0"}
NARROW_FLOATS |= {"F8_E4M3FNUZ": "e4m3fnuz", "F8_E5M2FNUZ": "e5m2fnuz"}
KEYS = [role.key for role in Role if role not in OUTPUT_ROLES and role is not Role.GROUP_OFFSETS]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    read = _read_safetensors if path.suffix.lower() == ".safetensors" else _read_npz
    arrays = {key.lower(): array for key, array in read(path).items()}
    if arrays.keys() - set(KEYS) or not {"a", "b"} <= arrays.keys():
        raise UsageError(
            f"inputs={path} holds {textwrap.shorten(', '.join(arrays), 200) or 'nothing'}. It "
            f"needs a and b, and may hold {', '.join(KEYS[2:])}: np.savez(path, a=..., b=...)."
        )
    return arrays


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_small(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path) as archive:
            return {key: archive[key] for key in archive.files}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"inputs={path} cannot be read as numpy's .npz: {error}") from error


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Narrow floats come as their values, so any dtype can be made from them."""
    try:
        _require_small(path, path.stat().st_size)
        with safetensors.safe_open(path, "numpy") as file:
            if strange := [key for key in list(file.keys()) if key.lower() not in KEYS]:
                return dict.fromkeys(strange, np.empty(0))  # such as a whole checkpoint
        tensors = safetensors.deserialize(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"inputs={path} cannot be read as safetensors: {error}") from error
    arrays = {}
    for key, tensor in tensors:
        if (kind := tensor["dtype"]) in NARROW_FLOATS:
            codes = np.frombuffer(tensor["data"], code_type(NARROW_FLOATS[kind]))
            flat = _as_float32(codes, NARROW_FLOATS[kind])
        elif sized := re.fullmatch(r"([FIU])(8|16|32|64)", kind):
            flat = np.frombuffer(tensor["data"], f"<{sized[1].lower()}{int(sized[2]) // 8}")
        else:
            raise UsageError(f"inputs: {key} holds {kind}. Save it as floats or whole bytes.")
        arrays[key] = flat.reshape(tensor["shape"])
    return arrays


def _as_float32(codes: np.ndarray, format: str) -> np.ndarray:
    """Which holds every format of up to 16 bits exactly."""
    return np.asarray(value_table(format).astype(np.float32)[codes])


def _require_small(path: Path, size_bytes: int) -> None:
    if size_bytes > LARGEST_FILE_BYTES:
        raise UsageError(f"inputs={path} unpacks to more than 64 GiB, which is the limit.")


def operand_sizes(arrays: dict[str, np.ndarray]) -> tuple[int, int, int, int]:
    """M, N, K and the batch."""
    a, b = arrays["a"].shape, arrays["b"].shape
    if not (2 <= len(a) <= 3 and 2 <= len(b) <= 3 and a[-1] == b[-2]):
        raise UsageError(
            f"inputs: a is {a} and b is {b}, but they must be [M,K] and [K,N] whatever the layout, "
            "with a batch axis in front if there is one."
        )
    return a[-2], b[-1], a[-1], a[0] if len(a) == 3 else 1


def user_set(case: Case, arrays: dict[str, np.ndarray], with_error: bool = True) -> InputSet:
    """An operand that comes with its scales is stored as it is; one without is quantised."""
    problem, arrays = case.problem, dict(arrays)
    stored, sources = other_inputs(case), []
    if not problem.beta:
        arrays.pop("c", None)
    for side in sides(problem):
        if not side.scaling.format and side.scale_role.key in arrays:
            arrays[side.tensor_scale_role.key] = arrays.pop(side.scale_role.key)
        scale_roles = side.roles[1:]
        missing = sorted(role.key for role in scale_roles if role.key not in arrays)
        if 0 < len(missing) < len(scale_roles):
            names = " and ".join(role.key for role in scale_roles)
            raise UsageError(f"inputs: {missing[0]} is missing. Give {names} together, or none.")
        if missing or not scale_roles:
            tensor = problem.tensors[side.role]
            if missing and FORMATS[tensor.format].is_integer:  # real numbers, yet to be rounded
                tensor = replace(tensor, format="fp32")
            values = _values(arrays.pop(side.role.key), side.role, tensor)
            sources.append(_source(side, values))
            stored |= rounded_operand(side, sources[-1], case.seed)
    for key, array in arrays.items():
        role = Role[key.upper()]
        if role not in problem.tensors:
            raise UsageError(f"inputs: {key} has no use with this dtype and epilogue.")
        tensor = problem.tensors[role]
        stored[role] = Stored.of_values(tensor, _values(array, role, tensor))
        if role is Role.SCALE_INDEX:
            _require_whole_groups(stored[role].values(), problem.b.group)
    inputs = InputSet(TIMED, problem, stored)
    error = whole_error(inputs, sources) if with_error and len(sources) == 2 else None
    return InputSet(TIMED, problem, stored, quantization_error=error)


def _require_whole_groups(index: np.ndarray, group: int) -> None:
    if (np.sort(index) != np.arange(index.shape[-1]) // group).any():
        raise UsageError(f"inputs: scale_index must be k // {group} for every k, in any order.")


def _source(side: Side, values: np.ndarray) -> Source:
    scaling = side.scaling
    kind = np.float32 if scaling.format else np.float64 if scaling.per_tensor else values.dtype
    return lambda batch, rows: side.oriented(values)[batch, rows].astype(kind, copy=False)


def _values(array: np.ndarray, role: Role, tensor: Tensor) -> np.ndarray:
    spec = FORMATS[tensor.format]
    if [size for size in array.shape if size != 1] != [size for size in tensor.shape if size != 1]:
        shape = tensor.shape[1:] if tensor.batch == 1 else tensor.shape
        raise UsageError(f"inputs: {role.key} is {array.shape}, but this problem needs {shape}.")
    # np.savez keeps a narrow type's bits but loses its name.
    is_raw = array.dtype.kind == "V" or (array.dtype.kind == "u" and not spec.is_integer)
    if is_raw and array.dtype.itemsize == code_type(tensor.format).itemsize:
        codes = array.view(code_type(tensor.format))
        if spec.bits < 8 and codes.max() >= 2**spec.bits:
            raise UsageError(f"inputs: {role.key} must hold one {spec.name} code a byte, unpacked.")
        array = _as_float32(codes, spec.name) if spec.bits <= 16 else decode(codes, spec.name)
    elif is_raw or array.dtype.kind not in "fiub":
        raise UsageError(
            f"inputs: {role.key} holds {array.dtype}, not numbers or {spec.name} bits."
        )
    if not np.isfinite(array).all():
        raise UsageError(f"inputs: {role.key} holds NaN or infinity, so no result can be checked.")
    is_quantised = role in (Role.A, Role.B) and spec.bits <= 8 and not spec.is_integer
    limit = FORMATS["fp32"] if is_quantised else spec  # scales are worked out in fp32
    if float(array.min()) < limit.lowest or float(array.max()) > limit.largest:
        raise UsageError(f"inputs: {role.key} has values beyond the range of {limit.name}.")
    needs_whole = spec.is_integer and role in WEIGHT_ROLES and tensor.format != "int8"
    if needs_whole and array.dtype.kind == "f" and (array % 1).any():
        raise UsageError(f"inputs: {role.key} must hold whole numbers, as it comes with scales.")
    if tensor.format == "e8m0" and (np.frexp(array)[0] != 0.5).any():
        raise UsageError(f"inputs: {role.key} must hold powers of two, or their codes as uint8.")
    # Narrow formats are rounded from float32 many times faster, and to the same codes.
    is_narrow = spec.name != "int32" and np.can_cast(array.dtype, np.float32)
    return array.reshape(tensor.shape).astype(np.float32 if is_narrow else np.float64, copy=False)
