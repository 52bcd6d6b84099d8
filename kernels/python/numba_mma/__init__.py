"""A GEMM on NVIDIA's tensor cores, in numba.cuda. Start with kernel.py."""

from pipeline.kernels.python.numba_mma.backend import load

__all__ = ["load"]
