# @package backend.hopper
# Our TMA and wgmma kernels for the H100 and H200: 16-bit, tf32, int8, fp8 and microscaled.
variant: null
search: null
overlap: true # a launch may set itself up while the kernel before it in the stream ends
targets:
  cuda:
    sources: [hopper/*.cu]
    archs: [sm_90a]
    flags: []
