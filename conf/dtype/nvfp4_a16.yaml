# NVFP4 weights against 16-bit activations.
name: nvfp4_a16
a: bf16
b: e2m1
c: null
d: bf16
scale_a: none
scale_b: nvfp4
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
