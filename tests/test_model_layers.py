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
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}


def read(folder, layer):
    config = {"quant_method": "awq" if layer == "awq" else "gptq"}
    layers = {each.parameter: each for each in stored_layers(Tensors(folder), config)}
    return layers[f"{layer}.weight"].read(0)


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


def test_a_quantised_model_runs_on_its_stored_codes(tmp_path):
    layer = "model.layers.0.mlp.down_proj"

    def quantise(tensors):
        del tensors[f"{layer}.weight"]
        for name, tensor in files.load_file(DATA / "model.safetensors").items():
            if name.startswith("gptq_reordered."):
                tensors[name.replace("gptq_reordered", layer)] = tensor

    model = llama(hidden_size=32)
    folder = saved(tmp_path, model, quantise, {"quant_method": "gptq", "group_size": 32})
    (planned,) = [each for each in plan(model=folder) if each.case.problem.dtype != "bf16"]
    assert [(each.name, each.error) for each in planned.layers] == [(layer, None)]
    codes = files.load_file(planned.inputs)["b"].numpy()
    assert (codes == read(DATA, "gptq_reordered").arrays["b"]).all()
    rows = pipeline.check("native", hw="cpu", model=folder, tokens=2).records
    assert {(row.dtype, row.formats["a"]) for row in rows} == {("bf16",) * 2, ("w4a16_zp", "fp16")}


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
