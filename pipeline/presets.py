"""The files of conf/, read without Hydra."""

import copy
import functools
from typing import Any, Protocol

import yaml

from pipeline import CONF
from pipeline.errors import UsageError


class Presets(Protocol):
    """The files of each group, such as dtype/bf16.yaml."""

    def choices(self, group: str) -> list[str]: ...

    def group_file(self, group: str, name: str) -> Any:
        """One file of a group, with whatever it inherits."""


class BuiltInPresets:
    def choices(self, group: str) -> list[str]:
        return sorted(path.stem for path in CONF.glob(f"{group}/*.yaml"))

    def group_file(self, group: str, name: str) -> Any:
        if name not in (choices := self.choices(group)):
            raise UsageError(f"{group}={name} is unknown. Choose from {', '.join(choices)}.")
        own = read_preset(f"{group}/{name}")
        fields: dict[str, Any] = {}
        for parent in own.pop("defaults", []):
            if parent != "_self_":
                fields = merged(fields, self.group_file(group, parent))
        return merged(fields, own)


def read_preset(name: str) -> dict[str, Any]:
    """A copy that the caller may change."""
    return copy.deepcopy(_parsed(name))


@functools.cache
def _parsed(name: str) -> Any:
    return yaml.safe_load((CONF / f"{name}.yaml").read_bytes())


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """As Hydra does it: mappings are merged, and anything else is replaced."""
    both = dict(under)
    for key, value in over.items():
        is_nested = isinstance(value, dict) and isinstance(under.get(key), dict)
        both[key] = merged(under[key], value) if is_nested else value
    return both
