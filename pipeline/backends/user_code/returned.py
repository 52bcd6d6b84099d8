"""The launch of a function that returns its result: `d = matmul(a, b)`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.backends.base import ReturningLaunch
from pipeline.backends.views import View, as_numpy, torch_wrapper
from pipeline.devices.base import Device
from pipeline.errors import Unsupported, WrongOutput

SPOILT = 77


class NothingReturned(WrongOutput):
    pass


class ReturnedResult(ReturningLaunch):
    def __init__(
        self,
        call: Callable[[], object],
        output: View,
        inputs: Sequence[View],
        device: Device,
        conversions: set[str],
    ) -> None:
        """The names of other types that it returns are added to `conversions`."""
        self._call, self._output, self._inputs, self._device = call, output, inputs, device
        self._conversions = conversions
        self._result: Any = None
        self._ready: tuple[type, object] | None = None  # the class and dtype that need no work
        self._target: Any = None

    def __call__(self) -> None:
        result: Any = self._call()
        # Anything else is converted inside the timed call, which also forces a lazy result.
        is_ready = (type(result), getattr(result, "dtype", None)) == self._ready
        self._result = result if is_ready else self._converted(result)

    def collect(self) -> None:
        if (shape := tuple(self._result.shape)) != self._output.shape:
            raise WrongOutput(f"it returned shape {shape}, and the product is {self._output.shape}")
        if isinstance(self._result, np.ndarray):
            self._target[...] = self._result
        else:
            self._target.copy_(self._result.detach())

    def discard(self) -> None:
        result, self._result = self._result, None
        on_host = isinstance(result, np.ndarray)
        address = result.ctypes.data if on_host else result.data_ptr()
        if any(0 <= address - each.address < each.size_bytes for each in self._inputs):
            return
        if not on_host:
            with sys.modules["torch"].inference_mode():
                result.fill_(SPOILT)
        elif result.flags.writeable:
            result[...] = SPOILT

    def _converted(self, result: Any) -> Any:
        if result is None:
            raise NothingReturned(
                "it returned None. Return the product, or take a third argument, d, and fill it"
            )
        if not hasattr(result, "shape"):
            raise WrongOutput(f"it returned a {type(result).__name__}, not an array")
        torch = sys.modules.get("torch")
        if torch and isinstance(result, torch.Tensor):
            converted = self._as_tensor(result, torch)
        elif self._device.info.kind == "cpu":
            converted = self._as_array(result)
        elif torch:
            converted = self._as_tensor(torch.from_dlpack(result), torch)
        else:
            raise Unsupported("on a GPU, a function that returns its result needs torch")
        if (given := str(result.dtype).removeprefix("torch.")) != self._output.dtype.name:
            self._conversions.add(given)
        self._ready = type(converted), converted.dtype
        return converted

    def _as_array(self, result: Any) -> np.ndarray:
        if not isinstance(self._target, np.ndarray):
            self._target = as_numpy(self._output)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(result).astype(self._output.dtype, copy=False)

    def _as_tensor(self, result: Any, torch: Any) -> Any:
        if not isinstance(self._target, torch.Tensor):
            self._target = torch_wrapper(self._device)(self._output)
        if type(result) is torch.Tensor:
            return result.to(self._target.dtype)
        return self._target.new_empty(result.shape).copy_(result.detach())
