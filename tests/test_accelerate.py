"""pipeline.accelerate on small real architectures. The tests dictate who wins each race."""

import copy
import json
import pickle

import pytest
from accelerating import IN_TURNS, TOKENS, classes, llama, torch, transformers
from accelerating import verdicts as verdicts

import pipeline
from pipeline.api.layers import linear

nn = torch.nn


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
    ranges = model._gemm_route.ranges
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
        assert model._gemm_route.ranges == ranges and not model._forward_pre_hooks


@pytest.mark.parametrize(
    ("ours", "wins"),
    [([0.9] * 15, True), ([0.995] * 15, False), ([0.5, 0.5, 1.1] * 5, False), ([2] * 4, False)],
)
def test_a_win_must_be_steady_and_worth_having(ours, wins):
    assert IN_TURNS(lambda: 1.0, iter(ours).__next__).is_faster == wins
