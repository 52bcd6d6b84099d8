"""pipeline.linear and pipeline.accelerate on a real GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import pipeline
from pipeline.errors import Unsupported

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("rows", [(1,), (3, 5), (2, 150)])
@pytest.mark.parametrize("offset", [0, 1])
def test_the_output_and_both_gradients_are_within_the_bound(rows, offset):
    x, bias = normal(*rows, 136 + offset)[..., offset:], normal(203 + offset)[offset:]
    for weight in (normal(203, 136 + offset)[:, offset:], normal(136, 203).T):
        y = pipeline.linear(x.requires_grad_(), weight.requires_grad_(), bias)
        pipeline.assert_product(x, weight.T, y, bias=bias)
        of_x, of_weight = torch.autograd.grad(y, (x, weight), gradient := torch.randn_like(y))
        pipeline.assert_product(gradient, weight, of_x)
        pipeline.assert_product(gradient.flatten(0, -2).T, x.flatten(0, -2), of_weight)


def test_a_kept_plan_also_serves_an_unaligned_input():
    memory, weight = normal(8 * 64 + 1), normal(32, 64)
    for start in (0, 1, 0):
        x = memory[start : start + 8 * 64].view(8, 64)
        y = pipeline.linear(x, weight, activation="relu")
        pipeline.assert_product(x, weight.T, y, activation="relu")
    assert pipeline.linear(x[:0], weight).shape == (0, 32)


def test_new_numbers_of_rows_share_a_variant_and_not_their_size():
    x, weight = normal(192, 256), normal(272, 256)
    for m in (170, 192, 161, 9, 16, 13):
        y = pipeline.linear(x[:m], weight, activation="swiglu")
        pipeline.assert_product(x[:m], weight.T, y, activation="swiglu")


def test_autocast_is_followed_and_fp64_is_refused():
    x, weight = normal(9, 64).float(), normal(32, 64).float()
    with torch.autocast("cuda", torch.bfloat16):
        pipeline.assert_product(x.bfloat16(), weight.bfloat16().T, pipeline.linear(x, weight))
    with pytest.raises(Unsupported):
        pipeline.linear(x.double(), weight.double())


def test_a_graph_replays_on_new_values():
    x, weight = normal(2, 8, 1025), normal(264, 1025)  # an odd K needs a workspace
    pipeline.linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = pipeline.linear(x, weight)
    for _ in range(2):
        x.normal_()
        graph.replay()
        pipeline.assert_product(x, weight.T, y)


def test_threads_on_their_own_streams():
    weight, inputs = normal(264, 512), [normal(1 + m % 5, 512) for m in range(20)]
    torch.cuda.synchronize()

    def multiply(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return pipeline.linear(x, weight).cpu()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(multiply, inputs))
    pipeline.assert_product(torch.cat(inputs), weight.T, torch.cat(results))


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_accelerate_validates_swaps_and_times(monkeypatch, cuda_graphs, is_training):
    from pipeline.api.acceleration import turns

    monkeypatch.setattr(turns, "MOST_LOST_TURNS", turns.TURNS)  # ours wins at any speed
    monkeypatch.setattr(turns, "LEAST_SPEED_UP", 0)
    nn, x = torch.nn, normal(2, 8, 256)
    model = nn.Sequential(nn.Linear(256, 1001), nn.GELU(), nn.Linear(1001, 256, bias=False))
    stock = copy.deepcopy(model.to(x).train(is_training))
    report = pipeline.accelerate(model, x, cuda_graphs=cuda_graphs)
    assert all(layer.choices for layer in report.layers) and report.step.ours_us > 0, report
    with torch.set_grad_enabled(is_training):
        torch.testing.assert_close(model(x), stock(x), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("weights", [None, "w4a16"])
def test_a_fused_llama_runs_in_a_graph_and_its_choices_load(monkeypatch, tmp_path, weights):
    transformers = pytest.importorskip("transformers")
    from pipeline.api.acceleration import race, turns

    monkeypatch.setattr(turns, "MOST_LOST_TURNS", turns.TURNS)
    monkeypatch.setattr(turns, "LEAST_SPEED_UP", 0)
    monkeypatch.setattr(race, "OWN_CANDIDATES", 1)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=512, num_hidden_layers=2, use_cache=False, **sizes)
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    other, tokens = copy.deepcopy(model), torch.randint(512, (4, 1), device="cuda")
    mask = torch.ones(4, 1, 1, 1, dtype=torch.bool, device="cuda")
    report = pipeline.accelerate(model, tokens, mask, weights=weights, cuda_graphs=True)
    kinds = {(each.kind.fusion, each.kind.weights) for x in report.layers for each in x.choices}
    assert {("qkv", weights), ("swiglu", weights)} < kinds, report
    report.save(tmp_path / "choices.json")
    pipeline.accelerate(other, choices=tmp_path / "choices.json")
    with torch.no_grad():
        assert torch.equal(other(tokens, mask).logits, model(tokens, mask).logits)


@pytest.mark.parametrize("weights", [None, "w4a16"])
def test_it_compiles_whole_and_once_for_all_sizes(weights):
    weight, bias = normal(264, 256), normal(264)
    weight = pipeline.quantize(weight, weights) if weights else weight

    def layer(x):
        return pipeline.linear(x, weight, bias, "relu")

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for stance, rows in (("default", (2, 3)), ("fail_on_recompile", (4, 9))):
        x = normal(*rows, 256)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x), layer(x))


def test_the_operator_passes_opcheck():
    assert callable(pipeline.linear)  # which registers it
    arguments = [normal(*shape).requires_grad_() for shape in ((2, 3, 64), (32, 64), (32,))]
    torch.library.opcheck(torch.ops.gemm_pipeline.linear, (*arguments, None))
