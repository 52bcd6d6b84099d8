"""A quantised layer's own codes, and what every format's reader shares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.numerics.input_set import sides
from pipeline.numerics.reference import decoded
from pipeline.numerics.user_inputs import user_set
from pipeline.problem import Case, Dtype, Request, make_problem

Config = dict[str, Any]
FLOATS = "F16 BF16 F32"


@dataclass(frozen=True)
class StoredWeight:
    dtype: Dtype
    arrays: dict[str, np.ndarray]  # as `inputs=` takes them, so b is [K,N]
    input_factors: np.ndarray | None = None  # [K]: the activations are multiplied by these first

    def values(self) -> np.ndarray:
        """[N,K]: the weights of a plain layer that does the same."""
        k, n = self.arrays["b"].shape
        case = Case(make_problem(Request(1, n, k), self.dtype))
        inputs = user_set(case, self.arrays | {"a": np.zeros((1, k))}, with_error=False)
        values = decoded(inputs, sides(case.problem)[1], 0, slice(0, n))
        return values if self.input_factors is None else values * self.input_factors


@dataclass(frozen=True)
class StoredLayer:
    parameter: str  # its name in a model that is not quantised
    tensors: list[str]  # those that take its place
    read: Callable[[int], StoredWeight]  # of one expert, or of 0
    experts: int = 0  # 0 for a plain matrix


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """Along the last axis, lowest bits first."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return codes
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


def values_of(fields: Any, key: str) -> list[Any]:
    """At any depth, because a config may give some layers settings of their own."""
    if isinstance(fields, list):
        return [value for each in fields for value in values_of(each, key)]
    if not isinstance(fields, dict):
        return []
    return ([fields[key]] if key in fields else []) + values_of(list(fields.values()), key)


def rounds_activations(config: Config, kind: str, bits: int) -> bool | None:
    """Whether layers with such weights do so. None unless compressed-tensors' groups say."""
    groups = config.get("config_groups")
    found = [
        values_of(group.get("input_activations"), "num_bits") == [bits]
        for group in (groups.values() if isinstance(groups, dict) else [])
        if isinstance(group, dict) and values_of(group.get("weights"), "num_bits") == [bits]
        if values_of(group["weights"], "type") in ([kind], [])
    ]
    return any(found) if found else None
