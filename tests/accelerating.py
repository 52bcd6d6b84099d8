"""What the tests of pipeline.accelerate share. Importing `verdicts` puts it to use."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from pipeline.api.acceleration import race, turns  # noqa: E402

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


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 51}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=2, **sizes, **options
    )
    return transformers.LlamaForCausalLM(config).eval()


def classes(model):
    return [type(each) for each in model.modules()]
