"""Several layers on one input as one product, which needs their weights end to end in memory."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pipeline.api.launcher import GPU_ALIGNMENT
from pipeline.api.layers.modes import is_dense, is_watched
from pipeline.api.layers.planning import Product, launch_of
from pipeline.api.layers.product import output_width, product, tight


def join(tensors: Sequence[Tensor]) -> None:
    """Move them end to end, in place. Each keeps a storage of its own, and so saves as before."""
    if len(tensors) < 2 or not all(map(_can_move, tensors)) or address_if_joined(tensors):
        return
    if len({(each.dtype, each.device, each.shape[1:]) for each in tensors}) > 1:
        return
    with torch.inference_mode(tensors[0].is_inference()):
        whole, start = torch.cat([each.detach() for each in tensors]).untyped_storage(), 0
        for each in tensors:
            own = whole[start : (start := start + each.nbytes)]
            each.data = each.new_empty(0).set_(own, 0, each.shape)


def separate(tensors: Sequence[Tensor]) -> None:
    """Undo `join`."""
    if len(tensors) > 1 and all(map(_can_move, tensors)) and address_if_joined(tensors):
        for each in tensors:
            with torch.inference_mode(each.is_inference()):
                each.data = each.detach().clone()


def _can_move(tensor: Tensor) -> bool:
    return is_dense(tensor) and (tensor.is_cuda or (tensor.is_cpu and not tensor.is_shared()))


def address_if_joined(tensors: Sequence[Tensor]) -> int:
    """Or else 0."""
    start = end = tensors[0].data_ptr() if tensors else 0
    for each in tensors:
        if each.data_ptr() != end or not each.is_contiguous():
            return 0
        end += each.nbytes
    return 0 if start % GPU_ALIGNMENT else start


def multiply_joined(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, kernel: str
) -> Tensor:
    """As `linear` on all the weights' rows, for tensors of one type. It records no gradient."""
    return (_operator if is_watched() else _product)(x, weights, biases, activation, kernel)


def _product(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, kernel: str
) -> Tensor:
    n, k = sum([each.shape[0] for each in weights]), x.shape[-1]
    b, added = address_if_joined(weights), address_if_joined(biases)
    if not b or bool(added) != bool(biases) or weights[0].shape[1] != k:
        bias = torch.cat(biases) if biases else None
        return product(x, torch.cat(weights), bias, activation, kernel)
    x, (*leading, _) = tight(x), x.shape
    out = x.new_empty(*leading, output_width(n, activation))
    posed = Product(math.prod(leading), n, k, x.dtype, bool(biases), activation, x.get_device())
    launch_of(posed, kernel)(x.data_ptr(), b, out.data_ptr(), added)
    return out


_operator = torch.library.custom_op("gemm_pipeline::joined_linear", _product, mutates_args=())


@_operator.register_fake
def _empty_result(
    x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str | None, kernel: str
) -> Tensor:
    n = sum(each.shape[0] for each in weights)
    return x.new_empty((*x.shape[:-1], output_width(n, activation)))
