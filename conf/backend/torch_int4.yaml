# @package backend.torch_int4
# PyTorch's kernel for dtype=w4a16 on a CPU, where torch is installed.
variant: null
search: null
targets:
  cpu: {module: pipeline.kernels.python.torch_int4, packages: [torch]}
