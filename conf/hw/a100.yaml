# A100 80 GB SXM.
name: a100
kind: cuda
match: "A100\\b(?!.*(40GB|PCI[Ee]|MIG|\\dC$))"
baseline: cublaslt
backends: [cublaslt, numba_cuda]
default_shape: 4096x4096x4096
peak_gbps: 2039
peak_clock_mhz: 1410
peak_tflops: {fp64: 19.5, fp32: 19.5, tf32: 156, fp16: 312, bf16: 312, int8: 624}
