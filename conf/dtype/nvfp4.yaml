# e2m1 with an e4m3 scale for each 16 along K, and an fp32 scale for each tensor.
name: nvfp4
a: e2m1
b: e2m1
c: null
d: bf16
scale_a: nvfp4
scale_b: nvfp4
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
