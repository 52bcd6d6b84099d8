"""Running a model on a prompt, and showing each layer's operands as it is reached."""

import bisect
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from pipeline.errors import UsageError
from pipeline.workloads.checkpoints.files import Tensors, find_folder, quantization_config
from pipeline.workloads.checkpoints.loading import Track, load
from pipeline.workloads.checkpoints.readers import stored_layers
from pipeline.workloads.checkpoints.stored import StoredWeight

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
MOST_TOKENS = 1 << 17  # for a model that states no limit
ROUTERS = ("router", "gate", "shared_expert_gate")  # servers do not quantise them

# Where each function takes its activations and weights, and whether those are [N,K].
PRODUCTS = {
    "linear": (0, 1, True),
    "addmm": (1, 2, False),
    **dict.fromkeys(("mm", "matmul", "__matmul__"), (0, 1, False)),
}


@dataclass(frozen=True)
class LayerCall:
    name: str
    index: int  # of its parameter, in the order of use
    a: np.ndarray  # [tokens, K]
    b: np.ndarray  # [K, N]
    is_expert: bool  # and so has only the tokens that were routed to it
    stored: StoredWeight | None


class Model:
    def __init__(self, name: str, track: Track) -> None:
        self.name, self._folder = name, find_folder(name)
        tensors = Tensors(self._folder)
        layers = list(stored_layers(tensors, quantization_config(self._folder)))
        with _explained(f"model={name} could not be loaded"):
            self._model, self._stored = load(self._folder, tensors, layers, track)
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
    def layers(self) -> int:
        """At most. One parameter holds a layer's experts."""
        return len(self._weights)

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

    def require_room(self, tokens: int) -> None:
        config = self._model.config.get_text_config()
        most = getattr(config, "max_position_embeddings", None) or MOST_TOKENS
        if tokens > most:
            raise UsageError(f"model={self.name} takes {most} tokens at most, not {tokens}.")

    def run(self, tokens: list[int], visit: Callable[[LayerCall], None]) -> None:
        """Each weight matrix is visited once, in the order of use."""
        config, seen = self._model.config, set()
        reached: dict[str, int] = {}
        self.require_room(len(tokens))

        def watch(a: Any, b: Any) -> None:
            if b.data_ptr() not in seen and a.numel() and (place := self._place_of(b)):
                seen.add(b.data_ptr())
                index = reached.setdefault(place[0], len(reached))
                for call in self._calls(a.reshape(-1, len(b)), b, *place, index):
                    visit(call)

        given = {"input_ids": torch.tensor([tokens])}
        if config.is_encoder_decoder:
            given["decoder_input_ids"] = given["input_ids"]
        with _explained(f"model={self.name} could not run on text"), torch.no_grad(), _Watch(watch):
            self._model(**given)

    def _place_of(self, b: Any) -> tuple[str, int | None] | None:
        """The parameter that `b` is, or of which it is an expert's part, and that expert."""
        at = bisect.bisect(self._weights, b.data_ptr(), key=lambda each: each[0]) - 1
        if at < 0:
            return None
        start, path, weight = self._weights[at]
        expert, inside = divmod(b.data_ptr() - start, b.nbytes)
        if weight.shape[-2:].numel() != b.numel() or inside or expert * b.nbytes >= weight.nbytes:
            return None
        return path, expert if weight.ndim == 3 else None

    def _calls(self, a: Any, b: Any, path: str, expert: int | None, index: int) -> list[LayerCall]:
        """One, or one for each of the checkpoint's quantised matrices that `b` joins."""
        activations, weights = (each.detach().float().numpy() for each in (a, b))
        name = path.removesuffix(".weight") + ("" if expert is None else f".{expert}")
        if not (np.isfinite(activations).all() and np.isfinite(weights).all()):
            self._name_what_is_not_finite(name)
        is_expert = expert is not None
        return [
            LayerCall(part.name, index, activations, weights[:, cols], is_expert, part.read())
            for part, cols in self._stored.parts_of(b.T)
        ] or [LayerCall(name, index, activations, weights, is_expert, None)]

    def _name_what_is_not_finite(self, layer: str) -> None:
        for path, tensor in self._model.named_parameters():
            if not tensor.isfinite().all():
                raise UsageError(f"The tensor {path} holds NaN or infinity.")
        raise UsageError(f"The activations that reach {layer} hold NaN or infinity.")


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
