# @package backend.deepgemm
# DeepSeek's DeepGEMM, where it is installed: block-scaled fp8 and bf16.
variant: null
search: null
targets:
  cuda:
    module: pipeline.kernels.python.deepgemm
    packages: [deep_gemm]
    archs: [sm_90a] # on Blackwell it rounds the scales to powers of two, which is another problem
