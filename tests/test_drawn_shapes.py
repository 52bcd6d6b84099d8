"""`shape=models`."""

import pytest

from pipeline.errors import UsageError
from pipeline.workloads.drawn import CLASSES, STACKED_CLASSES, draw_class
from pipeline.workloads.public_models import MODELS


def sizes(name, draw):
    return [(request.m, request.n, request.k) for request, _ in draw_class(name, draw)]


@pytest.mark.parametrize("name", ["small", "middle", "large"])
def test_a_class_has_sixteen_shapes_whose_tokens_are_not_all_round(name):
    fewest, most = CLASSES[name]
    draws = [sizes(name, draw) for draw in range(20)]
    assert all(len(set(each)) == 16 for each in draws)
    assert len({frozenset(each) for each in draws}) == 20
    tokens = [m for each in draws for m, _, _ in each]
    assert fewest <= min(tokens) and max(tokens) <= most
    assert 0.2 < sum(m % 8 > 0 for m in tokens) / len(tokens) < 0.7
    assert all(n % 4 == k % 16 == 0 for each in draws for _, n, k in each)


def test_a_draw_never_changes():
    assert [sizes(name, 0)[0] for name in CLASSES] == [
        (28, 4096, 1024),
        (224, 37888, 3584),
        (2200, 10240, 8192),
        (6144, 5376, 512),
    ]
    assert [sizes(name, 0)[0] for name in STACKED_CLASSES] == [(328, 328, 64), (192, 2048, 1024)]


def test_attention_is_batched_in_three_layouts_and_with_few_queries_in_decoding():
    drawn = [each for draw in range(10) for each in draw_class("attention", draw)]
    assert len(drawn) == 160 and all(request.batch > 1 for request, _ in drawn)
    assert {request.layout for request, _ in drawn} == {"nt", "nn", "tn"}
    queries = [request.m for request, name in drawn if name.endswith("decoding")]
    assert queries and max(queries) <= max(model.heads for model in MODELS)


def test_experts_are_uneven_and_some_have_no_rows():
    drawn = [request for draw in range(10) for request, _ in draw_class("experts", draw)]
    assert len(drawn) == 160 and all(each.m == sum(each.groups) > 0 for each in drawn)
    rows = [count for each in drawn for count in each.groups]
    assert min(rows) == 0 and max(rows) > 1000


def test_layers_are_fused_and_sharded_as_servers_do():
    (llama,) = (model for model in MODELS if model.name == "Llama 3.1 70B")
    assert llama.layers(8) == {
        "qkv": (1280, 8192),
        "attention out": (8192, 1024),
        "mlp in": (7168, 8192),
        "mlp out": (8192, 3584),
        "logits": (16032, 8192),
    }


def test_the_command_line_plans_named_cases_with_their_layouts(cli):
    ran = cli("stage=plan", "hw=h100", "shape=[models,models_training]", "draw=3", "out=o")
    assert len(ran.cases) == 48 + 18, ran.output
    assert [case["name"] for case in ran.cases[:16]] == [name for _, name in draw_class("small", 3)]
    layouts = [case["layout"] for case in ran.cases if "weight gradient" in case["name"]]
    assert layouts == ["tn"] * 6


def test_the_command_line_plans_batches_and_groups(cli):
    ran = cli("stage=plan", "hw=h100", "shape=[models_attention,models_experts]", "out=o")
    drawn = [request for name in ("attention", "experts") for request, _ in draw_class(name, 0)]
    assert [(case["batch"], tuple(case["groups"])) for case in ran.cases] == [
        (each.batch or 1, each.groups) for each in drawn
    ]


def test_an_unknown_class_is_named():
    with pytest.raises(UsageError, match="draw:tiny is unknown"):
        draw_class("tiny", 0)
