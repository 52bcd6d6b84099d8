"""pipeline.accelerate on small real architectures. The tests dictate who wins each race."""

import copy
import json
import pickle
from collections import Counter

import pytest

import pipeline

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
nn, F = torch.nn, torch.nn.functional

import safetensors.torch  # noqa: E402

from pipeline.api.acceleration import race, turns  # noqa: E402
from pipeline.api.layers import linear  # noqa: E402

TOKENS = torch.arange(16).view(2, 8)
IN_TURNS = turns.in_turns


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Ours wins every race, but for those that a test lists here in their order."""
    listed = []

    def dictated(theirs, ours, calls=1):
        assert theirs() > 0 and ours() > 0
        wins = listed.pop(0) if listed else True
        return IN_TURNS(lambda: 1.0, lambda: 0.5 if wins else 2.0)

    torch.manual_seed(0)
    monkeypatch.setattr(turns, "in_turns", dictated)
    monkeypatch.setattr(race, "MOST_CALLS", 2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield listed
    torch.set_num_threads(threads)


@pytest.fixture
def launches(monkeypatch):
    """The shapes of x in the products that our kernels ran."""
    seen, product = [], linear.product
    monkeypatch.setattr(
        linear, "product", lambda x, *rest: seen.append(x.shape) or product(x, *rest)
    )
    return seen


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=51, n_positions=32)
    return transformers.GPT2LMHeadModel(config)


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 51}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config).eval()


def classes(model):
    return [type(each) for each in model.modules()]


def test_gpt2_trains_on_as_before_and_is_restored():
    model = gpt2()
    stock, parameters, random = (
        copy.deepcopy(model),
        list(model.parameters()),
        torch.get_rng_state(),
    )
    report = pipeline.accelerate(model, TOKENS, labels=TOKENS)
    assert all(layer.choices for layer in report.layers) and len(report.layers) == 5, report
    assert "native for M = 8 to 32 in training" in repr(report) and report.difference < 1e-5
    assert torch.equal(torch.get_rng_state(), random)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, model.parameters(), strict=True)
    )
    assert model.lm_head.weight is model.transformer.wte.weight

    for each in (stock, model):
        torch.manual_seed(1)
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        output = each(TOKENS, labels=TOKENS)
        output.loss.backward()
        optimizer.step()
    assert "OurLinear" in output.logits.grad_fn.name()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert classes(pickle.loads(pickle.dumps(model))) == classes(model) != classes(stock)
    pipeline.restore(model)
    assert classes(model) == classes(stock)


def test_a_decode_step_leaves_its_cache_alone_and_its_choices_load(tmp_path, launches, verdicts):
    model = llama()
    cache = model(TOKENS).past_key_values
    report = pipeline.accelerate(model, TOKENS[:, :1], past_key_values=cache)
    assert report.applied and cache.get_seq_length() == 8
    report.save(path := tmp_path / "choices.json")

    verdicts.append("not taken")
    other = llama()
    assert pipeline.accelerate(other, choices=path).applied
    assert pipeline.accelerate(other, TOKENS[:, :1], choices=path).difference < 1e-5
    assert verdicts == ["not taken"]
    launches.clear()
    with torch.no_grad():
        other(TOKENS)
        other(TOKENS[:1, :3])
    assert [shape[:2] for shape in launches] == [(1, 3)] * 5

    stored = json.loads(path.read_text())
    for change, words in (
        ({"version": 2}, "Upgrade"),
        ({"machines": {"cpu": "an abacus"}}, "measured on an abacus"),
        ({"choices": [{}]}, "no file of choices"),
        ({"choices": [stored["choices"][0] | {"kernel": "mine"}]}, "kernel String should match"),
    ):
        path.write_text(json.dumps(stored | change))
        with pytest.raises(ValueError, match=words):
            pipeline.accelerate(other, choices=path)


def test_only_the_ranges_that_won_are_swapped_in_also_when_compiled(verdicts, launches):
    model = nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 4)).eval()
    verdicts += [True, True, False, False]  # the first layer at 6, 3 and 12 rows; the second
    first, second = pipeline.accelerate(model, torch.randn(6, 8)).layers
    assert [(each.least_m, each.most_m) for each in first.choices] == [(3, 6)]
    assert second.reason == "no kernel won a race" and type(model[2]) is nn.Linear
    launches.clear()
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g.code) or g)
    with torch.no_grad():
        for m in range(14):
            model(torch.randn(m, 8))
        assert [shape[0] for shape in launches] == [3, 4, 5, 6]
        for m in (4, 9):
            torch.testing.assert_close(compiled(x := torch.randn(m, 8)), model(x))
    assert ["gemm_pipeline" in code for code in graphs] == [True, False]


def test_a_step_that_is_no_faster_is_undone(verdicts):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    before = copy.deepcopy(model.state_dict())
    model[0].weight.grad = gradient = torch.ones(4, 8)
    verdicts += [True, True, True, False]
    report = pipeline.accelerate(model, torch.randn(6, 8))
    assert not report.applied and "whole step was not clearly faster" in report.layers[0].reason
    assert type(model[0]) is nn.Linear and model[0].weight.grad is gradient and gradient.eq(1).all()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_wrong_kernel_or_a_changed_output_is_kept_out(monkeypatch):
    model, x = nn.Linear(8, 4).eval(), torch.randn(6, 8)
    step = torch.no_grad()(lambda: model(x) + (type(model) is not nn.Linear))
    report = pipeline.accelerate(model, step=step)
    assert "results moved" in report.verdict and type(model) is nn.Linear

    product = linear.product
    monkeypatch.setattr(linear, "product", lambda *given: product(*given) * 1.0001)
    report = pipeline.accelerate(model, x)
    assert not report.applied and "M = 6: native is out, wrong" in repr(report)


def test_tokens_may_part_where_the_logits_agree():
    model = llama()

    @torch.no_grad()
    def step(error):
        is_swapped = type(model.lm_head) is not nn.Linear
        with model.lm_head.register_forward_hook(lambda _, x, y: y + error * is_swapped):
            token = model(TOKENS[:1, :1]).logits.argmax(-1) // 2 + is_swapped
            return torch.cat((token, model(token).logits.argmax(-1)))

    assert pipeline.accelerate(model, step=lambda: step(0)).applied
    assert "results moved" in pipeline.accelerate(model, step=lambda: step(1)).verdict


def test_layers_that_it_cannot_serve_are_listed():
    class Wrapped(torch.Tensor):
        pass

    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).eval()
    nn.utils.parametrizations.weight_norm(model[1])
    model[2].forward = lambda x: x
    model[3].weight = nn.Parameter(torch.randn(8, 8).as_subclass(Wrapped))
    model[0].spare = nn.Linear(2, 2)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        report = pipeline.accelerate(model, torch.randn(1, 8))
    assert report.layers[0].choices[0].kind.dtype == "bfloat16"
    words = ("did not call it", "ParametrizedLinear", "replaced its forward", "weight is a Wrapped")
    assert all(w in layer.reason for w, layer in zip(words, report.layers[1:], strict=True))


def test_a_failed_call_leaves_the_model_as_it_was():
    model, x = nn.Linear(8, 4).eval(), torch.randn(1, 8)
    pipeline.accelerate(model, x)
    ranges = model.route.ranges
    for inputs, keywords, error, words in (
        ((), {}, ValueError, "needs example inputs"),
        ((x,), {"weights": "w3"}, ValueError, "one of w4a16"),
        ((x,), {"cuda_graphs": True}, ValueError, "on a GPU"),
        ((x.T,), {}, RuntimeError, "shapes"),
        ((), {"step": lambda: None}, ValueError, "no tensor"),
        ((), {"step": lambda: nn.init.ones_(model.bias)}, ValueError, "optimizer"),
    ):
        with pytest.raises(error, match=words):
            pipeline.accelerate(model, *inputs, **keywords)
        assert model.route.ranges == ranges and not model._forward_pre_hooks


@pytest.mark.parametrize(
    ("ours", "wins"),
    [([0.9] * 15, True), ([0.995] * 15, False), ([0.5, 0.5, 1.1] * 5, False), ([2] * 4, False)],
)
def test_a_win_must_be_steady_and_worth_having(ours, wins):
    assert IN_TURNS(lambda: 1.0, iter(ours).__next__).is_faster == wins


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
    safetensors.torch.save_model(model, tmp_path / "whole.safetensors")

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
