"""Is this matrix multiply right, how fast is it really, and did that change?"""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A wheel holds conf/ and kernels/ inside this package; a checkout holds them beside it.
PACKAGE = Path(__file__).parent
DATA_ROOT = PACKAGE if (PACKAGE / "kernels").is_dir() else PACKAGE.parent
KERNELS = DATA_ROOT / "kernels"
CONF = DATA_ROOT / "conf"
if DATA_ROOT != PACKAGE:
    __path__.append(str(DATA_ROOT))


if TYPE_CHECKING:
    from pipeline.api.acceleration.accelerate import accelerate as accelerate
    from pipeline.api.acceleration.swap import restore as restore
    from pipeline.api.layers.linear import linear as linear
    from pipeline.api.layers.quantized import quantize as quantize
    from pipeline.api.measure import bench, check
    from pipeline.api.multiply import gemm
    from pipeline.api.product import assert_product
    from pipeline.api.results import Results, load

# Without the names that need torch, so that `from pipeline import *` works where it is missing.
__all__ = ["Results", "assert_product", "bench", "check", "gemm", "load"]
_MODULES = {
    "Results": "results",
    "accelerate": "acceleration.accelerate",
    "assert_product": "product",
    "bench": "measure",
    "check": "measure",
    "gemm": "multiply",
    "linear": "layers.linear",
    "load": "results",
    "quantize": "layers.quantized",
    "restore": "acceleration.swap",
}


def __getattr__(name: str) -> Any:
    """Each is imported on first use, so that nobody pays for the others."""
    if name not in _MODULES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    module = importlib.import_module(f"pipeline.api.{_MODULES[name]}")
    globals()[name] = found = getattr(module, name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
