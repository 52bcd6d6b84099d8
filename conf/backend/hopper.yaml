# @package backend.hopper
# Our TMA and wgmma kernels for the H100 and H200: 16-bit, tf32, int8, fp8 and microscaled.
variant: null
search: null
overlap: true # a launch may set itself up while the kernel before it in the stream ends
fp8_route: true # mxfp4 may be summed in 14 bits where that is faster; false keeps fp32 sums
targets:
  cuda:
    sources: [hopper/*.cu]
    archs: [sm_90a]
    flags: []
