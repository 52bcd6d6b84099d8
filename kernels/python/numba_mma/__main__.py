"""A pickled design and capability in, PTX out. compiling.py runs this, as numba uses one core."""

import gc
import pickle
import re
import sys
from types import SimpleNamespace
from unittest.mock import patch

from numba.cuda.typing.typeof import typeof
from pipeline.kernels.python.numba_mma.design import (
    ENTRY,
    PACKING_THREADS,
    Design,
    Matrix,
    Output,
    Packing,
    Sizes,
)
from pipeline.kernels.python.numba_mma.inline_ptx import cuda
from pipeline.kernels.python.numba_mma.kernel import make_kernel
from pipeline.kernels.python.numba_mma.packing import make_packer


def to_ptx(design: Design | Packing, capability: int) -> str:
    any_matrix = Matrix()
    examples: tuple[object, ...]
    if isinstance(design, Packing):
        kernel, threads = make_packer(design), PACKING_THREADS
        examples = (any_matrix, any_matrix, 0, 0, 0)
    else:
        kernel, threads = make_kernel(design), design.tile.threads
        output = Output(any_matrix, any_matrix, any_matrix, any_matrix, any_matrix, 0.0, 0.0, 0, 0)
        examples = (any_matrix, any_matrix, Sizes(0, 0, 0, 0, 0, 0, 0), output)
    signature, target = tuple(map(typeof, examples)), divmod(capability, 10)
    # numba asks the current device which target a kernel's helpers are for.
    card = SimpleNamespace(compute_capability=target)
    with patch("numba.cuda.dispatcher.get_current_device", return_value=card):
        text = cuda.compile_ptx(kernel, signature, cc=target, launch_bounds=threads)[0]
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    return str(text.replace(mangled, ENTRY))


if __name__ == "__main__":
    gc.disable()  # the process is short, and collecting would take a tenth of it
    sys.stdout.write(to_ptx(*pickle.load(sys.stdin.buffer)))
