# @package backend.numba_cuda
# Tensor cores from numba.cuda, and a plain kernel for fp32. With NUMBA_ENABLE_CUDASIM=1 the plain
# one runs, untimed, on a CPU.
variant: null
search: null
targets:
  cuda: {module: pipeline.kernels.python.numba_mma}
  cpu: {module: pipeline.kernels.python.numba_cuda_tiled, simulated: true}
