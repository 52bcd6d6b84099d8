"""Hugging Face configs. transformers and PyTorch's own count of operations are the oracles."""

import json
from collections import Counter
from importlib.util import find_spec

import pytest
from workload_files import LLAMA, case, notes, problem, read_fixture, sizes  # noqa: F401

from pipeline.errors import UsageError
from pipeline.workloads import read_workload
from pipeline.workloads.huggingface import built_in, meta_model

needs_transformers = pytest.mark.skipif(
    not find_spec("transformers"), reason="the models extra is not installed"
)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
SMALL = LLAMA | {"num_hidden_layers": 2, "pad_token_id": 0}
OWN_KEYS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_bias": False},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 16, "n_shared_experts": 2, "first_k_dense_replace": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    | {"v_head_dim": 12, "num_key_value_heads": 8, "attention_bias": True},
}
OTHER_KEYS = {"attention_bias": True, "mlp_bias": True, "moe_intermediate_size": 40, "head_dim": 4}
OTHER_KEYS |= {"multi_query": True, "n_shared_experts": 1, "first_k_dense_replace": 1}
GPT2 = {"n_embd": 64, "n_head": 8, "n_layer": 2, "n_inner": 96, "vocab_size": 1000}


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr(meta_model, "is_installed", lambda: False)


def layers(workload):
    return {f"{e.name} {e.request.n}x{e.request.k} ×{e.calls}" for e in workload.entries}


def dtypes(workload):
    """Calls by name and dtype."""
    return Counter({(each.name, each.request.dtype): each.calls for each in workload.entries})


def test_a_dense_model(read):
    workload = read(json.dumps(LLAMA), tokens=[5], tp=4)
    assert [(e.name, e.calls) for e in workload.entries] == [
        ("qkv", 3), ("o", 3), ("gate_up", 3), ("down", 3), ("lm_head", 1),
    ]  # fmt: skip
    assert sizes(workload) == [(5, 32, 64), (5, 64, 16), (5, 80, 64), (5, 64, 40), (5, 250, 64)]
    assert {entry.request.dtype for entry in workload.entries} == {"fp16"}
    nested = {"torch_dtype": "float16", "text_config": LLAMA | {"torch_dtype": None}}
    assert read(json.dumps(nested), tokens=[5], tp=4) == workload


def test_experts_share_the_tokens(read):
    config = LLAMA | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    entries = read(json.dumps(config), tokens=[1, 64]).entries
    experts = [(e.request.m, e.request.n, e.calls) for e in entries if e.name == "expert_gate_up"]
    assert experts == [(1, 48, 3 * 2), (8, 48, 3 * 16)]
    assert {e.name for e in entries if e.request.dtype != "fp8_block"} == {"router", "lm_head"}


@needs_transformers
@pytest.mark.parametrize("model_type", built_in.EXACT)
def test_the_built_in_types_are_as_transformers_builds_them(read, monkeypatch, model_type):
    def plan(config, built_in_reader):
        with monkeypatch.context() as patch:
            if built_in_reader:
                patch.setattr(meta_model, "is_installed", lambda: False)
            else:
                patch.setattr(built_in, "is_exact", lambda _: False)
            workload = read(json.dumps(config), tokens=[5], tp=2)
        assert "guess" not in notes(workload)
        return {(e.request, e.calls, *sorted(e.name.split(", "))) for e in workload.entries}

    keys = GPT2 if model_type == "gpt2" else SMALL | OWN_KEYS.get(model_type, {})
    whole = keys | {"model_type": model_type}
    assert plan(whole, True) == plan(whole, False)
    assert plan(OTHER_KEYS | whole, True) == plan(OTHER_KEYS | whole, False)
    for left_out in keys.keys() - {"model_type", "pad_token_id", "torch_dtype"}:
        config = {key: value for key, value in whole.items() if key != left_out}
        try:
            ours = plan(config, True)
        except UsageError as error:  # then transformers is asked for the default
            assert "[models]" in str(error)
        else:
            assert ours == plan(config, False), left_out
    for key in {"q_lora_rank", "num_key_value_heads"} & built_in.EXACT[model_type].defaults.keys():
        if model_type in ("deepseek_v3", "qwen3"):  # null is not the same as absent
            assert plan(whole | {key: None}, True) == plan(whole | {key: None}, False)


GEMMA_4 = ["qkv 256x192 ×2", "o 192x128 ×2", "q+k 320x192 ×1", "o 192x256 ×1"]


