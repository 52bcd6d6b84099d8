"""A model's weight matrices, and the part that each plays, told from its name."""

import re
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True)
class Weight:
    """One matrix as the model holds it, before any fusing or splitting over GPUs."""

    path: str  # such as model.layers.0.self_attn.q_proj
    n: int
    k: int
    bias: bool = False
    layout: str | None = None  # "nn" where it is stored as [K,N]
    batch: int | None = None  # for one that is block-diagonal, with N and K those of a block
    experts: int = 1
    experts_per_token: int = 1
    runs: int = 1  # in one forward pass
    head_size: int | None = None  # in attention
    tower: str = ""  # such as "vision" or "encoder"; the language model has none
    is_cross_attention: bool = False

    @property
    def parent(self) -> str:
        return self.path.rpartition(".")[0]

    @property
    def part(self) -> str:
        return _part(re.sub(r"\.\d+(?=\.)", "", self.path))


_ATTENTION = r"(?i:att(n|ention))\w*(\.self|\.output)?|mixer"
_MLP = r"(?i:mlps?|mlp_block|ffn?|feed_?forward\w*|experts?|dense\w*dense|moe|mixer)"
# By the end of a weight's path. The first to match decides.
_PARTS = {
    "router": r"\.(gate|router)(\.(classifier|layer|linear|gate|proj|wg))?",
    "lm_head": r"(^|\.)(lm_head(\.decoder|\.out_proj)?|embed_out|predictions\.decoder)"
    r"|^(proj_out|decoder|head|vocab_projector)|(^|decoder\.)output_projection",
    "q_a": r"\.q_a_proj",
    "kv_a": r"\.kv_a_proj\w*",
    "q_b": r"(?<!indexer)\.q_b_proj",
    "kv_b": r"\.kv_b_proj",
    "o_a": r"\.o_a_proj",
    "o_b": r"\.o_b_proj",
    "qkv": r"\.(qkv|qkv_proj|query_key_value|c_attn|Wqkv|in_proj_weight)",
    "q": rf"({_ATTENTION})\.(q|q_proj|q_gate_proj|query|q_lin|query_proj|q_attn|linear_q)",
    "k": rf"({_ATTENTION})\.(k|k_proj|key|k_lin|key_proj|linear_k)",
    "v": rf"({_ATTENTION})\.(v|v_proj|value|v_lin|value_proj|linear_v)",
    "kv": rf"({_ATTENTION})\.kv_proj",
    "o": r"\.o_proj|(?<!linear_)(?i:att(n|ention))\w*(\.output)?"
    r"\.(o|out_proj|dense|proj|c_proj|out_lin|Wo|wo|linear_out|projection)",
    "attention_gate": r"(?i:att(n|ention))\.(gate_proj|g_proj)",
    "gate_up": rf"{_MLP}\.(gate_up_proj|input_linear)",
    "gate": rf"{_MLP}\.(gate_proj|w1|wi_0)",
    "up": rf"{_MLP}\.(up_proj|w3|v1|wi|Wi|wi_1|c_fc|fc_in|lin1|linear_fc1|dense_h_to_4h)"
    r"|\.(fc1|intermediate\.dense|ffn|intermediate_dense)",
    "down": rf"{_MLP}\.(down_proj|w2|wo|Wo|c_proj|fc_out|lin2|linear_fc2|dense_4h_to_h)"
    rf"|{_MLP}\.output_linear|\.(fc2|output\.dense|ffn_output|output_dense)",
}
_PATTERNS = {part: re.compile(f"(?:{pattern})$") for part, pattern in _PARTS.items()}


@lru_cache(maxsize=4096)
def _part(path: str) -> str:
    """Empty for a weight of another kind."""
    return next((part for part, pattern in _PATTERNS.items() if pattern.search(path)), "")
