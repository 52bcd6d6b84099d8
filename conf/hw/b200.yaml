# B200 in an HGX board.
name: b200
kind: cuda
match: "\\bB200(?!.*(MIG|\\dC$))"
baseline: cublaslt
backends: [cublaslt, numba_cuda]
default_shape: 4096x4096x4096
peak_gbps: 7700
peak_clock_mhz: null
peak_tflops: {fp64: 37, fp32: 75, tf32: 1100, fp16: 2250, bf16: 2250, fp8: 4500, int8: 4500, fp4: 9000}
