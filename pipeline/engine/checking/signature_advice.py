"""Whether a plain C function may have been called with its arguments in the wrong order."""

from dataclasses import dataclass

from pipeline.backends.loading import BuiltBackend
from pipeline.backends.plain_function import meant_function, read_prototypes
from pipeline.backends.user_code.signature import parse_signature


@dataclass(frozen=True)
class SignatureDoubt:
    advice: str
    is_seen_in_source: bool = False
    would_crash: bool = False


def signature_doubt(built: BuiltBackend) -> SignatureDoubt | None:
    """None for a kernel that is no plain function."""
    target = built.target
    if not (target.file and built.library) or b"gemm_launch\0" in built.library.read_bytes():
        return None
    arguments, prototypes = parse_signature(target.signature), read_prototypes(target)
    prototype = prototypes.get(meant_function(target, prototypes))
    called = f"it is called with ({', '.join(each.word for each in arguments)})"
    would_crash = bool(prototype and prototype.would_crash(arguments))
    if prototype and (words := prototype.words):
        spelt = parse_signature(words)
        if [each.word for each in spelt] != [each.word for each in arguments[: len(spelt)]]:
            value = words[0] if words == ["cblas"] else f"[{','.join(words)}]"
            advice = f"Its signature looks different: {called}. Try 'signature={value}'."
            return SignatureDoubt(advice, True, would_crash)
    if arguments == parse_signature(["cblas"]) and not would_crash:
        return SignatureDoubt("Where beta is 0, BLAS must not read C, and ours holds NaN.")
    advice = (
        f"The signature may be the cause: {called}. Give its own order with signature=, such as "
        "'signature=[m,n,k,a,b,d]'."
    )
    return SignatureDoubt(advice, would_crash, would_crash)
