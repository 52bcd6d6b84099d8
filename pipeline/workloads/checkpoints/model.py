"""Running a model on a prompt, and showing each layer's operands as it is reached."""

import bisect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from pipeline.errors import UsageError
from pipeline.workloads.checkpoints.files import Tensors, find_folder, quantization_config
from pipeline.workloads.checkpoints.readers import StoredLayer, StoredWeight, stored_layers

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
ROUTERS = ("router", "gate", "shared_expert_gate")  # servers do not quantise them

# Where each function takes its activations and weights, and whether those are [N,K].
PRODUCTS = {
    "linear": (0, 1, True),
    "addmm": (1, 2, False),
    **dict.fromkeys(("mm", "matmul", "__matmul__"), (0, 1, False)),
}

Track = Callable[[list[StoredLayer]], Iterable[StoredLayer]]  # shows progress through a list


@dataclass(frozen=True)
class LayerCall:
    name: str
    a: np.ndarray  # [tokens, K]
    b: np.ndarray  # [K, N]
    is_expert: bool  # and so has only the tokens that were routed to it
    stored: StoredWeight | None


class Model:
    def __init__(self, name: str, track: Track) -> None:
        self.name, self._folder = name, find_folder(name)
        config, tensors = quantization_config(self._folder), Tensors(self._folder)
        self._stored = {each.parameter: each for each in stored_layers(tensors, config)}
        values = _widened(tensors, list(self._stored.values()), track) if self._stored else None
        with _explained(f"model={name} could not be loaded"):
            self._model = _load(self._folder, values)
        head = getattr(self._model.get_output_embeddings(), "weight", None)
        self._weights = sorted(
            (
                (weight.data_ptr(), path, weight)
                for path, weight in self._model.named_parameters()
                if weight.ndim in (2, 3) and weight is not head
                if path.removesuffix(".weight").rpartition(".")[2] not in ROUTERS
            ),
            key=lambda each: each[0],
        )

    @property
    def is_quantised(self) -> bool:
        return bool(self._stored)

    @property
    def has_tokenizer(self) -> bool:
        return any((self._folder / name).exists() for name in TOKENIZER_FILES)

    def tokenize(self, prompt: str) -> list[int]:
        with _explained(f"The tokenizer of model={self.name} failed"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._folder, trust_remote_code=False
            )
            return list(tokenizer(prompt)["input_ids"])

    def random_tokens(self, count: int, seed: int) -> list[int]:
        with _explained(f"model={self.name} takes no tokens"):
            size = self._model.config.get_text_config().vocab_size
        return list(np.random.default_rng(seed).integers(size, size=count).tolist())

    def run(self, tokens: list[int], visit: Callable[[LayerCall], None]) -> None:
        """Each weight matrix is visited once, in the order of use."""
        config, seen = self._model.config, set()
        most = getattr(config.get_text_config(), "max_position_embeddings", None)
        if most and len(tokens) > most:
            raise UsageError(f"model={self.name} takes {most} tokens at most, not {len(tokens)}.")

        def watch(a: Any, b: Any) -> None:
            if b.data_ptr() not in seen and (call := self._call(a, b)):
                seen.add(b.data_ptr())
                visit(call)

        given = {"input_ids": torch.tensor([tokens])}
        if config.is_encoder_decoder:
            given["decoder_input_ids"] = given["input_ids"]
        with _explained(f"model={self.name} could not run on text"), torch.no_grad(), _Watch(watch):
            self._model(**given)

    def _call(self, a: Any, b: Any) -> LayerCall | None:
        """None unless `b` is one of the weights, or one expert's part of one."""
        at = bisect.bisect(self._weights, b.data_ptr(), key=lambda each: each[0]) - 1
        start, path, weight = self._weights[at]
        expert, inside = divmod(b.data_ptr() - start, b.nbytes)
        is_whole = weight.shape[-2:].numel() == b.numel() and not inside
        if at < 0 or not is_whole or expert * b.nbytes >= weight.nbytes or not a.numel():
            return None
        prefix = f"{self._model.base_model_prefix}."
        names = (path, path.removeprefix(prefix), prefix + path)
        layer = next((self._stored[name] for name in names if name in self._stored), None)
        name = path.removesuffix(".weight") + (f".{expert}" if weight.ndim == 3 else "")
        operands = (each.detach().float().numpy() for each in (a.reshape(-1, len(b)), b))
        stored = layer.read(expert) if layer else None
        return LayerCall(name, next(operands), next(operands), weight.ndim == 3, stored)


class _Watch(torch.overrides.TorchFunctionMode):
    """Hooks on modules would miss experts, whose matrices are slices of one parameter."""

    def __init__(self, watch: Callable[[Any, Any], None]) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if where := PRODUCTS.get(getattr(function, "__name__", "")):
            first, second, is_transposed = where
            if len(arguments) > second and (b := arguments[second]).ndim == 2 and b.numel():
                self._watch(arguments[first], b.T if is_transposed else b)
        return function(*arguments, **(keywords or {}))


def _widened(tensors: Tensors, layers: list[StoredLayer], track: Track) -> dict[str, Any]:
    """Every parameter, with quantised ones as the values that their codes stand for."""
    replaced = {name for layer in layers for name in layer.tensors}
    values = {name: tensors.tensor(name) for name in tensors.names if name not in replaced}
    floats = [each for each in values.values() if each.is_floating_point()]
    wide = max(floats, key=torch.numel).dtype if floats else torch.bfloat16
    for layer in track(layers):
        matrices = [
            torch.from_numpy(layer.read(expert).values()).to(wide)
            for expert in range(layer.experts or 1)
        ]
        # gpt-oss multiplies by [experts, K, N].
        whole = torch.stack([each.T for each in matrices]) if layer.experts else matrices[0]
        values[layer.parameter] = whole
    return values


def _load(folder: Path, values: dict[str, Any] | None) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    vars(config).pop("quantization_config", None)
    named = getattr(transformers, next(iter(config.architectures or []), ""), None)
    kind = named or transformers.MODEL_MAPPING[type(config)]
    model, report = kind.from_pretrained(
        None if values else folder,
        state_dict=values,
        config=config,
        dtype="auto",
        use_safetensors=True,
        experts_implementation="eager",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # transformers fills these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"The checkpoint lacks the tensor {missing[0]}.")
    for name, found, wanted in sorted(report["mismatched_keys"]):
        raise UsageError(
            f"The tensor {name} is {tuple(found)}, but config.json says {tuple(wanted)}."
        )
    return model.eval()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """Quietens transformers, which can raise anything on an odd model."""
    logging = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"{what}: {textwrap.shorten(str(error), 300)}") from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
