"""A weight's codes and scales, stored as docs/reference/formats.md has them, and back.

Integer weights are rounded by torch on their own device, to the very bits that numerics/quantize.py
gives. The floating-point formats go through that module, on the host.
"""

import torch
from torch import Tensor

from pipeline.formats import FORMATS
from pipeline.numerics.input_set import TIMED, InputSet, sides
from pipeline.numerics.reference import decoded
from pipeline.numerics.storage import Stored
from pipeline.numerics.timed_set import rounded_operand
from pipeline.problem import Problem, Role

TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
ELEMENTS_AT_ONCE = 1 << 24  # bounds the temporary memory


def rounded(weight: Tensor, problem: Problem) -> dict[Role, Tensor]:
    """Bytes, on the weight's device."""
    if not problem.has_integer_weights:
        values = weight.float().cpu().numpy()
        stored = rounded_operand(sides(problem)[1], lambda batch, rows: values[rows])
        return {
            role: torch.tensor(each.packed, device=weight.device) for role, each in stored.items()
        }
    pieces = [_integers(rows, problem) for rows in weight.split(ELEMENTS_AT_ONCE // problem.k or 1)]
    return {
        role: torch.cat([piece[role] for piece in pieces]).flatten().view(torch.uint8)
        for role in pieces[0]
    }


def values_of(stored: dict[Role, Tensor], problem: Problem) -> Tensor:
    """[N,K], in fp32."""
    n, k = problem.n, problem.k
    if not problem.has_integer_weights:
        on_host = {
            role: Stored.of_bytes(problem.tensors[role], each.cpu().numpy())
            for role, each in stored.items()
        }
        values = decoded(InputSet(TIMED, problem, on_host), sides(problem)[1], 0, slice(0, n))
        return torch.from_numpy(values).float().to(stored[Role.B].device)

    def for_each_weight(of_groups: Tensor) -> Tensor:
        return of_groups.view(n, -1).float().repeat_interleave(problem.b.group, 1)[:, :k]

    codes = stored[Role.B].view(torch.uint8 if Role.ZERO_B in stored else torch.int8)
    if FORMATS[problem.b.format].bits == 4:
        codes = torch.stack((codes << 4 >> 4, codes >> 4), 1)
    codes = codes.view(n, -1)[:, :k].float()
    if Role.ZERO_B in stored:
        codes -= for_each_weight(stored[Role.ZERO_B])
    return codes * for_each_weight(stored[Role.SCALE_B].view(TYPES[problem.a.format]))


def _integers(rows: Tensor, problem: Problem) -> dict[Role, Tensor]:
    spec, scale_type = FORMATS[problem.b.format], TYPES[problem.a.format]
    k, group, limits = problem.k, problem.b.group, torch.finfo(scale_type)
    groups = torch.nn.functional.pad(rows.float(), (0, -k % group)).unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=2, keepdim=True)
    low, high = low.clamp(max=0), high.clamp(min=0)
    if not spec.has_zero_points:
        high = high.maximum(-low)
        low = -high
    # A tensor, because a GPU divides by a number through its inexact reciprocal.
    half_steps = torch.full_like(high, (spec.largest - spec.lowest) / 2)
    wanted = torch.where(high > low, (high / 2 - low / 2) / half_steps, 1)
    scales = wanted.clamp(limits.smallest_normal * limits.eps, limits.max).to(scale_type)
    found, codes = {Role.SCALE_B: scales}, (groups / scales).round_()
    if spec.has_zero_points:
        zeros = (-low / scales).round_().clamp_(0, spec.largest)
        codes += zeros
        found[Role.ZERO_B] = zeros.to(torch.uint8)
    codes = codes.clamp_(spec.lowest, spec.largest).flatten(1)[:, :k]
    codes = codes.to(torch.uint8 if spec.has_zero_points else torch.int8).view(torch.uint8)
    if spec.bits == 4:
        codes = torch.nn.functional.pad(codes, (0, k % 2))
        codes = codes[:, 0::2] & 15 | codes[:, 1::2] << 4
    return {Role.B: codes} | found
