"""One site's product, apart from its model: run by torch or by a kernel, and checked."""

from dataclasses import asdict

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.api.acceleration.choices import Kind
from pipeline.api.acceleration.outcome import allowed_error, relative_error
from pipeline.api.acceleration.sites import Site
from pipeline.api.layers.joined import join
from pipeline.api.layers.planning import TORCH, Product, usual_variant
from pipeline.api.layers.product import ACTIVATIONS, product_of, readable
from pipeline.api.plans import planning
from pipeline.api.product import assert_product
from pipeline.errors import Unsupported

JUDGED_LINES = 64


class Trial:
    def __init__(self, kind: Kind, site: Site) -> None:
        self._kind, self._route, self._site = kind, site.route, site
        self._weights = [self._leaf(each) for each in site.weights]
        self._biases = [self._leaf(each) for each in site.biases]
        self._packed = None
        if kind.weights:
            try:
                self._packed = site.route.packed(site.weights, kind.weights)
            except ValueError as error:
                raise Unsupported(str(error)) from error
        elif kind.fusion:  # these leaves move, and the model's parameters do not
            join(self._weights)
            join(self._biases)

    def products(self, x: Tensor, gradient: Tensor | None, kernel: str | None) -> list[Tensor]:
        """The outputs and, in training, the gradients of x and of a weight that is not frozen.

        Without a kernel, as the stock model computes them.
        """
        weights, biases = self._weights, self._biases
        if kernel is None:
            outputs = self._in_torch(x)
        elif format := self._kind.weights:
            outputs = [self._route.quantized(x, self._site.weights, biases, kernel, format)]
        else:
            outputs = [self._route.run(x, weights, biases, kernel)]
        if gradient is None:
            return outputs
        trained = [each for each in (x, *weights, *biases) if each.requires_grad]
        gradients = torch.autograd.grad(outputs, trained, gradient)
        return [*outputs, *gradients[: 1 + weights[0].requires_grad]]

    def product(self, x: Tensor) -> Product:
        """The forward one."""
        kind, activation = self._kind, self._route.activation
        if self._packed:
            recipe = self._packed.recipe
            return Product(
                len(x), kind.n, kind.k, recipe, kind.has_bias, activation, x.get_device()
            )
        first = readable(self._route.matrices(self._weights)[0])
        return product_of(x, first, kind.has_bias, activation)._replace(n=kind.n)

    def fault(self, x: Tensor, gradient: Tensor | None, kernel: str) -> str | None:
        """Holds a sample of each product to the error bound, and all of it near to torch's."""
        ours, activation = self.products(x, gradient, kernel), self._route.activation
        weight = torch.cat(self._route.matrices([each.detach() for each in self._weights]))
        bias = torch.cat(self._biases).detach() if self._biases else None
        if self._packed:
            x, bias = x.to(ours[0].dtype), None if bias is None else bias.to(ours[0].dtype)
            weight = self._packed.dequantize()
            theirs = [ACTIVATIONS[activation](functional.linear(x, weight.to(x.dtype), bias))]
        else:
            theirs = self.products(x, gradient, None)
            theirs = [torch.cat(theirs, 1)] if self._kind.fusion else theirs
        posed = [(x, weight.T, bias)]
        if gradient is not None:
            a, b = (x, gradient) if self._route.is_transposed else (gradient, x)
            posed += [(gradient, weight, None), (a.T, b, None)]
        precision = self._declared_precision(x, kernel)
        for (a, b, added), expected, d in zip(posed, theirs, ours, strict=False):
            rows, cols = (_spread(size, d.device) for size in d.shape)
            read = torch.cat((cols, cols + d.shape[1])) if activation else cols
            try:
                assert_product(
                    *(a[rows].to(b.dtype), b[:, read], d[rows][:, cols]),
                    bias=None if added is None else added[read],
                    activation=activation,
                    precision=precision,
                )
            except AssertionError as error:
                return f"wrong: {str(error).splitlines()[0]}"
            except ValueError as error:
                return f"not checked: {error}"
            if (apart := relative_error([expected], [d])) > allowed_error(d.dtype):
                return f"wrong: {apart:.2g} away from torch's result"
        return None

    def _declared_precision(self, x: Tensor, kernel: str) -> str:
        posed = self.product(x)
        backend, _, variant = kernel.partition(":")
        with planning(TORCH, posed.ordinal, backend) as kernels:
            if not variant:
                posed, variant = posed.rounded(), usual_variant(kernels, posed.rounded())
            declared = kernels.backend.plan(posed.problem, variant).precision
        return " ".join(f"{name}={value}" for name, value in asdict(declared).items())

    def _in_torch(self, x: Tensor) -> list[Tensor]:
        biases = self._biases or [None] * len(self._weights)
        pairs = zip(self._route.matrices(self._weights), biases, strict=True)
        outputs = [functional.linear(x, weight, bias) for weight, bias in pairs]
        if self._kind.fusion != "swiglu":
            return outputs
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
        return [functional.silu(gate) * up]

    def _leaf(self, tensor: Tensor) -> Tensor:
        is_trained = self._kind.is_training and tensor.requires_grad
        leaf = tensor.detach().to(getattr(torch, self._kind.dtype))
        return leaf.requires_grad_() if is_trained else leaf


def _spread(size: int, device: torch.device) -> Tensor:
    """Indices from the first to the last."""
    count = min(size, JUDGED_LINES)
    return torch.arange(count, device=device) * (size - 1) // max(count - 1, 1)
