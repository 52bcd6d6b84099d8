# Any CPU. For a share of the roofline, give its peaks: hw.peak_gbps=50 +hw.peak_tflops.fp32=0.2
name: cpu
kind: cpu
match: null
baseline: numpy
backends: [numpy, numba, native] # and torch, where it is installed
default_shape: 512x512x512
peak_gbps: null
peak_clock_mhz: null
peak_tflops: {}
