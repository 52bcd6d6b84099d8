"""`shape=models`: seeded draws of public models' linear layers, with token counts."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from pipeline.errors import UsageError
from pipeline.problem import Request

DRAWN = "draw:"  # starts an entry in a suite's sizes
SHAPES_A_CLASS = 16
MOST_ELEMENTS = 1 << 28  # of any one matrix, so that every draw is quick to check
SMALLEST_SHARDED_HIDDEN = 3584


@dataclass(frozen=True)
class Model:
    """The sizes that its published config states."""

    name: str
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # of one expert, where it has experts
    gated: bool = True
    vocabulary: int = 0  # 0 without an output layer, or where its size is odd

    def layers(self, shards: int) -> dict[str, tuple[int, int]]:
        """N and K on one of `shards` GPUs, with the projections of one input fused."""
        heads, kv_heads = self.heads // shards, max(self.kv_heads // shards, 1)
        mlp = self.mlp // shards
        found = {
            "qkv": ((heads + 2 * kv_heads) * self.head_size, self.hidden),
            "attention out": (self.hidden, heads * self.head_size),
            "mlp in": (2 * mlp if self.gated else mlp, self.hidden),
            "mlp out": (self.hidden, mlp),
        }
        if self.vocabulary:
            found["logits"] = (self.vocabulary // shards, self.hidden)
        return found

    def can_shard(self, shards: int) -> bool:
        divides = self.heads % shards == 0 and self.mlp % (16 * shards) == 0
        return shards == 1 or (divides and self.hidden >= SMALLEST_SHARDED_HIDDEN)


# A draw picks by position: adding or moving a model changes what every `draw=` gives.
MODELS = (
    Model("Llama 2 7B", 4096, 32, 32, 128, 11008, vocabulary=32000),
    Model("Llama 2 13B", 5120, 40, 40, 128, 13824, vocabulary=32000),
    Model("Llama 3.2 1B", 2048, 32, 8, 64, 8192, vocabulary=128256),
    Model("Llama 3.2 3B", 3072, 24, 8, 128, 8192, vocabulary=128256),
    Model("Llama 3.1 8B", 4096, 32, 8, 128, 14336, vocabulary=128256),
    Model("Llama 3.1 70B", 8192, 64, 8, 128, 28672, vocabulary=128256),
    Model("Llama 3.1 405B", 16384, 128, 8, 128, 53248, vocabulary=128256),
    Model("Qwen2.5 0.5B", 896, 14, 2, 64, 4864, vocabulary=151936),
    Model("Qwen2.5 1.5B", 1536, 12, 2, 128, 8960, vocabulary=151936),
    Model("Qwen2.5 7B", 3584, 28, 4, 128, 18944, vocabulary=152064),
    Model("Qwen2.5 72B", 8192, 64, 8, 128, 29568, vocabulary=152064),
    Model("Qwen3 4B", 2560, 32, 8, 128, 9728, vocabulary=151936),
    Model("Qwen3 32B", 5120, 64, 8, 128, 25600, vocabulary=151936),
    Model("Qwen3 235B-A22B", 4096, 64, 4, 128, 1536, vocabulary=151936),
    Model("Gemma 2 2B", 2304, 8, 4, 256, 9216, vocabulary=256000),
    Model("Gemma 2 9B", 3584, 16, 8, 256, 14336, vocabulary=256000),
    Model("Gemma 3 27B", 5376, 32, 16, 128, 21504),
    Model("Mistral Small 24B", 5120, 32, 8, 128, 32768, vocabulary=131072),
    Model("Phi-3 mini", 3072, 32, 32, 96, 8192, vocabulary=32064),
    Model("Phi-4", 5120, 40, 10, 128, 17920, vocabulary=100352),
    Model("gpt-oss 20B", 2880, 64, 8, 64, 2880, vocabulary=201088),
    Model("GLM-4 9B", 4096, 32, 2, 128, 13696, vocabulary=151552),
    Model("Falcon 7B", 4544, 71, 1, 64, 18176, gated=False, vocabulary=65024),
    Model("StarCoder2 15B", 6144, 48, 4, 128, 24576, gated=False, vocabulary=49152),
    Model("T5 v1.1 XXL", 4096, 64, 64, 64, 10240, vocabulary=32128),
    Model("GPT-2 XL", 1600, 25, 25, 64, 6400, gated=False),
    Model("BERT base", 768, 12, 12, 64, 3072, gated=False),
    Model("ViT-L", 1024, 16, 16, 64, 4096, gated=False),
    Model("Whisper large", 1280, 20, 20, 64, 5120, gated=False),
    Model("SigLIP So400m", 1152, 16, 16, 72, 4304, gated=False),
    Model("FLUX.1", 3072, 24, 24, 128, 12288, gated=False),
)

Pass = Callable[[int, int, int], Request]


def _forward(tokens: int, n: int, k: int) -> Request:
    return Request(tokens, n, k)


# For `training`, in turn.
TRAINING_PASSES: dict[str, Pass] = {
    "with bias": lambda tokens, n, k: Request(tokens, n, k, epilogue="bias"),
    "input gradient": lambda tokens, n, k: Request(tokens, k, n, layout="nn"),
    "weight gradient": lambda tokens, n, k: Request(n, k, tokens, layout="tn"),
}

# The fewest and the most tokens.
CLASSES = {
    "small": (1, 128),
    "middle": (129, 1024),
    "large": (1025, 8192),
    "training": (512, 8192),
}


def draw_class(name: str, draw: int) -> list[tuple[Request, str]]:
    """Distinct GEMMs, each with the name of its layer. Raises UsageError."""
    if name not in CLASSES:
        raise UsageError(f"{DRAWN}{name} is unknown. The classes are {', '.join(CLASSES)}.")
    rng = random.Random(f"{name} {draw}")
    passes = TRAINING_PASSES if name == "training" else {"": _forward}
    count = math.ceil(SHAPES_A_CLASS / len(passes))
    drawn: dict[Request, str] = {}
    for done, (pass_name, make_request) in enumerate(passes.items(), start=1):
        while len(drawn) < done * count:
            model, shards = rng.choice(MODELS), rng.choice([1, 1, 2, 4, 8])
            shards = shards if model.can_shard(shards) else 1
            layer, (n, k) = rng.choice(list(model.layers(shards).items()))
            tokens = _draw_tokens(rng, *CLASSES[name])
            # Servers compute logits only for each sequence's last token.
            is_usual = layer != "logits" or name == "small"
            if is_usual and max(n * k, tokens * n, tokens * k) <= MOST_ELEMENTS:
                words = [f"{model.name} {layer}", f"tp={shards}" if shards > 1 else "", pass_name]
                drawn[make_request(tokens, n, k)] = ", ".join(filter(None, words))
    return list(drawn.items())


def _draw_tokens(rng: random.Random, fewest: int, most: int) -> int:
    """Even in the logarithm. A third are round, a third multiples of 8, and a third anything."""
    tokens = fewest * (most / fewest) ** rng.random()
    step = rng.choice([2 ** max(int(math.log2(tokens)) - 1, 0), 8, 1])
    return min(math.ceil(tokens / step) * step, most)