@needs_transformers
@pytest.mark.parametrize(
    ("number", "expected"),
    [
        ("02a", ["q_a+kv 224x256 ×2", "q_b 1024x96 ×2", "o_a 48x512 ×2", "o_b 256x96 ×2"]),
        ("02b", GEMMA_4),
        ("02c", ["qkv 640x256 ×2"]),
        ("08a", ["down 256x384 ×1", "router 8x256 ×2", "expert_gate_up 192x256 ×16"]),
        ("08b", [*GEMMA_4, "gate_up 640x192 ×3", "router 8x192 ×3", "expert_down 192x48 ×24"]),
        ("09", ["qkv 512x256 ×1", "up 384x256 ×2", "mixer.in_proj 1096x256 ×2"]),
        ("16", ["qkv 8192x3840 ×48", "vision.qkv 2304x768 ×13"]),
    ],
)
def test_other_types_are_built_by_transformers(number, expected):
    workload = read_workload(case(number), tokens=[4])
    assert layers(workload) >= set(expected) and "guess" not in notes(workload)
    assert all(each.request.batch == 2 for each in workload.entries if each.name == "o_a")


@needs_transformers
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5", "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
        | {"num_decoder_layers": 3, "feed_forward_proj": "gated-gelu"},
        SMALL
        | {"model_type": "albert", "num_hidden_layers": 4, "architectures": ["AlbertForMaskedLM"]},
        SMALL | {"model_type": "falcon", "multi_query": True},
        SMALL | EXPERTS | {"model_type": "qwen2_moe", "num_experts": 4},
        SMALL | {"model_type": "granitemoe", "num_local_experts": 4, "num_experts_per_tok": 3},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_plan_has_the_work_of_a_forward_pass(read, monkeypatch, config):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    built, build = [], meta_model.build
    monkeypatch.setattr(meta_model, "build", lambda each: built.append(build(each)) or built[0])
    workload = read(json.dumps(config), tokens=[4])
    torch.manual_seed(0)
    model = type(built[0])._from_config(built[0].config, experts_implementation="eager")
    ids = torch.arange(4)[None]
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    counts = counter.get_flop_counts()["Global"]  # attention's own products are bmm
    expected = sum(counts.get(each, 0) for each in (torch.ops.aten.mm, torch.ops.aten.addmm))
    assert sum(problem(entry).flops * entry.calls for entry in workload.entries) == expected


@needs_transformers
def test_an_encoder_decoder_is_named_and_split(read):
    config = {"model_type": "t5", "d_model": 32, "d_kv": 6, "d_ff": 40, "num_layers": 2}
    assert layers(read(json.dumps(config), tokens=[4], tp=4)) >= {
        "encoder.qkv, decoder.qkv 36x32 ×4",
        "decoder.cross_q 12x32 ×2",
        "decoder.cross_kv 24x32 ×2",
    }


@needs_transformers
def test_a_config_as_transformers_saves_it(tmp_path):
    from transformers import Mamba2Config

    config = Mamba2Config(hidden_size=64, num_heads=8, head_dim=16, num_hidden_layers=2)
    config.save_pretrained(tmp_path)  # it holds an infinity, which JSON has no word for
    assert "mixer.out_proj 64x128 ×2" in layers(read_workload(tmp_path, tokens=[4]))


