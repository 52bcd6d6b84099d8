"""Changing signs in the inputs, so that no launch of a user's kernel meets inputs it has seen.

A stored result is then of no use. Usually the same columns of A and rows of B are negated, which
changes no product. Prepared weights cannot be changed, and quantised integers lack some negatives,
so there only A is, and the product with it.
"""

import random
from dataclasses import dataclass, field, replace
from functools import partial

from pipeline.devices.base import Step
from pipeline.engine.execution.buffers import Buffers
from pipeline.engine.execution.contender import Contender
from pipeline.numerics.exact_sets import TWIN_SETS
from pipeline.numerics.input_set import InputSet
from pipeline.numerics.storage import Stored, negate_columns
from pipeline.problem import Role, Tensor

_MASKS = random.Random(0)
_PLAIN_SETS = ("signs", *TWIN_SETS)  # the twins must differ from `signs` in one element, no more


@dataclass(frozen=True)
class Disguise:
    """Running all its steps a second time takes it off."""

    early: list[Step] = field(default_factory=list)
    # On our stream just before the launches: a kernel that starts early reads the wrong inputs.
    late: list[Step] = field(default_factory=list)
    changed_a: dict[int, int] = field(default_factory=dict)  # masks by slot, if the product moves


def varies_product(contender: Contender) -> bool:
    keeps_b = contender.plan.prepare or contender.loaded.case.problem.has_integer_weights
    return contender.is_users and bool(keeps_b)


def disguise_for(contender: Contender, slots: range, may_change_product: bool) -> Disguise:
    buffers, inputs = contender.loaded.buffers, contender.loaded.buffers.loaded
    if not (contender.is_users and inputs):
        return Disguise()
    a, b = buffers.problem.tensors[Role.A], buffers.problem.tensors[Role.B]
    masks = {slot: _MASKS.randrange(1, 1 << min(a.cols, 32)) for slot in buffers.used_inputs(slots)}
    negate_a = _negations(buffers, Role.A, a, masks)
    if varies_product(contender):
        by_slot = {slot: masks[slot % buffers.input_slots] for slot in slots}
        return Disguise(late=negate_a, changed_a=by_slot) if may_change_product else Disguise()
    if not inputs.can_negate or inputs.name in _PLAIN_SETS:
        return Disguise()
    b_transposed = replace(b, rows=b.cols, cols=b.rows, column_major=not b.column_major)
    return Disguise(negate_a, _negations(buffers, Role.B, b_transposed, masks))


def with_changed_a(inputs: InputSet, mask: int) -> InputSet:
    """What a launch saw whose slot had this mask."""
    a = inputs.stored[Role.A]
    packed = a.packed.copy()
    negate_columns(packed, a.tensor, mask)
    return replace(inputs, stored=inputs.stored | {Role.A: Stored.of_bytes(a.tensor, packed)})


def _negations(buffers: Buffers, role: Role, tensor: Tensor, masks: dict[int, int]) -> list[Step]:
    negate = buffers.device.negate_columns
    return [partial(negate, buffers.address(role, at), tensor, mask) for at, mask in masks.items()]
