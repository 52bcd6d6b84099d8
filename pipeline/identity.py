"""Stable names for records. A field added later must not rename what is already stored."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import field, fields, is_dataclass
from typing import Any


def short_hash(value: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def added(default: Callable[[], Any]) -> Any:
    """A field that the first release lacked. It counts only where it differs from `default()`."""
    return field(default_factory=default, metadata={"added": True})


def incidental(default: Callable[[], Any]) -> Any:
    """A field that is no part of what is measured, and never counts."""
    return field(default_factory=default, compare=False)


def identity(record: Any) -> Any:
    """As `asdict`, with only the fields that count."""
    if isinstance(record, dict):
        return {key: identity(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return [identity(each) for each in record]
    if not is_dataclass(record):
        return record
    return {
        each.name: identity(value)
        for each in fields(record)
        if each.compare
        for value in [getattr(record, each.name)]
        if not (
            each.metadata and callable(each.default_factory) and value == each.default_factory()
        )
    }
