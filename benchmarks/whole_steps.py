"""Whole steps of transformers models, on stock torch and after pipeline.accelerate.

python -m benchmarks.whole_steps [STEP ...] [--context N] [--layers N] [--tiny]

The weights are random, and of the real sizes unless --layers or --tiny cuts them down. Both sides
are timed anew once accelerate has chosen, in turns, so a lucky race does not count.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

import pipeline
from pipeline.api.acceleration.turns import captured, seconds

TURNS = 15
LLAMA_3_8B = {
    **{"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256},
    **{"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
    "max_position_embeddings": 8192,
}
TINY = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 1001}
Run = Callable[[], Any]


def decode(model: Any, batch: int, context: int) -> Run:
    """One token a sequence, always at the same place in a static KV cache."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=context)
    prompt, token = _tokens(model, batch, context - 1), _tokens(model, batch, 1)
    model(prompt, past_key_values=cache, logits_to_keep=1)
    position = torch.full_like(token, context - 1)
    # Given ready, the mask is not built from values that the host would have to read.
    mask = torch.ones(batch, 1, 1, context, dtype=torch.bool, device=model.device)

    def run() -> torch.Tensor:
        logits = model(token, mask, position, past_key_values=cache).logits
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
        return logits

    return run


def prefill(model: Any, tokens: int, compiled: bool = False) -> Run:
    prompt, call = _tokens(model, 1, tokens), torch.compile(model) if compiled else model
    return lambda: call(prompt, use_cache=False, logits_to_keep=1).logits


def training(model: Any, tokens: int) -> Run:
    """Forward and backward. The optimizer's update is left out."""
    batch = _tokens(model, 4, tokens // 4)

    def run() -> torch.Tensor:
        model.zero_grad()
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        return loss

    return run


@dataclass(frozen=True)
class Step:
    make: Callable[..., Run]
    size: int
    target: float  # on an H100
    in_graphs: bool = False
    weights: str | None = None


STEPS = {
    "decode_1": Step(decode, 1, 1.07, in_graphs=True),
    "decode_16": Step(decode, 16, 1.07, in_graphs=True),
    "decode_1_w4a16": Step(decode, 1, 1.6, in_graphs=True, weights="w4a16"),
    "decode_16_w4a16": Step(decode, 16, 1.6, in_graphs=True, weights="w4a16"),
    "prefill": Step(prefill, 2048, 1.05),
    "prefill_compiled": Step(partial(prefill, compiled=True), 2048, 1.03),
    "gpt2_training": Step(training, 4096, 1.15),
}


def _tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, shape, device=model.device)


def _model(is_gpt2: bool, sizes: dict[str, int]) -> Any:
    if is_gpt2:
        config = transformers.GPT2Config(**sizes)
    else:
        config = transformers.LlamaConfig(**LLAMA_3_8B | sizes)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.train(is_gpt2)


def measure(name: str, sizes: dict[str, int], most_tokens: int, context: int) -> str:
    step = STEPS[name]
    make = partial(decode, context=context) if step.make is decode else step.make
    torch.manual_seed(0)
    stock = _model(step.make is training, sizes)
    ours = copy.deepcopy(stock, {id(each): each for each in stock.parameters()})
    in_graphs = step.in_graphs and stock.device.type == "cuda"
    with torch.set_grad_enabled(stock.training):
        runs = []
        for model in (stock, ours):
            torch.manual_seed(1)
            runs.append(make(model, min(step.size, most_tokens)))
        report = pipeline.accelerate(
            ours, step=runs[1], cuda_graphs=in_graphs, weights=step.weights
        )
        print(f"{name}: {report}\n", flush=True)
        timed = [captured(run) for run in runs] if in_graphs else runs
        for run in timed * 2:
            run()
        # Each side runs first as often as the other.
        turns = [[seconds(timed[i]) for i in (0, 1, 1, 0)] for _ in range(TURNS)]
    low, median, high = statistics.quantiles((a + d) / (b + c) for a, b, c, d in turns)
    stock_ms, ours_ms = (1000 * statistics.median(turn[i] for turn in turns) for i in (0, 1))
    return (
        f"| {name} | {stock_ms:.2f} | {ours_ms:.2f} | {median:.3f}× ({low:.3f}–{high:.3f}) "
        f"| {step.target}× | {'swapped' if report.applied else 'unchanged'} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join(STEPS))
    parser.add_argument("--context", type=int, default=512, help="tokens in a decode's KV cache")
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has")
    parser.add_argument("--tiny", action="store_true", help="only to try the script, as on a CPU")
    options = parser.parse_args()
    if unknown := set(options.steps) - STEPS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(STEPS)}")
    sizes = TINY | {"intermediate_size": 96} if options.tiny else {}
    sizes |= {"num_hidden_layers": options.layers} if options.layers else {}
    rows = []
    for name in options.steps or STEPS:
        most_tokens = 32 if options.tiny else STEPS[name].size
        rows.append(measure(name, sizes, most_tokens, options.context))
        print(f"{rows[-1]}\n", flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}" + (f", cut down to {sizes}" if sizes else ""))
    print("\n| Step | Stock, ms | Ours, ms | Speed-up (quartiles) | H100 target | Model |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
