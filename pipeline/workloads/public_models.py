"""The sizes of public models, from which shapes are drawn."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Mixture:
    """A model in which each token goes to a few of many experts."""

    name: str
    hidden: int
    mlp: int  # of one expert
    experts: int
    chosen: int  # for each token

    def layers(self) -> dict[str, tuple[int, int]]:
        """N and K of one expert."""
        return {"experts in": (2 * self.mlp, self.hidden), "experts out": (self.hidden, self.mlp)}


# These are picked by position too.
MIXTURES = (
    Mixture("Mixtral 8x7B", 4096, 14336, 8, 2),
    Mixture("Phi-3.5 MoE", 4096, 6400, 16, 2),
    Mixture("Llama 4 Scout", 5120, 8192, 16, 1),
    Mixture("gpt-oss 20B", 2880, 2880, 32, 4),
    Mixture("Granite 3.0 3B-A800M", 1536, 512, 40, 8),
    Mixture("Qwen1.5 MoE-A2.7B", 2048, 1408, 60, 4),
    Mixture("OLMoE 1B-7B", 2048, 1024, 64, 8),
    Mixture("GLM-4.5 Air", 4096, 1408, 128, 8),
    Mixture("Qwen3 30B-A3B", 2048, 768, 128, 8),
    Mixture("Qwen3 235B-A22B", 4096, 1536, 128, 8),
    Mixture("DeepSeek-V3", 7168, 2048, 256, 8),
    Mixture("Qwen3-Next 80B-A3B", 2048, 512, 512, 10),
)
