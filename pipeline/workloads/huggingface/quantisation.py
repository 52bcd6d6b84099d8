"""The dtype of each weight, from a quantization_config or ModelOpt's hf_quant_config.json."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pipeline.problem.request import Overrides
from pipeline.workloads.huggingface.patterns import Names
from pipeline.workloads.huggingface.weights import Weight
from pipeline.workloads.stand_ins import planned_for

Fields = dict[str, Any]
_EXCLUSIONS = (
    *("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude"),
    *("llm_int8_skip_modules", "excluded_layers"),
)
# ModelOpt's quant_algo, and the quant_methods that say everything.
_SCHEMES = {
    "fp8": "fp8",
    "fp8_per_channel_per_token": "fp8 row row",
    "fbgemm_fp8": "fp8 row row",
    "fp8_pb_wo": "fp8_block",
    "fp8_block_scales": "fp8_block",
    "mxfp8": "mxfp8",
    "mxfp4": "mxfp4_a16",
    "nvfp4": "nvfp4",
    "nvfp4_awq": "nvfp4",
    "w4a16_nvfp4": "nvfp4_a16",
    "w4a16_awq": "w4a16",
    "w4a16": "w4a16",
    "w8a16": "w8a16",
    "eetq": "w8a16 row",
    "int8": "w8a8",
    "w8a8_int8": "w8a8",
    "w8a8_sq_per_channel": "w8a8",
}
_DTYPES = ("fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4")
_SCALINGS = {"tensor": "tensor", "channel": "row", "token": "row"}


@dataclass(frozen=True)
class Format:
    dtype: str | None  # None leaves it to the command line
    overrides: Overrides = ()


def formats(
    weights: list[Weight],
    config: Fields,
    plain: str | None,
    experts_are_fp4: bool,
    note: Callable[[str], None],
) -> list[Format]:
    names = Names(weights, note)
    allowed = {at for at, weight in enumerate(weights) if not _stays_wide(weight)}
    usual = {at for at in allowed if weights[at].part != "lm_head"}  # unless it is named
    schemes: dict[int, str] = {}
    for scheme, targets in _rules(config):
        schemes |= dict.fromkeys(
            usual if targets is None else names.find(targets) & allowed, scheme
        )
    if experts_are_fp4 and not config.get("quantized_layers"):
        schemes |= {at: "mxfp4_a16" for at in schemes if weights[at].experts > 1}
    for at in names.find(_exclusions(config)):
        schemes.pop(at, None)
    if config.get("quantized_layers") and config.get("quant_method") == "fp8":
        # ModelOpt went over some layers of a checkpoint that was already in fp8.
        schemes = dict.fromkeys(usual, _scheme(config | {"quant_algo": None})) | schemes
    if names.unmatched:
        note(
            f"The quantisation lists names that match no layer ({len(names.unmatched):,}, such as "
            f"{names.unmatched[0][:80]!r}), so some layers' dtypes may be wrong."
        )
    planned = {scheme: _format(scheme, plain, note) for scheme in dict.fromkeys(schemes.values())}
    return [planned[schemes[at]] if at in schemes else Format(plain) for at in range(len(weights))]


def _stays_wide(weight: Weight) -> bool:
    """Servers never quantise the layers that choose experts or tokens."""
    return weight.part == "router" or weight.path.endswith(("shared_expert_gate", "weights_proj"))


def _format(scheme: str, plain: str | None, note: Callable[[str], None]) -> Format:
    """A scheme is a dtype and perhaps the scales of A and B, or else what `planned_for` takes."""
    dtype, *scales = scheme.split()
    if dtype in _DTYPES and len(scales) in (0, 2):
        note(f"Quantised layers run as {dtype}, activations included.")
        overrides = zip(("scale_a", "scale_b"), scales, strict=False)
        return Format(dtype, tuple(each for each in overrides if each[1] != "tensor"))
    planned = planned_for(scheme, plain)
    if planned.note:
        note(f"{planned.note[0].upper()}{planned.note[1:]}.")
    return Format(planned.dtype, planned.overrides)


def _rules(config: Fields) -> Iterator[tuple[str, list[str] | None]]:
    """Each scheme with the names that it is for, or None for all. Later ones win."""
    if layers := _mapping(config.get("quantized_layers")):
        targets = defaultdict(list)
        for name, each in layers.items():
            targets[_scheme(_mapping(each))].append(name)
        yield from targets.items()
    elif (groups := _mapping(config.get("config_groups"))) and not _is_modelopts(config):
        rules = [(_group_scheme(_mapping(each)), _targets(each)) for each in groups.values()]
        yield from sorted(rules, key=lambda rule: rule[1] is not None)
    elif everywhere := _mapping(config.get("global_quant_config")):
        yield _quark_scheme(everywhere), None
        for name, each in _mapping(config.get("layer_quant_config")).items():
            yield _quark_scheme(_mapping(each)), [name]
    else:
        blocks = config.get("modules_in_block_to_quantize")
        named = (
            [name for block in blocks for name in _texts(block)] if isinstance(blocks, list) else []
        )
        yield _scheme(config), named or None


def _is_modelopts(config: Fields) -> bool:
    """Its groups leave out the scales, which quant_algo gives."""
    return str(config.get("quant_algo")).lower() in _SCHEMES


def _targets(group: Any) -> list[str] | None:
    targets = _texts(_mapping(group).get("targets"))
    return None if not targets or "Linear" in targets else targets


def _exclusions(config: Fields) -> list[str]:
    listed = [name for key in _EXCLUSIONS for name in _texts(config.get(key))]
    by_gptq = [f"re:{key[2:]}" for key in _mapping(config.get("dynamic")) if key.startswith("-:")]
    wide = _mapping(config.get("extra_config")).items()  # AutoRound's
    return listed + by_gptq + [name for name, each in wide if _mapping(each).get("bits") == 16]


def _scheme(config: Fields) -> str:
    method = str(config.get("quant_algo") or config.get("quant_method") or "").lower()[:40]
    if method == "compressed-tensors":  # with no groups, its format is all there is
        method = str(config.get("format")).removesuffix("-quantized").removesuffix("-pack")[:40]
        method = {"float": "fp8", "int": "int8"}.get(method, method)
    bits = config.get("bits") or config.get("w_bit")
    if block := config.get("weight_block_size") if method == "fp8" else None:
        if block == [128, 128]:
            return "fp8_block"
        return "mxfp8" if block == [1, 32] else f"the fp8 blocks {str(block)[:20]}"
    if method == "bitsandbytes":
        return "w8a8" if config.get("load_in_8bit") else "bitsandbytes' 4-bit floats"
    if method in _SCHEMES or bits not in (4, 8):
        return _SCHEMES.get(method, f"the quantisation {method!r}")
    has_zeros = config.get("zero_point") or config.get("sym") is False
    name = "w4a16_zp" if bits == 4 and has_zeros else f"w{bits:.0f}a16"
    size = config.get("group_size", config.get("q_group_size", 128))
    return _with_groups(name, size, config.get("desc_act") is True)


def _with_groups(dtype: str, size: Any, reordered: bool) -> str:
    group = "row" if size in (None, 0, -1) else "".join(str(size).split())[:20]
    return f"{dtype} {group}" + (" reordered" if reordered else "")


def _group_scheme(group: Fields) -> str:
    """A group of compressed-tensors."""
    weights, inputs = _mapping(group.get("weights")), _mapping(group.get("input_activations"))
    kind, size = _number_kind(weights), weights.get("group_size")
    if not inputs:
        integer = "w4a16" if weights.get("symmetric", True) else "w4a16_zp"
        four_bit = "mxfp4_a16" if size == 32 else "nvfp4_a16"
        if kind in ("int4", "int8"):
            reordered = weights.get("actorder") in (True, "group", "dynamic")
            return _with_groups(integer if kind == "int4" else "w8a16", size, reordered)
        return {"float8": "fp8_a16", "float4": four_bit}.get(kind, f"weights in {kind}")
    if (input_kind := _number_kind(inputs)) != kind:
        return f"weights in {kind} with activations in {input_kind}"
    if kind == "float4":
        return "mxfp4" if size == 32 else "nvfp4"
    if kind != "float8":
        return "w8a8" if kind == "int8" else f"weights and activations in {kind}"
    if size == 32 or weights.get("block_structure") in ([128, 128], "128x128"):
        return "mxfp8" if size == 32 else "fp8_block"
    scales = [_SCALINGS.get(str(each.get("strategy") or "tensor")) for each in (inputs, weights)]
    return f"fp8 {scales[0]} {scales[1]}" if all(scales) else "the scales of this fp8 checkpoint"


def _number_kind(tensor: Fields) -> str:
    """Such as float8 or int4."""
    return f"{tensor.get('type', 'int')}{tensor.get('num_bits')}".removesuffix(".0")[:40]


def _quark_scheme(config: Fields) -> str:
    """AMD's Quark says what a group of compressed-tensors does, in other words."""

    def tensor(key: str) -> Fields:
        fields = _mapping(config.get(key))
        dtype = str(fields.get("dtype"))
        return fields and {
            "type": "float" if dtype.startswith("fp") else "int",
            "num_bits": 4 if dtype.endswith(("fp4", "int4")) else 8 if "8" in dtype else dtype,
            "strategy": str(fields.get("qscheme")).removeprefix("per_"),
            "group_size": fields.get("group_size"),
            "block_structure": fields.get("block_size"),
        }

    return _group_scheme(
        {"weights": tensor("weight"), "input_activations": tensor("input_tensors")}
    )


def _mapping(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _texts(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else []
