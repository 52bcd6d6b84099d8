"""What an accelerated model runs in a product's place, by the number of rows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from pipeline.api.acceleration.choices import Choice
from pipeline.api.layers.joined import address_if_joined, join, multiply_joined
from pipeline.api.layers.linear import multiply
from pipeline.api.layers.modes import PLAIN, autocast_dtype, is_dense, is_transformed
from pipeline.api.layers.product import ACTIVATIONS
from pipeline.api.layers.quantized import QuantizedWeight, quantize

# Least M, most M, the product's type, whether it is on a GPU, whether it records gradients,
# the kernel, and any quantised format. Plain values, which torch.compile can guard.
Range = tuple[int, int, torch.dtype, bool, bool, str, str | None]


class Route:
    """It is handed the layers' tensors on each call, since a model may replace them."""

    def __init__(self, activation: str | None, is_transposed: bool) -> None:
        self.activation, self.is_transposed = activation, is_transposed
        self.ranges: tuple[Range, ...] = ()
        self._least_elements = self._most_elements = 0  # of an input that any range takes
        self.is_reference = False  # quantised products then run in torch, on the codes' values
        self._packed: QuantizedWeight | None = None
        self.packed_from: list[tuple[int, int]] = []  # each weight's address and version

    def choose(self, choices: Sequence[Choice]) -> None:
        self._least_elements = min((each.least_m * each.kind.k for each in choices), default=0)
        self._most_elements = max((each.most_m * each.kind.k for each in choices), default=0)
        self.ranges = tuple(
            (
                *(each.least_m, each.most_m, getattr(torch, kind.dtype), kind.device == "cuda"),
                *(kind.is_training, each.kernel, kind.weights),
            )
            for each in choices
            for kind in [each.kind]
        )
        if not self.is_quantized:
            self._packed = None

    @property
    def is_quantized(self) -> bool:
        return any(format for *_, format in self.ranges)

    def may_serve(self, x: Any) -> bool:
        """Ask this first. It is quick, so a call that stays with torch loses very little."""
        return type(x) in PLAIN and self._least_elements <= x.numel() <= self._most_elements

    def __call__(self, x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Tensor | None:
        """None where torch was chosen."""
        if x.layout is not torch.strided or x.is_nested or is_transformed():
            return None
        trains = x.requires_grad
        for each in weights + biases:
            if type(each) not in PLAIN:
                return None
            trains = trains or each.requires_grad
        m, dtype = math.prod(x.shape[:-1]), autocast_dtype(x)
        trains = trains and torch.is_grad_enabled()
        for least_m, most_m, its_dtype, is_cuda, is_training, kernel, format in self.ranges:
            if (
                least_m <= m <= most_m
                and dtype == its_dtype
                and trains == is_training
                and (x.is_cuda if is_cuda else x.is_cpu)
            ):
                if format:
                    if not _are_parameters(weights):  # made for this call, as by pruning
                        return None
                    return self.quantized(x, weights, biases, kernel, format).to(dtype)
                if len(weights) > 1 and not _is_one_product(x, dtype, weights, biases):
                    return None
                return self.run(x, weights, biases, kernel)
        return None

    def run(self, x: Tensor, weights: list[Tensor], biases: list[Tensor], kernel: str) -> Tensor:
        if len(weights) > 1:
            return multiply_joined(x, weights, biases, self.activation, kernel)
        weight = weights[0].T if self.is_transposed else weights[0]
        return multiply(x, weight, biases[0] if biases else None, self.activation, kernel)

    def quantized(
        self, x: Tensor, weights: list[Tensor], biases: list[Tensor], kernel: str, format: str
    ) -> Tensor:
        packed = self._packed if is_compiling() else self.packed(weights, format)
        assert packed is not None
        bias = None
        if biases:
            bias = (torch.cat(biases) if len(biases) > 1 else biases[0]).to(packed.dtype)
        if self.is_reference:
            values = packed.dequantize().to(packed.dtype)
            sums = torch.nn.functional.linear(x.to(packed.dtype), values, bias)
            return ACTIVATIONS[self.activation](sums)
        return packed.multiply(x.to(packed.dtype), bias, self.activation, kernel)

    def packed(self, weights: list[Tensor], format: str) -> QuantizedWeight:
        """Quantised anew whenever the weights have changed."""
        stamps = [(each.data_ptr(), version_of(each)) for each in weights]
        if self._packed is None or stamps != self.packed_from:
            _count_fused_updates()
            with torch.inference_mode(False):
                matrix = torch.cat(self.matrices([each.detach() for each in weights]))
                packed = quantize(matrix, format, activation=self.activation)
                self._packed = packed.in_place_of(self._packed)
            self.packed_from = stamps
        return self._packed

    def follow(self, weights: list[Tensor], biases: list[Tensor]) -> None:
        """Bring up to date what it makes of them: their joining, or their quantised copy."""
        if not all(map(is_dense, weights)):
            return
        for *_, is_cuda, _, _, format in self.ranges:
            if not (weights[0].is_cuda if is_cuda else weights[0].is_cpu):
                continue
            if format:
                self.packed(weights, format)
            else:
                join(weights)
                join(biases)

    def matrices(self, weights: list[Tensor]) -> list[Tensor]:
        """As [N,K]."""
        return [each.T for each in weights] if self.is_transposed else weights


def version_of(tensor: Any) -> int:
    """It rises with each change in place. A tensor made in inference mode keeps no count."""
    return 0 if is_compiling() or tensor.is_inference() else tensor._version


@functools.cache
def _count_fused_updates() -> None:
    """A fused optimizer changes its parameters without raising their versions, so do it for it."""

    def count(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            if group.get("fused") and not is_compiling():
                increment_version([each for each in group["params"] if each.grad is not None])

    register_optimizer_step_post_hook(count)


def _are_parameters(weights: list[Tensor]) -> bool:
    return all(type(each) is torch.nn.Parameter for each in weights)


def _is_one_product(
    x: Tensor, dtype: torch.dtype, weights: list[Tensor], biases: list[Tensor]
) -> bool:
    if x.dtype != dtype or len(biases) not in (0, len(weights)):
        return False
    for each in weights + biases:
        if each.dtype != dtype or each.device != x.device:
            return False
    return is_compiling() or bool(address_if_joined(weights))
