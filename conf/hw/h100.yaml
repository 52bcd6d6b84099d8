# H100 SXM. The PCIe and NVL cards, MIG slices and virtual GPUs (H100-20C) have lower peaks.
name: h100
kind: cuda
match: "H100(?!.*(PCIe|NVL|MIG|\\dC$))" # a regular expression, searched for in the device's name
baseline: cublaslt
backends: [cublaslt, hopper, numba_cuda]
default_shape: 4096x4096x4096
peak_gbps: 3350
peak_clock_mhz: 1830 # the clock that the matrix units' rates assume
peak_tflops: {fp64: 67, fp32: 67, tf32: 495, fp16: 989, bf16: 989, fp8: 1979, int8: 1979} # dense
