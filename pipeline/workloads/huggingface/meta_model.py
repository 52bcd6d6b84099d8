"""Has transformers build a model on PyTorch's meta device, where weights take no memory.

Only classes that ship with transformers are used. A repository's own code is never run, and
nothing is downloaded.
"""

import logging
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pipeline.workloads.huggingface.config import Config

# Which head a config gets if it names no class.
_AUTO_CLASSES = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_MAPPING",
)
# These could name code or kernels on the Hub, and none changes a shape.
_IGNORED = ("auto_map", "quantization_config", "compression_config", "dtype", "torch_dtype")


class CannotBuild(Exception):
    """Its text is the reason, as a clause."""


class UnknownType(CannotBuild):
    pass


def is_installed() -> bool:
    try:
        with _quiet_and_offline():
            import torch  # noqa: F401
            import transformers  # noqa: F401
    except ImportError:
        return False
    return True


def build(config: Config) -> Any:
    try:
        with _quiet_and_offline():
            import torch

            model_class, settings = _class_and_settings(config)
            with torch.device("meta"):
                return model_class._from_config(settings, attn_implementation="eager")
    except CannotBuild:
        raise
    except Exception as error:  # a model's constructor can raise anything on an odd config
        text = textwrap.shorten(str(error), 200, placeholder=" …")
        raise CannotBuild(f"transformers could not build it ({text})") from error


def _class_and_settings(config: Config) -> tuple[Any, Any]:
    import transformers

    named: Any = getattr(transformers, config.architecture, None) if config.architecture else None
    if transformers.PreTrainedModel not in getattr(named, "__mro__", ()):
        named = None
    if config.model_type in transformers.CONFIG_MAPPING:
        settings_class = transformers.CONFIG_MAPPING[config.model_type]
    elif named:  # a model that borrows another's class
        settings_class = named.config_class
    else:
        version = transformers.__version__
        raise UnknownType(f"transformers {version} lacks the model_type {config.model_type!r}")
    fields = _for_building(config.fields) | {"model_type": settings_class.model_type}
    settings = settings_class.from_dict(fields)
    if named and named.config_class is settings_class:
        return named, settings
    is_encoder = settings_class in transformers.MODEL_FOR_MASKED_LM_MAPPING and not (
        settings.is_encoder_decoder or getattr(settings, "is_decoder", False)
    )
    for name in _AUTO_CLASSES[-1:] if is_encoder else _AUTO_CLASSES:
        if settings_class in (classes := getattr(transformers, name)):
            found = classes[settings_class]
            return found[0] if isinstance(found, tuple) else found, settings
    return _class_for_part(settings_class), settings


def _class_for_part(settings_class: Any) -> Any:
    """A tower or text model that is only ever built inside a larger one."""
    import transformers

    for ending in ("ForCausalLM", "Model", ""):
        found = getattr(transformers, settings_class.__name__.removesuffix("Config") + ending, None)
        if getattr(found, "config_class", None) is settings_class:
            return found
    raise CannotBuild("transformers has no model for this part of a config")


def _for_building(value: Any) -> Any:
    """A copy without what could name code, and with the infinities that transformers wraps."""
    if isinstance(value, list):
        return [_for_building(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {
        key: _for_building(each)
        for key, each in value.items()
        if key not in _IGNORED and "_implementation" not in key and "remote_code" not in key
    }


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some configs look up a backbone by name, and warnings about generating do not apply."""
    from huggingface_hub import constants

    was_offline, was_disabled = constants.HF_HUB_OFFLINE, logging.root.manager.disable
    constants.HF_HUB_OFFLINE = True
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline
        logging.disable(was_disabled)
