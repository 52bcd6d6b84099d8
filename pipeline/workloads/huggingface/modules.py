"""Finds the weight matrices among the modules of a model that transformers built."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from pipeline.workloads.huggingface.built_in import EXPERTS_PER_TOKEN
from pipeline.workloads.huggingface.meta_model import CannotBuild
from pipeline.workloads.huggingface.weights import Weight

_TOWERS = {
    "vision": r"vis(ion|ual)|image|video|vqmodel",
    "audio": r"audio|speech|codec",
    "projector": r"projector|connector|aligner|merger|qformer|resampler",
}
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|encdecatt", re.IGNORECASE)
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_ONE_EXPERT = re.compile(r"(.*experts)\.(?:expert_)?(\d+)(\..*)")
# Parameters with two dimensions that are looked up or added, and not multiplied by.
_NO_PRODUCT = re.compile(
    r"bias|embed|token|(^|[._])pos|latents|quer(y|ies)|prompt|norm|scale|A_log|\.D$|_ape$|sconv"
    r"|codebook|gamma|pad_|_emb$|^$"
)


class _Modules:
    def __init__(self, model: Any) -> None:
        self.by_path: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._has_two_halves = bool(getattr(model.config, "is_encoder_decoder", False))

    def around(self, path: str) -> Iterator[Any]:
        """The modules that hold a path, from the innermost to the model."""
        while path:
            path = path.rpartition(".")[0]
            if path in self.by_path:
                yield self.by_path[path]

    def placed(self, weight: Weight) -> Weight:
        """With what the modules around a weight say of it."""
        sizes = (
            getattr(module, name, None)
            for module, _ in zip(self.around(weight.path), range(2), strict=False)
            for name in _HEAD_SIZE
        )
        return replace(
            weight,
            head_size=next((size for size in sizes if isinstance(size, int) and size > 0), None),
            tower=self._tower(weight.path),
            is_cross_attention=bool(_CROSS_ATTENTION.search(weight.path)),
            runs=self._runs(weight.path),
        )

    def experts_per_token(self, path: str) -> int:
        for module in self.around(path):
            routers = [getattr(module, name, None) for name in ("gate", "router")]
            holders = [(each, ("top_k", *EXPERTS_PER_TOKEN)) for each in (module, *routers)]
            for holder, names in [*holders, (getattr(module, "config", None), EXPERTS_PER_TOKEN)]:
                for name in names:
                    if isinstance(count := getattr(holder, name, None), int) and count > 0:
                        return count
            if match := re.search(r"Top(\d)Router", " ".join(type(r).__name__ for r in routers)):
                return int(match[1])
        raise CannotBuild("the model does not say how many experts a token goes to")

    def _tower(self, path: str) -> str:
        outside_layers = re.split(r"\.\d+\.", path)[0]
        for tower, words in _TOWERS.items():
            if re.search(words, outside_layers):
                return tower
        half = re.search(r"(?:^|\.)(encoder|decoder)\.", path)
        return half[1] if half and self._has_two_halves else ""

    def _runs(self, path: str) -> int:
        """ALBERT runs a few layers again and again."""
        config = next((each.config for each in self.around(path) if hasattr(each, "config")), None)
        if "albert_layer_groups" in path and config:
            return config.num_hidden_layers // config.num_hidden_groups
        return 1


def weights(model: Any, note: Callable[[str], None]) -> list[Weight]:
    from torch import nn

    modules, found = _Modules(model), []
    others: Counter[str] = Counter()
    for path, module in modules.by_path.items():
        if isinstance(module, nn.Embedding):
            continue
        if isinstance(module, nn.modules.conv._ConvNd):
            others["convolutions"] += module.groups < module.in_channels or module.groups == 1
            continue
        for name, tensor in module.named_parameters(recurse=False):
            if tensor.dim() < 2 or 0 in tensor.shape:
                continue
            full = path if name == "weight" else f"{path}.{name}".strip(".")
            if weight := _weight(modules, module, full, name, list(tensor.shape)):
                found.append(modules.placed(weight))
            elif sorted(tensor.shape)[-2] > 1 and not _NO_PRODUCT.search(full):
                others[".".join(re.sub(r"\.\d+", "", full).split(".")[-2:])] += 1
    if left_out := [f"{name} ({count})" for name, count in others.items() if count]:
        note(f"These weights are not linear layers, and are left out: {', '.join(left_out[:12])}.")
    return _with_listed_experts(found, modules)


def _weight(
    modules: _Modules, module: Any, path: str, name: str, shape: list[int]
) -> Weight | None:
    from torch import nn

    kind = type(module).__name__
    names = ("bias",) if name == "weight" else (f"{name}_bias", name.replace("weight", "bias"))
    bias = any(each != name and getattr(module, each, None) is not None for each in names)
    bias = bias and not isinstance(getattr(module, names[0], None), bool)
    if "Expert" in kind and not _NO_PRODUCT.search(name) and "Norm" not in kind:
        return _experts(modules, module, path, shape, bias)
    if len(shape) != 2:
        return None
    path = path.removesuffix(".linear") if path.endswith("_proj.linear") else path  # a wrapper
    if kind == "Conv1D":
        return Weight(path, shape[1], shape[0], bias, "nn")
    if isinstance(module, nn.Linear) and (groups := getattr(module, "n_groups", 1)) > 1:
        return Weight(path, shape[0] // groups, shape[1], bias, batch=groups)
    is_linear = isinstance(module, nn.Linear) or kind.endswith(("Linear", "Router", "Gate"))
    if (is_linear and name == "weight") or name == "in_proj_weight":
        return Weight(path, shape[0], shape[1], bias)
    return None


def _experts(
    modules: _Modules, module: Any, path: str, shape: list[int], bias: bool
) -> Weight | None:
    """One parameter holds the same matrix of every expert. Servers store each as [N,K]."""
    if len(shape) == 2 and (count := getattr(module, "moe_num_experts", None)):  # DBRX stacks rows
        n, k = shape[0] // count, shape[1]
        n, k = (k, n) if path.endswith("w2") else (n, k)
    elif len(shape) == 3:
        count, n, k = shape
        if getattr(module, "is_transposed", False) or type(module).__name__.startswith("Llama4"):
            n, k = k, n
    else:
        return None
    per_token = count if "shared" in path else min(count, modules.experts_per_token(path))
    return Weight(path, n, k, bias, experts=count, experts_per_token=per_token)


def _with_listed_experts(found: list[Weight], modules: _Modules) -> list[Weight]:
    """Older models have a module for each expert."""
    matches = [_ONE_EXPERT.fullmatch(weight.path) for weight in found]
    counts = Counter(match[1] + match[3] for match in matches if match)
    merged = []
    for weight, match in zip(found, matches, strict=True):
        if not match:
            merged.append(weight)
        elif count := counts.pop(path := match[1] + match[3], 0):
            per_token = min(count, modules.experts_per_token(weight.path))
            merged.append(replace(weight, path=path, experts=count, experts_per_token=per_token))
    return merged
