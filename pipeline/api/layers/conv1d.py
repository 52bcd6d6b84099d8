"""GPT-2's linear layer, whose weight is [K,N]. Imported only for a model that has one."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from pipeline.api.layers.linear import linear
from pipeline.api.layers.swap import Accelerated


class AcceleratedConv1D(Accelerated, Conv1D):
    stock_class = Conv1D

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if self.is_chosen(x, weight, bias):
            return linear(x, weight.T, bias)
        return Conv1D.forward(self, x)
