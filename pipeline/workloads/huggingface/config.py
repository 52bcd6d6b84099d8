"""A model's config.json, with errors that name the key and its line."""

import json
import re
from typing import Any

from pipeline.workloads.source import BadValue, Source, whole

LARGEST_CONFIG = 2**24
MOST_LAYERS = 10_000
_DEPTH = re.compile(r"(layers|n_layer|depth|blocks)$")
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")


class MissingKey(BadValue):
    pass


def load_json(source: Source) -> tuple[dict[str, Any], str]:
    text = source.read(LARGEST_CONFIG + 1)
    if len(text) > LARGEST_CONFIG:
        raise BadValue("this JSON has no traceEvents, and passes a config's limit of 16 MiB")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        source.line = getattr(error, "lineno", 1)
        raise BadValue("the JSON is cut off or is wrong here. Download it again.") from None
    if not isinstance(fields, dict):
        raise BadValue("this JSON must be an object with keys")
    return fields, text


def most_layers(fields: dict[str, Any]) -> int:
    """In any part of the model. Each layer becomes objects in memory, even on the meta device."""
    counts = (
        most_layers(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if isinstance(value, dict) or _DEPTH.search(key)
    )
    return max((count for count in counts if isinstance(count, int)), default=0)


class Config:
    def __init__(self, fields: dict[str, Any], text: str, source: Source) -> None:
        self.fields, self._text, self._source = fields, text, source
        self.model_type = str(self.get("model_type") or "")[:60]
        architectures = self.get("architectures")
        is_listed = isinstance(architectures, list) and architectures
        self.architecture = str(architectures[0])[:80] if is_listed else ""

    def language_model(self) -> "Config":
        """The part of a multimodal model that reads text, or else the whole."""
        key = next((key for key in _LANGUAGE_MODEL if isinstance(self.get(key), dict)), None)
        return Config(self.fields[key], self._text, self._source) if key else self

    def with_fields(self, fields: dict[str, Any]) -> "Config":
        return Config(fields, self._text, self._source)

    def get(self, *spellings: str) -> Any:
        key = self._key(spellings)
        return key and self.fields[key]

    def size(self, *spellings: str, default: int | None = None) -> int:
        key = self._key(spellings)
        if key is None:
            if default is None:
                raise MissingKey(f"the config has no {spellings[0]}")
            return default
        try:
            value = self.fields[key]
            size = whole(key, int(value) if isinstance(value, float) and value % 1 == 0 else value)
            if size == 0 and default != 0:
                raise BadValue(f"{key} is 0, but must be 1 or more")
        except BadValue:
            self._source.line = self._text.count("\n", 0, self._text.find(f'"{key}"')) + 1
            raise
        return size

    def _key(self, spellings: tuple[str, ...]) -> str | None:
        return next((key for key in spellings if self.fields.get(key) is not None), None)
