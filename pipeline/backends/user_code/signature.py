"""The order of a plain C function's arguments: as `signature=` gives it, and as its source does."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

AS_LINEAR = "linear"  # for a Python function that takes B as [N,K], as F.linear does
USUAL = ("a", "b", "d", "m", "n", "k", "stream")
CBLAS = (
    *("order", "trans_a", "trans_b", "m", "n", "k", "alpha"),
    *("a", "lda", "b", "ldb", "beta", "d", "ldd"),
)
SCALES = ("scale_a", "scale_b", "tensor_scale_a", "tensor_scale_b", "zero_b", "scale_index")
WORDS = (*USUAL, "lda", "ldb", "ldd", "alpha", "beta", "group", *SCALES)
POINTERS = ("a", "b", "d", "stream", *SCALES)
SCALARS = ("alpha", "beta")
SCALAR_TYPES = ("float", "double", "int")
ALIASES = {"c": "d", "out": "d", "ldc": "ldd"}

_DEFINITION = re.compile(
    r"\b(static\s+(?:inline\s+)?|__global__\s+|__device__\s+)?"
    r"(\w+)\s+(\w+)\s*\(([^()]*)\)[\s\w]*\{"
)


@dataclass(frozen=True)
class Argument:
    word: str
    c_type: str = ""  # of alpha or beta, where it is known


def parse_signature(words: Sequence[str]) -> list[Argument]:
    """No words give the usual order. Raises ValueError."""
    words = [word.lower() for text in words for word in text.replace(",", " ").split()]
    if words == ["cblas"] or not words:
        return [Argument(word) for word in (CBLAS if words else USUAL)]
    arguments: list[Argument] = []
    for text in words:
        word, _, c_type = text.partition(":")
        word = ALIASES.get(word, word)
        if word not in WORDS or (c_type and not (word in SCALARS and c_type in SCALAR_TYPES)):
            raise ValueError(
                f"{text} is unknown. List the arguments in order, from {', '.join(WORDS)}, or "
                "write just cblas or linear. alpha and beta may carry a type, as in alpha:double"
            )
        if word in (each.word for each in arguments):
            raise ValueError(f"{word} is listed twice")
        arguments.append(Argument(word, c_type))
    if missing := [word for word in "abd" if word not in (each.word for each in arguments)]:
        raise ValueError(f"it lacks {' and '.join(missing)}")
    return arguments


@dataclass(frozen=True)
class Prototype:
    """A function's definition, as far as its text tells. It never chooses the order of a call."""

    result: str
    parameters: list[str]

    @classmethod
    def all_in(cls, source: str) -> dict[str, "Prototype"]:
        """By name, leaving out those that are static or run on a GPU."""
        code = re.sub(r"/\*.*?(?:\*/|$)|//[^\n]*", " ", source, flags=re.DOTALL)
        return {
            name: cls(result, [each.strip() for each in parameters.split(",")])
            for before, result, name, parameters in _DEFINITION.findall(code)
            if not before and parameters.count(",") >= 2 and name not in ("if", "for", "while")
        }

    @property
    def returns_status(self) -> bool:
        return self.result in ("int", "int32_t", "cudaError_t", "hipError_t")

    @property
    def words(self) -> list[str] | None:
        """The signature that its parameters' names spell, if they spell one."""
        names = [name for each in self.parameters for name in re.findall(r"(\w+)\W*$", each)]
        if len(names) == len(CBLAS) and "trans" in names[1].lower():
            return ["cblas"]
        try:
            return [each.word for each in parse_signature(names)] if names else None
        except ValueError:
            return None

    def scalar_type(self, position: int) -> str:
        words = self.parameters[position].split() if position < len(self.parameters) else []
        return next((word for word in words if word in SCALAR_TYPES), "")

    def would_crash(self, arguments: Sequence[Argument]) -> bool:
        """Whether a pointer would get a size, or a parameter nothing at all."""
        return len(self.parameters) > len(arguments) or any(
            re.search(r"[*\[]", parameter) and argument.word not in POINTERS
            for parameter, argument in zip(self.parameters, arguments, strict=False)
        )
