"""Finding a checkpoint, and reading its tensors one at a time."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from pipeline.errors import UsageError

# Never code, and never pickles.
DOWNLOADED = ["*.json", "*.safetensors", "*.txt", "*.model"]
SKIPPED = ["*/*", "consolidated*"]  # copies for other runtimes
E4M3_NAN = 0x7F  # with either sign


def find_folder(name: str) -> Path:
    """Downloads the model unless `name` is a folder."""
    from huggingface_hub import snapshot_download

    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise UsageError(f"model={name} is a file. Name the folder that holds config.json.")
    try:
        return Path(snapshot_download(name, allow_patterns=DOWNLOADED, ignore_patterns=SKIPPED))
    except Exception as error:  # the Hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"model={name} is no folder here, and could not be downloaded: {cause}"
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    if not isinstance(fields, dict):
        raise UsageError(f"{path} must hold a JSON object.")
    return fields


def quantization_config(folder: Path) -> dict[str, Any]:
    """Empty for a checkpoint that states none."""
    stated = read_json(folder / "config.json").get("quantization_config")
    for name in ("quantize_config.json", "hf_quant_config.json"):  # GPTQ's, and ModelOpt's
        if not stated and (folder / name).exists():
            stated = read_json(folder / name)
    if not stated and (folder / "quant_config.json").exists():  # early releases of AutoAWQ
        stated = {"quant_method": "awq"} | read_json(folder / "quant_config.json")
    return stated if isinstance(stated, dict) else {}


def _shards(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(each, str) for each in shards.values()):
        raise UsageError(f"{index} needs a weight_map from each tensor's name to its file's.")
    return sorted(set(shards.values()))


class Tensors:
    """Those of all the shards in a folder."""

    def __init__(self, folder: Path) -> None:
        paths = sorted(folder.glob("*.safetensors"))
        if (index := folder / "model.safetensors.index.json").exists():
            paths = [folder / name for name in _shards(index)]
        elif (single := folder / "model.safetensors").exists():
            paths = [single]
        if not paths:
            raise UsageError(f"{folder} holds no .safetensors file, and no other kind is read.")
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safetensors.safe_open(path, "pt")
            except (OSError, safetensors.SafetensorError) as error:
                raise UsageError(f"{path} is missing or damaged: {error}") from error
            self._files |= dict.fromkeys(file.keys(), file)

    @property
    def names(self) -> list[str]:
        return list(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def kind(self, name: str) -> str:
        """In safetensors' words, such as I32 or F8_E4M3."""
        if name not in self._files:
            raise UsageError(f"The checkpoint lacks the tensor {name}.")
        return str(self._files[name].get_slice(name).get_dtype())

    def shape(self, name: str, dimensions: int | None = None) -> tuple[int, ...]:
        self.kind(name)
        shape = tuple(self._files[name].get_slice(name).get_shape())
        if dimensions is not None and (len(shape) != dimensions or 0 in shape):
            raise UsageError(f"The tensor {name} is {shape}, but needs {dimensions} dimensions.")
        return shape

    def count(self, name: str) -> int:
        return math.prod(self.shape(name))

    def tensor(self, name: str) -> Any:
        return self._files[name].get_tensor(name)

    def array(self, name: str, kinds: str, shape: tuple[int, ...]) -> np.ndarray:
        """Of one of `kinds`. 8-bit floats come as their codes, and wider ones as float32."""
        import torch

        if (kind := self.kind(name)) not in kinds.split():
            raise UsageError(f"The tensor {name} holds {kind}, not {' or '.join(kinds.split())}.")
        found = self.shape(name)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise UsageError(f"The tensor {name} is {found}, but its layer needs {shape}.")
        tensor = self.tensor(name).reshape(shape)
        if tensor.is_floating_point():
            tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor.float()
        array = np.asarray(tensor.numpy())
        is_finite = array & E4M3_NAN != E4M3_NAN if kind == "F8_E4M3" else np.isfinite(array)
        if not is_finite.all():
            raise UsageError(f"The tensor {name} holds NaN or infinity.")
        return array
