"""A decoder's weights from its config alone. Exact for the types in EXACT, and else a guess."""

from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.workloads.huggingface.config import MOST_LAYERS, Config, MissingKey
from pipeline.workloads.huggingface.weights import Weight
from pipeline.workloads.source import BadValue

HIDDEN = ("hidden_size", "n_embd", "d_model", "n_embed", "dim")
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_HEADS = ("num_attention_heads", "n_head", "n_heads")
_WIDTH = ("intermediate_size_mlp", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
EXPERTS_PER_TOKEN = (
    *("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k", "num_selected_experts"),
)


@dataclass(frozen=True)
class Family:
    """What a config leaves to the model's code."""

    defaults: dict[str, Any] = field(default_factory=dict)  # of each optional key that it reads
    needs: tuple[str, ...] = ("intermediate_size",)  # keys whose defaults only transformers has
    biased: str = ""  # the parts that always have a bias
    gated: bool = True
    layout: str | None = None


_KV = "num_key_value_heads"
_SPARSE_NEEDS = ("intermediate_size", "num_experts_per_tok")
_UNGATED_BIASED = Family(needs=(), biased="qkv o mlp", gated=False)
# A test holds each of these to transformers, with and without each key.
EXACT = {
    "llama": Family({_KV: None, "head_dim": None, "attention_bias": False, "mlp_bias": False}),
    "mistral": Family({_KV: 8, "head_dim": None}),
    "mixtral": Family({_KV: 8, "head_dim": None, "num_local_experts": 8}, _SPARSE_NEEDS),
    "qwen2": Family({_KV: 32, "head_dim": None}, biased="qkv"),
    "qwen3": Family({_KV: 32, "head_dim": 128, "attention_bias": False}),
    "qwen3_moe": Family(
        {_KV: 4, "head_dim": None, "attention_bias": False, "num_experts": 128}
        | {"moe_intermediate_size": 768, "decoder_sparse_step": 1, "mlp_only_layers": None},
        _SPARSE_NEEDS,
    ),
    "gemma": Family({_KV: 16, "head_dim": 256, "attention_bias": False}),
    "gemma2": Family({_KV: 4, "head_dim": 256, "attention_bias": False}),
    "gemma3_text": Family({_KV: 4, "head_dim": 256, "attention_bias": False}),
    "phi3": Family({_KV: None, "head_dim": None}),
    "gpt2": replace(_UNGATED_BIASED, defaults={"n_inner": None}, layout="nn"),
    "gpt_oss": Family(
        {_KV: 8, "head_dim": 64, "attention_bias": True, "num_local_experts": 128},
        _SPARSE_NEEDS,
        biased="mlp router",
    ),
    "deepseek_v3": Family(
        {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
        | {"v_head_dim": 128, "attention_bias": False, "first_k_dense_replace": 3}
        | {"n_shared_experts": 1, "n_routed_experts": 256, "moe_intermediate_size": 2048},
        _SPARSE_NEEDS,
    ),
}
_READ_BY_ALL = (*HIDDEN, *LAYERS, *_HEADS, *_EXPERTS, "vocab_size", "model_type", "architectures")
# These only make a guess better.
_ENCODERS = ("bert", "roberta", "xlm-roberta", "distilbert", "vit")
_GUESSED = dict.fromkeys(
    (*_ENCODERS, "gpt_bigcode", "gpt_neox", "opt", "bloom", "phi", "starcoder2"), _UNGATED_BIASED
) | dict.fromkeys(("gptj", "falcon", "mpt", "nemotron"), Family(needs=(), gated=False))


def is_exact(config: Config) -> bool:
    """False also for a known type with another head, or with parts that its class lacks."""
    family = EXACT.get(config.model_type)
    return (
        family is not None
        and config.language_model() is config
        and (not config.architecture or config.architecture.endswith(("CausalLM", "LMHeadModel")))
        and not config.get("add_cross_attention")
        and not has_foreign_experts(config)
    )


def has_foreign_experts(config: Config) -> bool:
    """The model is then its repository's own, and only borrows the type."""
    family = EXACT.get(config.model_type)
    is_dense = family is not None and not family.defaults.keys() & set(_EXPERTS)
    return is_dense and config.get(*_EXPERTS) not in (None, 0, 1)


def weights(config: Config) -> list[Weight]:
    family = EXACT.get(config.model_type) or _GUESSED.get(config.model_type) or Family(needs=())
    if config.model_type in EXACT and not has_foreign_experts(config):
        # As the class does, this passes over the keys of other types.
        read = {*_READ_BY_ALL, *family.needs, *family.defaults}
        defaults = dict(family.defaults)
        if config.get(*_EXPERTS) is not None:  # perhaps under another of their names
            defaults = {key: value for key, value in defaults.items() if key not in _EXPERTS}
        stated = {key: value for key, value in config.fields.items() if key in read}
        config = config.with_fields(defaults | stated)
    hidden, depth = config.size(*HIDDEN), config.size(*LAYERS)
    if depth > MOST_LAYERS:
        raise BadValue(f"the model has {depth:,} layers, and the limit is {MOST_LAYERS:,}")
    if missing := [key for key in family.needs if config.get(key) is None]:
        raise MissingKey(f"the config has no {missing[0]}")

    attention = _latent_attention if config.get("kv_lora_rank") else _attention
    in_attention, found = attention(config, family, hidden), []
    for at in range(depth):
        if _has_experts(config, at):
            in_mlp = _experts(config, family, hidden)
        else:
            width = config.size(*_WIDTH, "hidden_dim", default=4 * hidden)
            in_mlp = _mlp(config, family, "mlp", hidden, width)
        found += [
            replace(each, path=f"model.layers.{at}.{each.path}", layout=family.layout)
            for each in in_attention + in_mlp
        ]
    if config.model_type not in _ENCODERS or "LM" in config.architecture:
        found.append(Weight("lm_head", config.size("vocab_size"), hidden))
    return found


def _attention(config: Config, family: Family, hidden: int) -> list[Weight]:
    heads = config.size(*_HEADS)
    size = config.size("head_dim", "kv_channels", default=hidden // heads)
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        kv_heads = 1
    else:
        kv_heads = config.size(_KV, "num_kv_heads", "num_attention_groups", default=heads)
    bias = bool(config.get("attention_bias"))
    qkv_bias, o_bias = (bias or part in family.biased.split() for part in ("qkv", "o"))
    return [
        Weight("self_attn.q_proj", heads * size, hidden, qkv_bias, head_size=size),
        Weight("self_attn.k_proj", kv_heads * size, hidden, qkv_bias, head_size=size),
        Weight("self_attn.v_proj", kv_heads * size, hidden, qkv_bias, head_size=size),
        Weight("self_attn.o_proj", hidden, heads * size, o_bias, head_size=size),
    ]


def _latent_attention(config: Config, family: Family, hidden: int) -> list[Weight]:
    heads, bias = config.size(*_HEADS), bool(config.get("attention_bias"))
    q_rank, kv_rank = config.size("q_lora_rank", default=0), config.size("kv_lora_rank")
    plain, rotary = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim", default=0)
    value, size = config.size("v_head_dim"), plain + rotary
    queries = [Weight("self_attn.q_proj", heads * size, hidden, head_size=size)]
    if q_rank:
        queries = [
            Weight("self_attn.q_a_proj", q_rank, hidden, bias),
            Weight("self_attn.q_b_proj", heads * size, q_rank, head_size=size),
        ]
    return [
        *queries,
        Weight("self_attn.kv_a_proj_with_mqa", kv_rank + rotary, hidden, bias),
        Weight("self_attn.kv_b_proj", heads * (plain + value), kv_rank),
        Weight("self_attn.o_proj", hidden, heads * value, bias),
    ]


def _mlp(config: Config, family: Family, parent: str, hidden: int, width: int) -> list[Weight]:
    bias = bool(config.get("mlp_bias")) or "mlp" in family.biased
    names = ("gate_proj", "up_proj") if family.gated else ("up_proj",)
    return [
        *(Weight(f"{parent}.{name}", width, hidden, bias) for name in names),
        Weight(f"{parent}.down_proj", hidden, width, bias),
    ]


def _has_experts(config: Config, layer: int) -> bool:
    if config.size(*_EXPERTS, default=0) < 2:
        return False
    if isinstance(marks := config.get("moe_layer_freq"), list):
        return layer < len(marks) and bool(marks[layer])
    dense = config.get("mlp_only_layers")
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return (
        layer >= config.size("first_k_dense_replace", default=0)
        and layer % config.size("moe_layer_freq", default=1) == 0
        and (layer + 1) % step == 0
        and not (isinstance(dense, list) and layer in dense)
    )


def _experts(config: Config, family: Family, hidden: int) -> list[Weight]:
    experts, per_token = config.size(*_EXPERTS), config.size(*EXPERTS_PER_TOKEN)
    width = config.size("moe_intermediate_size", "intermediate_size")
    found = [Weight("mlp.gate", experts, hidden, "router" in family.biased)]
    found += [
        replace(each, experts=experts, experts_per_token=per_token)
        for each in _mlp(config, family, "mlp.experts", hidden, width)
    ]
    shared = config.size("shared_expert_intermediate_size", default=0)
    shared = shared or width * config.size("n_shared_experts", "num_shared_experts", default=0)
    return found + (_mlp(config, family, "mlp.shared_experts", hidden, shared) if shared else [])
