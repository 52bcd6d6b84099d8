"""`shape=models`."""

import pytest

from pipeline.errors import UsageError
from pipeline.workloads.drawn import CLASSES, MODELS, draw_class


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


def test_an_unknown_class_is_named():
    with pytest.raises(UsageError, match="draw:tiny is unknown"):
        draw_class("tiny", 0)
