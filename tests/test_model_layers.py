"""model=: a model's own layers in each format, and checkpoints that are already quantised."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.api.keywords import sweep
from pipeline.errors import UsageError
from pipeline.planning.cases import CasePlanner
from pipeline.presets import BuiltInPresets
from pipeline.workloads.checkpoints.files import Tensors
from pipeline.workloads.checkpoints.readers import stored_layers

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

DATA = Path(__file__).parent / "data/checkpoints"
CONFIGS = json.loads((DATA / "configs.json").read_bytes())
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.block_sparse_moe.experts"
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def read(folder, layer):
    config = CONFIGS.get(layer, {"quant_method": "awq" if layer == "awq" else "gptq"})

    class OfOneLayer(Tensors):
        @property
        def names(self):
            return [name for name in super().names if name.startswith(f"{layer}.")]

    (stored,) = stored_layers(OfOneLayer(folder), config)
    return stored.read(0)


def one_layer(folder, layer, change):
    tensors = files.load_file(DATA / "model.safetensors")
    tensors = {name: each.clone() for name, each in tensors.items() if name.startswith(f"{layer}.")}
    change(tensors)
    files.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        *[("gptq_sym", "w4a16"), ("gptq_reordered", "w4a16_zp"), ("gptq_8_bits", "w8a16")],
        *[("awq", "w4a16_zp"), ("modelopt", "nvfp4_a16")],
        *[("ct_int4", "w4a16"), ("ct_int4_zeros", "w4a16_zp"), ("ct_int8_row", "w8a16")],
        *[("ct_nvfp4", "nvfp4_a16"), ("ct_mxfp4", "mxfp4_a16")],
        *[("ct_fp8_row", "fp8"), ("ct_w8a8", "w8a8")],
        *[("gptq_v2", "w4a16_zp"), ("autoround_sym", "w4a16"), ("autoround_zeros", "w4a16_zp")],
        *[("ct_mxfp8", "mxfp8"), ("ct_mxfp4_both", "mxfp4"), ("ct_fp8_weights", "fp8_a16")],
        *[("ct_int8_zeros", "w8a16"), ("ct_int4_bytes", "w4a16"), ("modelopt_smoothed", "w8a8")],
    ],
)
def test_each_reader_agrees_with_the_formats_own_library(layer, dtype):
    stored = read(DATA, layer)
    assert (stored.dtype.name, stored.dtype.reordered) == (dtype, "reordered" in layer)
    # The libraries round their results to 16 bits, some of them twice.
    np.testing.assert_allclose(stored.values(), np.load(DATA / "values.npz")[layer], rtol=2**-7)


def test_deepseeks_blocks_agree_with_compressed_tensors():
    folder = DATA / "deepseek"
    stored = read(folder, "layer")
    assert stored.dtype.name == "fp8_block"
    np.testing.assert_allclose(stored.values()[::7, ::7], np.load(folder / "sample.npy"), 2**-7)


@pytest.mark.parametrize(
    ("layer", "name", "change"),
    [
        ("gptq_sym", "scales", lambda t: t[:2].clone()),
        ("gptq_sym", "scales", lambda t: t * torch.nan),
        ("gptq_sym", "qzeros", lambda t: t[:, :3].contiguous()),
        ("gptq_reordered", "g_idx", lambda t: t + 1),
        ("ct_int8_zeros", "weight_zero_point", lambda t: t[1:].clone()),
        ("modelopt_smoothed", "pre_quant_scale", lambda t: t / 0),
        ("ct_fp8_row", "weight", lambda t: (t.view(torch.uint8) | 255).view(t.dtype)),
        ("awq", "qweight", lambda t: t.float()),
        ("ct_int4", "weight_shape", None),
        ("ct_mxfp4", "weight_scale", lambda t: t | 255),
        ("ct_nvfp4", "weight_global_scale", lambda t: t * 0),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, layer, name, change):
    def spoil(tensors):
        old = tensors.pop(f"{layer}.{name}")
        tensors |= {f"{layer}.{name}": change(old)} if change else {}

    with pytest.raises(UsageError, match=rf"tensor {layer}\.{name}"):
        read(one_layer(tmp_path, layer, spoil), layer)


def saved(folder, model, change=None, quantisation=None):
    model.to(torch.bfloat16).save_pretrained(folder)
    if change:
        tensors = {k: v.clone() for k, v in files.load_file(folder / "model.safetensors").items()}
        change(tensors)
        files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantisation:
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = quantisation
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def llama(**sizes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | sizes))


def plan(**keys):
    (options,) = sweep(dict(keys, model=str(keys["model"])))
    return CasePlanner(BuiltInPresets()).cases(options, None, set(keys))


def test_one_command_gives_every_layers_error_and_times_each_shape_once(cli, tmp_path):
    def add_outliers(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"][:, 0] *= 30
        tensors["model.layers.1.mlp.up_proj.weight"][0] = 0

    model = saved(tmp_path / "model", llama(), add_outliers)
    quick = ("hw=cpu", "backend=numpy", "timing.turns=3", f"out={tmp_path / 'out'}")
    ran = cli("-m", f"model={model}", "dtype=w8a16,w4a16", "tokens=4", *quick)
    assert ran.status == 0, ran.output
    assert sorted((row["n"], row["k"], row["calls"]) for row in ran.rows) == sorted(
        2 * [(64, 64, 8), (96, 64, 4), (64, 96, 2)]
    )
    with (tmp_path / "out/layers.csv").open() as file:
        lines = list(csv.DictReader(file))
    errors = {(line["layer"], line["format"]): float(line["error"]) for line in lines}
    assert len(errors) == 28 and all(float(line["time_us"]) > 0 for line in lines)
    assert max(errors, key=errors.get) == ("model.layers.1.mlp.down_proj", "w4a16")
    measured = {row["quantization_error"] for row in ran.rows}
    assert errors["model.layers.0.self_attn.q_proj", "w4a16"] in measured
    assert "no calibration" in ran.output and "model.layers.1.mlp.down_proj" in ran.output
    assert "<svg" in (tmp_path / "out/layers.html").read_text()


def with_layer(folder, model, layer, sample, config):
    """That model, with one layer's tensors taken from the samples."""

    def quantise(tensors):
        del tensors[f"{layer}.weight"]
        for name, tensor in files.load_file(DATA / "model.safetensors").items():
            if name.startswith(f"{sample}."):
                tensors[name.replace(sample, layer)] = tensor

    return saved(folder, model, quantise, config)


