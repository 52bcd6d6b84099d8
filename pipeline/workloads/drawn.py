"""`shape=models`: seeded draws of public models' products, with token counts."""

import math
import random
from collections import Counter
from collections.abc import Callable

from pipeline.errors import UsageError
from pipeline.problem import Request
from pipeline.workloads.public_models import MIXTURES, MODELS

DRAWN = "draw:"  # starts an entry in a suite's sizes
SHAPES_A_CLASS = 16
MOST_ELEMENTS = 1 << 28  # of any one matrix, so that every draw is quick to check
POPULARITY_SPREAD = 0.5  # of its logarithm, among a layer's experts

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
    rng = random.Random(f"{name} {draw}")
    if name in CLASSES:
        return _draw_layers(rng, name)
    if name not in STACKED_CLASSES:
        known = ", ".join([*CLASSES, *STACKED_CLASSES])
        raise UsageError(f"{DRAWN}{name} is unknown. The classes are {known}.")
    drawn: dict[Request, str] = {}
    while len(drawn) < SHAPES_A_CLASS:
        request, layer = STACKED_CLASSES[name](rng)
        m, n, k, batch = request.m, request.n, request.k, request.batch or 1
        weights = n * k * (len(request.groups) or 1)
        if m and batch * max(weights, m * n, m * k) <= MOST_ELEMENTS:
            drawn[request] = layer
    return list(drawn.items())


def _draw_layers(rng: random.Random, name: str) -> list[tuple[Request, str]]:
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


def _draw_attention(rng: random.Random) -> tuple[Request, str]:
    """A batch of one product for each head, in a training step or in decoding one token."""
    model = rng.choice(MODELS)
    size, keys = model.head_size, 8 * _draw_tokens(rng, 16, 512)
    if decodes := rng.random() < 1 / 3:
        queries, batch = model.heads // model.kv_heads, model.kv_heads * _draw_tokens(rng, 4, 128)
    else:
        queries, batch = keys, model.heads * _draw_tokens(rng, 1, 16)
    products = {
        "scores": Request(queries, keys, size, batch, layout="nt"),
        "values": Request(queries, size, keys, batch, layout="nn"),
    }
    if not decodes:
        products["value gradient"] = Request(keys, size, queries, batch, layout="tn")
    product, request = rng.choice(list(products.items()))
    return request, f"{model.name} attention {product}{', decoding' if decodes else ''}"


def _draw_experts(rng: random.Random) -> tuple[Request, str]:
    """One GPU's share of a layer's experts, some of which are more popular than others."""
    model = rng.choice(MIXTURES)
    layer, (n, k) = rng.choice(list(model.layers().items()))
    shards = 1
    while model.experts // shards * n * k > MOST_ELEMENTS:
        shards *= 2
    popularity = [rng.lognormvariate(0, POPULARITY_SPREAD) for _ in range(model.experts)]
    rows = shards * _draw_tokens(rng, 1, 4096) * model.chosen
    routed = Counter(rng.choices(range(model.experts), popularity, k=rows))
    groups = tuple(routed[expert] for expert in range(model.experts // shards))
    name = f"{model.name} {layer}{f', ep={shards}' if shards > 1 else ''}"
    return Request(sum(groups), n, k, groups=groups), name


# Each of their GEMMs is many products in one launch.
STACKED_CLASSES = {"attention": _draw_attention, "experts": _draw_experts}


def _draw_tokens(rng: random.Random, fewest: int, most: int) -> int:
    """Even in the logarithm. A third are round, a third multiples of 8, and a third anything."""
    tokens = fewest * (most / fewest) ** rng.random()
    step = rng.choice([2 ** max(int(math.log2(tokens)) - 1, 0), 8, 1])
    return min(math.ceil(tokens / step) * step, most)
