"""What may follow the product, by the name that `epilogue=` takes."""

from dataclasses import dataclass
from enum import IntEnum

from pipeline.problem.tensors import Role, ceil_div


class Activation(IntEnum):
    """Mirrors gemm_activation in kernels/abi.h."""

    IDENTITY = 0
    RELU = 1
    GELU = 2
    DRELU = 3
    DGELU = 4
    SWIGLU = 5

    @property
    def is_smooth(self) -> bool:
        """Whether it holds an exponential, and so has no exact result."""
        return self in (Activation.GELU, Activation.DGELU, Activation.SWIGLU)

    @property
    def hides_negatives(self) -> bool:
        return self in (Activation.RELU, Activation.GELU, Activation.SWIGLU)

    def output_columns(self, n: int) -> int:
        """Of D, where B has `n`. SwiGLU makes one from a gate's column and an up's."""
        return ceil_div(n, 2) if self is Activation.SWIGLU else n


@dataclass(frozen=True)
class Epilogue:
    activation: Activation = Activation.IDENTITY
    roles: tuple[Role, ...] = ()  # the tensors that it adds to the problem


EPILOGUES = {
    "none": Epilogue(),
    "bias": Epilogue(roles=(Role.BIAS,)),
    "relu": Epilogue(Activation.RELU),
    "gelu": Epilogue(Activation.GELU),
    "bias_relu": Epilogue(Activation.RELU, (Role.BIAS,)),
    "bias_gelu": Epilogue(Activation.GELU, (Role.BIAS,)),
    "swiglu": Epilogue(Activation.SWIGLU),
    "bias_swiglu": Epilogue(Activation.SWIGLU, (Role.BIAS,)),
    "relu_aux": Epilogue(Activation.RELU, (Role.AUX_OUT,)),
    "gelu_aux": Epilogue(Activation.GELU, (Role.AUX_OUT,)),
    "bias_relu_aux": Epilogue(Activation.RELU, (Role.BIAS, Role.AUX_OUT)),
    "bias_gelu_aux": Epilogue(Activation.GELU, (Role.BIAS, Role.AUX_OUT)),
    "drelu": Epilogue(Activation.DRELU, (Role.AUX_IN,)),
    "dgelu": Epilogue(Activation.DGELU, (Role.AUX_IN,)),
    "drelu_bgrad": Epilogue(Activation.DRELU, (Role.AUX_IN, Role.SUM_D)),
    "dgelu_bgrad": Epilogue(Activation.DGELU, (Role.AUX_IN, Role.SUM_D)),
    "bgrad_a": Epilogue(roles=(Role.SUM_A,)),
    "bgrad_b": Epilogue(roles=(Role.SUM_B,)),
}