def quantised_case(folder):
    (planned,) = [each for each in plan(model=folder) if each.case.problem.dtype != "bf16"]
    return planned


def test_a_quantised_model_runs_on_its_stored_codes(tmp_path):
    layer, config = DOWN, {"quant_method": "gptq", "group_size": 32}
    folder = with_layer(tmp_path, llama(hidden_size=32), layer, "gptq_reordered", config)
    planned = quantised_case(folder)
    assert [(each.name, each.error) for each in planned.layers] == [(layer, None)]
    codes = files.load_file(planned.inputs)["b"].numpy()
    assert (codes == read(DATA, "gptq_reordered").arrays["b"]).all()
    rows = pipeline.check("native", hw="cpu", model=folder, tokens=2).records
    assert {(row.dtype, row.formats["a"]) for row in rows} == {("bf16",) * 2, ("w4a16_zp", "fp16")}


def test_gpt2s_transposed_weights_are_found(tmp_path):
    config = transformers.GPT2Config(n_embd=32, n_inner=96, n_layer=1, n_head=1, vocab_size=50)
    layer, model = "transformer.h.0.mlp.c_proj", transformers.GPT2LMHeadModel(config)
    planned = quantised_case(with_layer(tmp_path, model, layer, "gptq_v2", CONFIGS["gptq_v2"]))
    assert [each.name for each in planned.layers] == [layer]