@needs_transformers
def test_a_repositorys_own_code_is_never_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    own |= {"model_type": "llama_next", "_attn_implementation": "someone/kernel"}
    for architecture, is_guess in (("OwnForCausalLM", True), ("OlmoForCausalLM", False)):
        config = LLAMA | own | {"architectures": [architecture]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert ("shapes are a guess" in notes(read_workload(tmp_path))) == is_guess
    assert not (tmp_path / "ran").exists()


def test_without_transformers_a_guess_is_called_one(read, no_transformers):
    assert "guess" not in notes(read(json.dumps(LLAMA)))
    guess = notes(read_workload(case("02c")))
    assert "shapes are a guess" in guess and "gemm-pipeline[models]" in guess
    workload = read_workload(case("16"), tokens=[4])
    assert "qkv 8192x3840 ×48" in layers(workload)
    assert "Only the language model is read" in notes(workload)
    with pytest.raises(UsageError, match=r"has no vocab_size.*\[models\]"):
        read(json.dumps(LLAMA | {"vocab_size": None}))
    with pytest.raises(UsageError, match="the limit is 10,000"):
        read(json.dumps(LLAMA | {"vision_config": {"depth": 10**9}}))


def test_exclusions_of_each_layer_and_scales_of_each_token():
    assert dtypes(read_workload(case("01"), tokens=[4])) == {
        **{(name, "bf16"): 3 for name in ("qkv", "o")},
        **{(name, "nvfp4"): 3 for name in ("gate_up", "down")},
        ("lm_head", "bf16"): 1,
    }
    p = problem(read_workload(case("03")).entries[0])
    assert (p.dtype, p.a.scaling, p.b.scaling) == ("fp8", "row", "row")


@pytest.mark.parametrize(
    ("patterns", "wide"),
    [
        (["model.layers.1.mlp.down_proj"], {"down": 1}),
        (["model.layers.1"], {"qkv": 1, "o": 1, "gate_up": 1, "down": 1}),
        (["model.layers.1*"], {"qkv": 3, "o": 3, "gate_up": 3, "down": 3}),  # 1, 10 and 11
        (["model.layers.*.self_attn"], {"qkv": 12, "o": 12}),
        (["re:.*layers\\.[0-2]\\.mlp\\..*"], {"gate_up": 3, "down": 3}),
        (["o_proj", "gate"], {"o": 12}),
        (["language_model.model.layers.3.ffn.w2"], {"down": 1}),
        (["*.qkv_proj"], {"qkv": 12}),
        (["v_proj"], {"v": 12}),
        (["model.layers.12.mlp", "model.norm"], {}),
    ],
)
def test_exclusions_by_name_and_pattern(read, patterns, wide):
    scheme = {"quant_method": "fp8", "modules_to_not_convert": patterns}
    config = LLAMA | {"num_hidden_layers": 12, "quantization_config": scheme}
    workload = read(json.dumps(config), tokens=[4])
    found = {name: calls for (name, dtype), calls in dtypes(workload).items() if dtype == "fp16"}
    assert found == wide | {"lm_head": 1} and "match no layer" not in notes(workload)


def test_exclusions_of_single_experts_and_of_nothing(read):
    def plan(*patterns):
        scheme = {"quant_method": "fp8", "ignored_layers": patterns}
        config = LLAMA | OWN_KEYS["mixtral"] | {"model_type": "mixtral"}
        return read(json.dumps(config | {"quantization_config": scheme}), tokens=[4])

    names = [f"model.layers.0.block_sparse_moe.experts.{at}.w2" for at in range(4)]
    assert dtypes(plan(*names))["expert_down", "fp16"] == 4
    assert not dtypes(plan(names[1]))["expert_down", "fp16"]
    assert "quantised unalike" in notes(plan(names[1]))
    assert "match no layer (1, such as 'adapter')" in notes(plan("adapter"))


def group(weights, inputs=None, targets=("Linear",)):
    tensors = {"weights": weights, "input_activations": inputs, "targets": targets}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": tensors}}


FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_channel"}


@pytest.mark.parametrize(
    ("scheme", "expected", "is_stand_in"),
    [
        ({"quant_method": "fbgemm_fp8"}, "fp8 row row", False),
        (group(FP8 | {"strategy": "channel"}, FP8), "fp8 tensor row", False),
        (group(FP8 | {"block_structure": [128, 128]}, FP8), "fp8_block 1x128 128x128", False),
        (group(FP4 | {"group_size": 32}, FP4), "mxfp4 mx mx", False),
        (group(FP8, FP8, ["re:.*mlp.*"]), "fp16 none none", False),
        ({"global_quant_config": {"weight": QUARK, "input_tensors": QUARK}}, "fp8 row row", False),
        (group(FP4 | {"group_size": 16}), "nvfp4_a16 none nvfp4", False),
        (group({"type": "int", "num_bits": 4}), "w4a16 none group", False),
        ({"quant_method": "awq", "bits": 4, "zero_point": True}, "w4a16_zp none group", False),
        ({"quant_method": "new"}, "fp16 none none", True),
    ],
)
def test_quantisation_schemes(read, scheme, expected, is_stand_in):
    workload = read(json.dumps(LLAMA | {"quantization_config": scheme}))
    p = problem(workload.entries[0])
    assert f"{p.dtype} {p.a.scaling} {p.b.scaling}" == expected
    assert ("There is no dtype for" in notes(workload)) == is_stand_in


def test_a_folder_with_modelopts_file(tmp_path):
    with pytest.raises(UsageError, match=r"no config\.json"):
        read_workload(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    each = {f"model.layers.{at}.mlp": {"quant_algo": "NVFP4"} for at in (0, 1)}
    each["model.layers.2.mlp.down_proj"] = {"quant_algo": "FP8"}
    scheme = {"quant_algo": "MIXED_PRECISION", "quantized_layers": each}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    found = dtypes(read_workload(tmp_path, tokens=[4]))
    assert (found["down", "nvfp4"], found["down", "fp8"], found["qkv", "fp16"]) == (2, 1, 3)
    with pytest.raises(UsageError, match="only says how a model is quantised"):
        read_workload(tmp_path / "hf_quant_config.json")
