# @package backend.torch_int4
# PyTorch's kernels for dtype=w4a16, where torch is installed.
variant: null
search: null
targets:
  cpu: {module: pipeline.kernels.python.torch_int4, packages: [torch]}
  cuda: {module: pipeline.kernels.python.torch_int4, packages: [torch]}
