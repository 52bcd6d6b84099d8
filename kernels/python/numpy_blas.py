"""numpy's BLAS. Narrow formats are converted inside the timed call, as a numpy user must."""

from collections.abc import Mapping

import numpy as np
from pipeline.kernels.python.widened import separate_pass, whole_gemm
from threadpoolctl import threadpool_info

from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import as_numpy
from pipeline.devices.base import Device


def load(device: Device, options: Mapping[str, object]) -> PythonBackend:
    blas = [
        f"{pool['internal_api']} {pool['version']} ({pool.get('architecture', 'generic')}, "
        f"{pool['num_threads']} threads)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    ]
    version = ", ".join([f"numpy {np.__version__}", *blas[:1]])
    return PythonBackend(whole_gemm(np.matmul), as_numpy, version=version, route=separate_pass)
