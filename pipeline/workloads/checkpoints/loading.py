"""Loading a model, with its quantised layers as the values that their codes stand for."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from transformers.pytorch_utils import Conv1D

from pipeline.errors import UsageError
from pipeline.workloads.checkpoints.files import Tensors
from pipeline.workloads.checkpoints.stored import StoredLayer, StoredWeight

Track = Callable[[list[StoredLayer]], Iterable[StoredLayer]]  # shows progress through a list


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    read: Callable[[], StoredWeight]


class StoredMatrices:
    """Finds a checkpoint's quantised matrices among a model's weights, by their values.

    Names would not do: transformers renames tensors as it loads them, and joins those of experts.
    """

    def __init__(self, wide: Any) -> None:
        self._wide = wide
        self._by_hash: dict[int, list[StoredMatrix]] = {}
        self._heights: dict[int, set[int]] = {}  # by the hash of a matrix's first line

    def __bool__(self) -> bool:
        return bool(self._by_hash)

    def add(self, values: Any, matrix: StoredMatrix) -> None:
        self._by_hash.setdefault(self._hash(values), []).append(matrix)
        self._heights.setdefault(self._hash(values[0]), set()).add(len(values))

    def parts_of(self, weight: Any) -> list[tuple[StoredMatrix, slice]]:
        """Those that make up an [N,K] weight, with the lines of each. Empty if some are missing."""
        parts, first = [], 0
        while first < len(weight):
            for height in sorted(self._heights.get(self._hash(weight[first]), ())):
                lines = slice(first, first + height)
                if equals := self._by_hash.get(self._hash(weight[lines])):
                    break
            else:
                return []
            parts.append((equals[0], lines))
            equals.append(equals.pop(0))  # equal matrices take turns, so each name is used once
            first += height
        return parts

    def _hash(self, values: Any) -> int:
        flat = values.detach().to(self._wide).contiguous().flatten()
        return xxhash.xxh3_128_intdigest(flat.view(torch.uint8).numpy())


def load(
    folder: Path, tensors: Tensors, layers: list[StoredLayer], track: Track
) -> tuple[Any, StoredMatrices]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    named = getattr(transformers, next(iter(config.architectures or []), ""), None)
    kind = named or transformers.MODEL_MAPPING[type(config)]
    if getattr(kind, "main_input_name", "input_ids") != "input_ids":
        raise UsageError(f"{kind.__name__} takes {kind.main_input_name}, and only text is given.")
    is_wide = config.dtype in (torch.float16, torch.bfloat16, torch.float32)
    wide = config.dtype if is_wide else torch.bfloat16
    stored, values = StoredMatrices(wide), None
    if layers:
        replaced = {name for layer in layers for name in layer.tensors}
        values = {name: tensors.tensor(name) for name in tensors.names if name not in replaced}
        transposed = _transposed_weights(kind, config)
        for layer in track(layers):
            whole = _widened(layer, wide, stored)
            values[layer.parameter] = (
                whole.T.contiguous() if layer.parameter in transposed else whole
            )
    try:
        model, report = kind.from_pretrained(
            None if layers else folder,
            state_dict=values,
            config=config,
            dtype=wide if layers else "auto",
            use_safetensors=True,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except RuntimeError:  # which names no tensor
        shapes = {name: tuple(each.shape) for name, each in (values or {}).items()}
        _require_experts_alike(shapes or {name: tensors.shape(name) for name in tensors.names})
        raise
    _require_whole(report, layers)
    return model.eval(), stored


def _widened(layer: StoredLayer, wide: Any, stored: StoredMatrices) -> Any:
    matrices = []
    for expert in range(layer.experts or 1):
        matrices.append(torch.from_numpy(layer.read(expert).values()).to(wide))
        if not torch.stack(matrices[-1].aminmax()).isfinite().all():
            raise UsageError(f"The values of {', '.join(layer.tensors)} overflow {wide}.")
        name = layer.parameter.removesuffix(".weight") + (f".{expert}" if layer.experts else "")
        stored.add(matrices[-1], StoredMatrix(name, partial(layer.read, expert)))
    # gpt-oss multiplies by [experts, K, N].
    return torch.stack([each.T for each in matrices]) if layer.experts else matrices[0]


def _transposed_weights(kind: Any, config: Any) -> set[str]:
    """GPT-2 keeps its weights as [K,N], but quantisers store them as they do any other's."""
    with torch.device("meta"):
        model = kind(config)
    return {
        f"{path}.weight"
        for root in (model, model.base_model)
        for path, module in root.named_modules()
        if isinstance(module, Conv1D)
    }


def _require_whole(report: dict[str, Any], layers: list[StoredLayer]) -> None:
    """transformers fills what is missing, or has another shape, with random numbers."""
    if missing := sorted(report["missing_keys"]):
        raise _lacking(missing[0])
    made_from = {layer.parameter: ", ".join(layer.tensors) for layer in layers}
    for name, found, wanted in sorted(report["mismatched_keys"]):
        subject = f"layer of {made_from[name]}" if name in made_from else f"tensor {name}"
        raise UsageError(f"The {subject} is {tuple(found)}, but config.json says {tuple(wanted)}.")


def _require_experts_alike(shapes: dict[str, tuple[int, ...]]) -> None:
    experts: defaultdict[str, set[str]] = defaultdict(set)  # their numbers, by layer
    found: defaultdict[tuple[str, str], list[tuple[int, ...]]] = defaultdict(list)
    for name, shape in shapes.items():
        if match := re.fullmatch(r"(.*experts)\.(\d+)\.(.+)", name):
            experts[match[1]].add(match[2])
            found[match[1], match[3]].append(shape)
    for (layer, part), each in found.items():
        usual = statistics.mode(each)
        for name in (f"{layer}.{number}.{part}" for number in sorted(experts[layer])):
            if name not in shapes:
                raise _lacking(name)
            if shapes[name] != usual:
                raise UsageError(
                    f"The tensor {name} is {shapes[name]}, and other experts' {usual}."
                )


def _lacking(name: str) -> UsageError:
    return UsageError(f"The checkpoint lacks the tensor {name}, or the codes that stand for it.")