def test_smoothed_codes_get_smoothed_activations(tmp_path):
    sample = "modelopt_smoothed"
    folder = with_layer(tmp_path, llama(hidden_size=32), DOWN, sample, CONFIGS[sample])
    own = files.load_file(quantised_case(folder).inputs)
    (plain,) = [each for each in plan(model=folder, dtype="fp32") if each.name == "down_proj"]
    theirs = (
        files.load_file(plain.inputs)["a"].float().numpy() @ np.load(DATA / "values.npz")[sample].T
    )
    ours = (own["a"].float() @ (own["b"] * own["scale_b"].float())).numpy()
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def mixtral():
    """transformers renames its experts' tensors as it loads them, and joins them."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3, num_experts_per_tok=3)
    return transformers.MixtralForCausalLM(config)


def test_experts_that_are_joined_while_loading_run_on_their_stored_codes(tmp_path):
    codes = {}

    def quantise(tensors):
        tensors[f"{EXPERTS}.1.w1.weight"] = tensors[f"{EXPERTS}.0.w1.weight"]  # equal, yet two
        for name in [name for name in tensors if ".experts." in name]:
            tensors[name] = (64 * tensors[name]).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
            codes[name.removesuffix(".weight")] = tensors[name].view(torch.uint8)

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    cases = plan(model=saved(tmp_path, mixtral(), quantise, config), tokens=[3])
    cases = [each for each in cases if each.case.problem.dtype == "fp8_block"]
    assert sorted(layer.name for each in cases for layer in each.layers) == sorted(codes)
    for each in cases:
        assert (codes[each.layers[0].name] == files.load_file(each.inputs)["b"].T).all()


@pytest.mark.parametrize("change", [None, lambda t: t[1:].clone(), lambda t: t * torch.nan])
def test_a_faulty_expert_is_named(tmp_path, change):
    name = f"{EXPERTS}.1.w3.weight"

    def spoil(tensors):
        old = tensors.pop(name)
        tensors |= {name: change(old)} if change else {}

    with pytest.raises(UsageError, match=r"tensor model\.layers\.0\.\w+\.experts\.(1\.w3|gate_up)"):
        plan(model=saved(tmp_path, mixtral(), spoil))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bits": 8}, "4-bit codes, but the config says 8"),
        ({"group_size": 48}, "3 groups for 96 inputs"),
        ({"checkpoint_format": "marlin"}, "layout marlin"),
        ({"transform_config": {"apply": [{"location": "input"}]}}, "rotates"),
    ],
)
def test_a_config_that_contradicts_the_tensors_is_refused(tmp_path, change, reason):
    config = CONFIGS["gptq_v2"] | change
    with pytest.raises(UsageError, match=reason):
        plan(model=with_layer(tmp_path, llama(hidden_size=32), DOWN, "gptq_v2", config))


def test_the_formats_of_a_sweep_share_one_pass_and_get_what_they_would_alone(tmp_path, monkeypatch):
    from pipeline.workloads.checkpoints.model import Model

    folder, passes, run = saved(tmp_path, llama(num_hidden_layers=1)), [], Model.run
    monkeypatch.setattr(Model, "run", lambda *given: passes.append(run(*given)))
    dtypes = ["w4a16", "nvfp4"]
    rows = pipeline.check("numpy", hw="cpu", model=folder, tokens=2, dtype=dtypes).records
    assert len(passes) == 1
    alone = [each for dtype in dtypes for each in plan(model=folder, tokens=2, dtype=dtype)]
    assert [row.case for row in rows] == [each.id for each in alone]


def test_too_many_tokens_are_refused_before_any_is_made(tmp_path):
    with pytest.raises(UsageError, match="tokens at most"):
        plan(model=saved(tmp_path, llama()), tokens=2**31 - 1)


def test_gpt_oss_experts_agree_with_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stem = "model.layers.0.mlp.experts.down_proj"
    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 64, 3, 16), dtype=torch.uint8)
    scales = torch.randint(118, 124, (2, 64, 3), dtype=torch.uint8)

    def quantise(tensors):
        del tensors[stem]
        tensors |= {f"{stem}_blocks": blocks, f"{stem}_scales": scales}

    config = transformers.GptOssConfig(**SIZES, num_local_experts=2, num_experts_per_tok=2)
    model = transformers.GptOssForCausalLM(config)
    folder = saved(tmp_path, model, quantise, {"quant_method": "mxfp4"})
    (layer,) = stored_layers(Tensors(folder), {})
    theirs = convert_moe_packed_tensors(blocks, scales).float().numpy()
    assert (theirs[1] == layer.read(1).values().T).all()
    (planned,) = [e for e in plan(model=folder, tokens=[3]) if e.case.problem.dtype == "mxfp4_a16"]
    assert [each.name for each in planned.layers] == [f"{stem}.0", f"{stem}.1"]


def test_a_missing_weight_is_named_and_not_made_up(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(UsageError, match=name):
        plan(model=saved(tmp_path, llama(), lambda tensors: tensors.pop(name)))
