"""What is planned for a layer with quantised weights: its own dtype, or else a stand-in."""

from dataclasses import dataclass

from pipeline.problem.request import GROUP_MULTIPLE, Overrides

WEIGHT_ONLY = ("w4a16", "w4a16_zp", "w8a16", "fp8_a16", "mxfp4_a16", "nvfp4_a16")


@dataclass(frozen=True)
class Planned:
    dtype: str | None  # None leaves it to the command line
    overrides: Overrides = ()
    note: str = ""


def planned_for(scheme: str, activations: str | None) -> Planned:
    """Every reader asks here. `scheme` is a dtype, or the words for something that has none.

    Integer weights may be followed by their group's size or `row`, and by `reordered`.
    """
    dtype, *details = scheme.split()
    if dtype == "w8a8":
        return Planned(dtype, (("d", "fp16"),) if activations == "fp16" else ())
    if dtype not in WEIGHT_ONLY:
        note = f"there is no dtype for {scheme}, so both operands have the activations' type"
        return Planned(activations, note=note)
    overrides: dict[str, str | int] = {"a": "fp16", "d": "fp16"} if activations == "fp16" else {}
    notes = ["fp32 activations are planned as bf16"] if activations == "fp32" else []
    for word in details:
        if word == "reordered":
            overrides["reordered"] = True
        elif word == "row" or (word.isdecimal() and int(word) % GROUP_MULTIPLE == 0):
            overrides["group"] = word if word == "row" else int(word)
        else:
            notes.append(f"groups of {word} weights are planned as groups of 128")
    if overrides.get("group") == 128:
        del overrides["group"]
    return Planned(dtype, tuple(sorted(overrides.items())), "; ".join(notes))
