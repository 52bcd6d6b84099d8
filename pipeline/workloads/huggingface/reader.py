"""A Hugging Face config.json: the linear layers that one GPU runs in one forward pass."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import UsageError
from pipeline.problem import Request
from pipeline.problem.request import LARGEST_SIZE
from pipeline.problem.tensors import ceil_div
from pipeline.workloads.gemm import Found
from pipeline.workloads.huggingface import built_in, meta_model, modules, quantisation, serving
from pipeline.workloads.huggingface.config import (
    MOST_LAYERS,
    Config,
    MissingKey,
    load_json,
    most_layers,
)
from pipeline.workloads.huggingface.meta_model import CannotBuild, UnknownType
from pipeline.workloads.huggingface.quantisation import Format
from pipeline.workloads.huggingface.weights import Weight
from pipeline.workloads.presets import find_format, presets
from pipeline.workloads.source import BadValue, Source, open_source
from pipeline.workloads.tally import Tally

DEFAULT_TOKENS = (1, 2048)
_LOOPS = re.compile(r"(loops|_cycles|num_passes|ut_steps)$")
_INSTALL = "install transformers (pip install 'gemm-pipeline[models]')"
_TRACE = "give a profiler trace of the model"


def recognises(head: str) -> bool:
    return bool(re.match(r'\s*\{\s*["}]', head))


def in_folder(folder: Path) -> Path:
    if not (folder / "config.json").is_file():
        raise UsageError(
            f"workload={folder} is a folder with no config.json. Name a model's folder or a file."
        )
    return folder / "config.json"


def read(source: Source, tally: Tally, tokens: Sequence[int] | None, tp: int | None) -> None:
    if tokens is None:
        tokens = DEFAULT_TOKENS
        tally.note("Assumed tokens=[1,2048]: one step of decoding and one prefill.")
    tp = 1 if tp is None else tp
    if not tokens or not all(1 <= each <= LARGEST_SIZE for each in (*tokens, tp)):
        raise UsageError("tokens and tp are counts of 1 or more, such as tokens=[1,2048] tp=8")
    config = Config(*load_json(source), source)
    _check(config, source)
    weights = _weights(config, tally)
    _note_what_is_counted(config, weights, tally)
    layers = serving.layers(weights, _formats(config, weights, source.path, tally), tp, tally.note)
    add = tally.adder(Found)
    for count in dict.fromkeys(tokens):
        for layer in layers:
            # Routing is taken to be even, over as many experts as there are tokens for.
            weight = layer.weight
            routed = count * weight.experts_per_token
            active = min(weight.experts, routed)
            request = Request(
                ceil_div(routed, active),
                weight.n,
                weight.k,
                batch=weight.batch,
                layout=weight.layout,
                epilogue="bias" if weight.bias else None,
                dtype=layer.format.dtype,
                dtype_overrides=layer.format.overrides,
            )
            add(request, weight.runs * active, layer.name)


def _check(config: Config, source: Source) -> None:
    """What is wrong for any reader, said before the seconds that transformers takes to load."""
    language = config.language_model()
    if not (config.model_type or config.architecture or language.get(*built_in.HIDDEN)):
        source.line = 1
        if config.get("quantization", "quant_algo"):
            raise BadValue("this only says how a model is quantised. Name the config.json by it.")
        raise BadValue("this JSON has no traceEvents, nor a model's hidden_size or model_type")
    for keys in (built_in.HIDDEN, built_in.LAYERS):
        if isinstance(language.get(*keys), int):
            language.size(*keys)
    if (depth := most_layers(config.fields)) > MOST_LAYERS:
        raise BadValue(f"the model has {depth:,} layers, and the limit is {MOST_LAYERS:,}")


def _weights(config: Config, tally: Tally) -> list[Weight]:
    language, named = config.language_model(), f"the model_type {config.model_type!r}"
    not_built_in = f"{named} is not built in"
    if built_in.is_exact(config):
        try:
            return built_in.weights(config)
        except MissingKey:
            not_built_in = "its default is not built in"
    if built_in.has_foreign_experts(config):
        reason, remedy = f"{named} has no experts, but this config has", _TRACE
    elif not config.model_type and not config.architecture:
        reason, remedy = "the config names no model_type", "add one"
    elif not meta_model.is_installed():
        reason, remedy = not_built_in, _INSTALL
    else:
        try:
            return _built_by_transformers(config, tally)
        except UnknownType as error:
            reason, remedy = str(error), f"upgrade transformers, or {_TRACE}"
        except CannotBuild as error:
            reason, remedy = str(error), _TRACE
    if language is not config:
        with suppress(CannotBuild, MissingKey):
            weights = _language_model_alone(language, tally)
            if config.model_type or config.get("vision_config", "audio_config"):
                tally.note(f"Only the language model is read: {reason}. For the rest, {remedy}.")
            return weights
    try:
        if language.get("is_encoder_decoder"):
            raise MissingKey("an encoder-decoder model cannot be guessed")
        weights = built_in.weights(language)
    except MissingKey as error:
        raise BadValue(f"{error}, and {reason}. To read it, {remedy}.") from None
    tally.note(
        f"The shapes are a guess, as if this were a plain decoder, because {reason}. "
        f"For the true ones, {remedy}."
    )
    return weights


def _language_model_alone(language: Config, tally: Tally) -> list[Weight]:
    if built_in.is_exact(language):
        return built_in.weights(language)
    if not meta_model.is_installed():
        raise CannotBuild
    return _built_by_transformers(language, tally)


def _built_by_transformers(config: Config, tally: Tally) -> list[Weight]:
    model = meta_model.build(config)
    weights, built = modules.weights(model, tally.left_out), type(model).__name__
    if config.architecture not in ("", built):
        tally.note(
            f"The layers are those of {built}, as transformers has no {config.architecture}."
        )
    return weights


def _note_what_is_counted(config: Config, weights: list[Weight], tally: Tally) -> None:
    tally.note("Only linear layers are listed: attention's own products depend on the context.")
    if any(weight.experts > 1 for weight in weights):
        tally.note("Each expert gets its mean share of the tokens, and is split over the tp GPUs.")
    if towers := sorted({weight.tower for weight in weights} - {"", "decoder"}):
        tally.note(
            f"Layers named {', '.join(f'{each}.*' for each in towers)} get M from tokens= too, "
            "though they see another number of rows and do not run at every step."
        )
    for key, value in config.language_model().fields.items():
        if _LOOPS.search(key) and isinstance(value, int) and value > 1:
            tally.note(f"{key[:60]}={value} runs some layers again, and `calls` counts them once.")
    if config.language_model().get("num_nextn_predict_layers", "mtp_num_hidden_layers"):
        tally.note("The layers that draft tokens for speculative decoding are left out.")


def _formats(config: Config, weights: list[Weight], path: Path, tally: Tally) -> list[Format]:
    def setting(*keys: str) -> Any:
        return config.language_model().get(*keys) or config.get(*keys)

    stated = setting("torch_dtype", "dtype")
    plain = find_format(str(stated))
    if stated and plain not in presets():
        tally.note(f"The dtype {str(stated)[:40]!r} is unknown, so the command line's is used.")
        plain = None
    scheme = setting("quantization_config", "compression_config", "quantization")
    scheme = (scheme if isinstance(scheme, dict) else {}) | _modelopt_file(path, tally)
    if not scheme:
        return [Format(plain)] * len(weights)
    return quantisation.formats(
        weights, scheme, plain, setting("expert_dtype") == "fp4", tally.note
    )


def _modelopt_file(config_path: Path, tally: Tally) -> dict[str, Any]:
    """hf_quant_config.json beside config.json, or the same with one prefix on both names."""
    prefixes = config_path.name.rpartition("config.json")[0], ""
    paths = (config_path.with_name(f"{prefix}hf_quant_config.json") for prefix in prefixes)
    if not (path := next(filter(Path.is_file, paths), None)):
        return {}
    with open_source(path) as source:
        try:
            fields, _ = load_json(source)
        except BadValue as error:
            raise source.error(str(error)) from None
    scheme = fields.get("quantization", fields)
    if not isinstance(scheme, dict) or not scheme.get("quant_algo"):  # only the KV cache is
        return {}
    tally.note(f"The quantisation is read from {path.name}.")
    return scheme
