"""pipeline.accelerate's fused and quantised layers, in all that is done to a model afterwards."""

import copy
import pickle
from collections import Counter

import pytest
from accelerating import TOKENS, classes, llama, torch, transformers
from accelerating import verdicts as verdicts

import pipeline

nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def fused():
    """A Llama whose q, k and v are one product, and so are its gate and up; and a stock copy."""
    model = llama(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    for each in model.parameters():
        nn.init.normal_(each, std=0.3)
    stock = copy.deepcopy(model)
    assert pipeline.accelerate(model, TOKENS).applied
    return model, stock


def operators(model, stock):
    """How often the model runs each of ours. Its logits must be the stock model's."""
    with torch.no_grad(), Counting() as counting:
        logits = model(TOKENS).logits
    with torch.no_grad():
        torch.testing.assert_close(logits, stock(TOKENS).logits)
        torch.testing.assert_close(model(TOKENS).logits, logits)
    return counting.counts


class Counting(torch.utils._python_dispatch.TorchDispatchMode):
    def __enter__(self):
        self.counts = Counter()
        return super().__enter__()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if function.namespace == "gemm_pipeline":
            self.counts[function.__name__.split(".")[0]] += 1
        return function(*arguments, **keywords or {})


ALL_FUSED = {"joined_linear": 4, "linear": 5}


def test_fused_layers_are_copied_moved_and_saved_as_before(fused, tmp_path):
    model, stock = fused
    assert operators(model, stock) == ALL_FUSED
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double().float()):
        assert operators(other, stock) == ALL_FUSED
    model.save_pretrained(tmp_path)
    assert not operators(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)
    pytest.importorskip("safetensors.torch").save_model(model, tmp_path / "whole.safetensors")

    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    assert operators(model, stock) == ALL_FUSED
    pipeline.restore(model)
    assert classes(model) == classes(stock) and not operators(model, stock)
    assert all(each.untyped_storage().resizable() for each in model.parameters())


def test_training_goes_on_after_fusing(fused):
    for each in fused:
        optimizer = torch.optim.SGD(each.train().parameters(), 0.1, momentum=0.9, foreach=True)
        for _ in range(2):
            each(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
    assert operators(*fused) == ALL_FUSED


def test_hooks_and_adapters_added_after_fusing_are_obeyed(fused):
    for each in fused:
        first, second = each.model.layers
        first.mlp.act_fn.register_forward_hook(lambda _, inputs, y: y + 1)
        first.self_attn.k_proj.register_forward_hook(lambda _, inputs, y: 2 * y)
        second.self_attn.v_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
        second.mlp.up_proj = nn.Sequential(second.mlp.up_proj, nn.Tanh())
    assert operators(*fused) == {"joined_linear": 1, "linear": 5}
    for each in fused:
        each.model.layers[0].mlp.act_fn = nn.GELU()
    assert operators(*fused) == {"joined_linear": 1, "linear": 5}


def test_an_output_worked_out_ahead_is_used_only_while_it_holds(fused):
    attention, stock = (each.model.layers[0].self_attn for each in fused)
    x, other = torch.randn(2, 16, 16)
    with torch.no_grad():
        for change in (
            x.neg_,
            lambda: [a.k_proj.weight.neg_() for a in (attention, stock)],
            lambda: attention.q_proj(other),
        ):
            attention.q_proj(x)
            change()
            torch.testing.assert_close(attention.k_proj(x), stock.k_proj(x))
        attention.q_proj(x)
    assert attention.k_proj(x).requires_grad


def test_a_fused_model_compiles_whole(fused):
    model, stock = fused
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    with torch.no_grad():
        torch.testing.assert_close(compiled(TOKENS).logits, stock(TOKENS).logits)
    assert graphs[0].count("ops.gemm_pipeline.joined_linear") == 4


class Gated(nn.Module):
    def __init__(self, forward, width=6):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(8, width), nn.Linear(8, 6), nn.Linear(6, 8)
        self.function = forward

    def forward(self, x):
        return self.function(self, x)


def from_halves(m, x, first=0):
    both = m.a(x).chunk(2, dim=-1)
    return m.c(F.silu(both[first]) * both[1 - first])


@pytest.mark.parametrize(
    ("forward", "width", "is_fused"),
    [
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), 6, True),
        (lambda m, x: m.c(m.a(x) * F.silu(m.b(x))), 6, True),
        (from_halves, 12, True),
        (lambda m, x: from_halves(m, x, first=1), 12, False),
        (lambda m, x: m.c(F.gelu(m.a(x)) * m.b(x)), 6, False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, 6, False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), 1, False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(-x if m.training else x)), 6, False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x if x.sum() > 0 else -x)), 6, False),
    ],
)
def test_a_gate_is_recognised_by_what_it_computes(forward, width, is_fused):
    model = Gated(forward, width).eval()
    report = pipeline.accelerate(model, torch.randn(1, 8))
    assert report.difference < 1e-5 and ("swiglu" in repr(report)) == is_fused, report


def test_quantised_weights_serve_every_m_and_follow_the_parameters(tmp_path):
    model = llama()
    stock, rounded = copy.deepcopy(model), copy.deepcopy(model)
    report = pipeline.accelerate(model, TOKENS[:1, :1], weights="w4a16")
    assert report.difference < 0.02 < report.quantization_error and "Quantising" in report.verdict
    assert [each.name for each in report.layers if not each.choices[0].kind.weights] == ["lm_head"]
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), atol=0, rtol=0)
    report.save(path := tmp_path / "choices.json")
    pipeline.accelerate(other := llama(), choices=path)
    other.load_state_dict(stock.state_dict())

    with torch.no_grad():
        for layer in rounded.model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.copy_(pipeline.quantize(layer.weight).dequantize())
        wanted, original = rounded(TOKENS).logits, stock(TOKENS).logits
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for each in (model, other, compiled):
            assert (each(TOKENS).logits - wanted).norm() < 0.2 * (original - wanted).norm()
    torch.testing.assert_close(model(TOKENS).logits, original)  # with gradients
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()
    other.load_state_dict(model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, other(TOKENS).logits, atol=0.01, rtol=0)


@torch.inference_mode()
def test_quantised_weights_follow_loading_where_tensors_keep_no_version():
    model, x = nn.Linear(32, 4, bias=False), torch.randn(1, 32)
    assert pipeline.accelerate(model, x, weights="w8a16").quantization_error
    model.load_state_dict({"weight": torch.zeros(4, 32)})
    assert not model(x).any()


def test_a_real_model_writes_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        prompt = transformers.AutoTokenizer.from_pretrained(name)(
            "The capital of France is"
        ).input_ids
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    prompt = torch.tensor([prompt])
    wanted = model.generate(prompt, max_new_tokens=4, do_sample=False)
    report = pipeline.accelerate(model, prompt[:, -1:])
    assert report.difference < 1e-5 and all(layer.choices for layer in report.layers), report
    assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), wanted)
