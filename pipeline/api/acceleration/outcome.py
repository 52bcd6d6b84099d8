"""What a step gave, and how far two such results lie apart."""

import dataclasses
import math

import torch
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Outcome:
    outputs: list[Tensor]
    gradients: list[Tensor]
    # Where the outputs hold tokens: the integers that went into each call of the model, and the
    # floats that came out.
    calls: list[tuple[list[Tensor], list[Tensor]]]


def difference(before: Outcome, after: Outcome) -> float:
    """The largest relative error of an output, or of all the gradients taken together.

    Together, because some gradients are zero but for rounding, such as that of a key's bias.
    """
    if before.calls and relative_error(before.outputs, after.outputs) == math.inf:
        return _difference_until_tokens_part(before, after)
    if (len(before.outputs), len(before.gradients)) != (len(after.outputs), len(after.gradients)):
        return math.inf
    errors = [
        relative_error([old], [new]) for old, new in zip(before.outputs, after.outputs, strict=True)
    ]
    return max([*errors, relative_error(before.gradients, after.gradients)])


def _difference_until_tokens_part(before: Outcome, after: Outcome) -> float:
    """Rounding decides between two nearly equal logits, and what follows is then another text."""
    errors = []
    for (old_inputs, old), (new_inputs, new) in zip(before.calls, after.calls, strict=False):
        if len(old) != len(new) or len(old_inputs) != len(new_inputs):
            return math.inf
        if relative_error(old_inputs, new_inputs):
            break
        errors.append(relative_error(old, new))
    return max(errors, default=math.inf)


@torch.no_grad()
def relative_error(expected: list[Tensor], actual: list[Tensor]) -> float:
    """In the 2-norm. Infinite unless integers, infinities and NaNs are the same in both."""
    error = size = 0.0
    for old, new in zip(expected, actual, strict=True):
        if old.is_sparse:
            old, new = old.to_dense(), new.to_dense()
        if old.shape != new.shape or not (old.is_floating_point() or torch.equal(old, new)):
            return math.inf
        if not old.is_floating_point():
            continue
        if not (old.isfinite().all() and new.isfinite().all()):
            finite = old.isfinite() & new.isfinite()
            if not old[~finite].isclose(new[~finite], equal_nan=True).all():
                return math.inf
            old, new = old[finite], new[finite]
        error = math.hypot(error, torch.linalg.vector_norm(new - old, dtype=torch.float64))
        size = math.hypot(size, torch.linalg.vector_norm(old, dtype=torch.float64))
    return error / size if size else math.inf if error else 0.0


def allowed_error(dtype: torch.dtype) -> float:
    """Half of the type's digits: rounding errors grow from layer to layer."""
    return math.sqrt(torch.finfo(dtype).eps)
