"""Finds the weights that a quantisation config means by a name, a glob or a regular expression."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable

from pipeline.workloads.huggingface.weights import Weight
from pipeline.workloads.source import BadValue

# A checkpoint and transformers may have different words for one module.
_ROOT = re.compile(r"^\^?((model|language_model|backbone|transformer)\\?\.)+")
_SYNONYMS = {
    "mlp": "block_sparse_moe feed_forward ffn moe",
    "self_attn": "attn attention self_attention",
    "shared_experts": "shared_expert share_expert",
    "qkv_proj": "q_proj k_proj v_proj c_attn query_key_value",
    "gate_up_proj": "gate_proj up_proj w1 w3 c_fc",
    "down_proj": "w2",
    "gate": "router",
    "lm_head": "head",
    "layers": "h",
}
_USUAL_WORDS = {word: usual for usual, words in _SYNONYMS.items() for word in words.split()}
_EXPERT = re.compile(r"(?<=experts\.)\d+\b")
_IS_REGEX = re.compile(r"^(re:|\.\*)|[\\^$(|+]")
# Names that are often listed, and are no linear layer of the model's forward pass.
_HARMLESS = re.compile(r"norm|emb|bias|conv|mtp|head|router|gate\W*$|A_log|\.D$|eh_proj", re.I)


class Names:
    def __init__(self, weights: list[Weight], note: Callable[[str], None]) -> None:
        self._weights, self._note = weights, note
        self._own = _Index([_spellings(weight) for weight in weights])
        self._usual = _Index([[_usual(name) for name in _spellings(each)] for each in weights])
        self.unmatched: list[str] = []
        numbers = [int(each) for w in weights for each in re.findall(r"layers\.(\d+)", w.path)]
        self._last_layer = max(numbers, default=0)

    def find(self, patterns: list[str]) -> set[int]:
        """The places of the weights that any pattern means."""
        # All the experts of a layer are one weight here, so patterns for single ones are merged.
        named_experts: defaultdict[str, set[str]] = defaultdict(set)
        for pattern in patterns:
            named_experts[_EXPERT.sub("0", pattern)].update(_EXPERT.findall(pattern))
        found = set()
        for pattern, experts in named_experts.items():
            for at in self._find(pattern.removesuffix(".weight")):
                count = self._weights[at].experts
                if 0 < len(experts) < count:
                    self._note("A layer's experts are quantised unalike. All follow the majority.")
                if not experts or 2 * len(experts) > count:
                    found.add(at)
        return found

    def _find(self, pattern: str) -> set[int]:
        is_regex = bool(_IS_REGEX.search(pattern))
        text = pattern.removeprefix("re:")
        found = self._own.find(text, is_regex, anchored=False) or self._usual.find(
            _usual(text), is_regex, anchored=bool(_ROOT.match(text))
        )
        layer = re.search(r"layers\\?\.(\d+)", text)
        is_past_the_end = layer and int(layer[1][:9]) > self._last_layer  # a draft layer
        if not (found or is_past_the_end or _HARMLESS.search(text)):
            self.unmatched.append(pattern)
        return found


class _Index:
    def __init__(self, spellings: list[list[str]]) -> None:
        self._names = [(at, name) for at, names in enumerate(spellings) for name in names]
        self._by_steps: defaultdict[str, set[int]] = defaultdict(set)
        for at, name in self._names:
            steps = ["^", *name.split(".")]
            for first in range(len(steps)):
                for last in range(first, len(steps)):
                    self._by_steps[".".join(steps[first : last + 1])].add(at)

    def find(self, pattern: str, is_regex: bool, anchored: bool) -> set[int]:
        """A module stands for all that it holds, and a plain name may be any part of a path."""
        if not is_regex and not re.search(r"[*?\[]", pattern):
            return self._by_steps.get(("^." if anchored else "") + pattern.strip("."), set())
        if not is_regex:
            pattern = "|".join(fnmatch.translate(each) for each in (pattern, f"{pattern}.*"))
        try:
            matches = re.compile(pattern).match
        except re.error as error:
            raise BadValue(f"the quantisation pattern {pattern[:80]!r} is wrong: {error}") from None
        return {at for at, name in self._names if matches(name)}


def _spellings(weight: Weight) -> list[str]:
    """A checkpoint has a module for each expert, and gate and up apart."""
    parent, _, leaf = weight.path.rpartition(".")
    if weight.experts == 1:
        return [weight.path]
    leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    return [weight.path, *(f"{parent}.0.{each}" for each in leaves)]


def _usual(name: str) -> str:
    return re.sub(r"\w+", lambda word: _USUAL_WORDS.get(word[0], word[0]), _ROOT.sub("", name))
