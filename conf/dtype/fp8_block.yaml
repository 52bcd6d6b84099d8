# e4m3 with an fp32 scale for each 1x128 of A and each 128x128 of B.
name: fp8_block
a: e4m3
b: e4m3
c: null
d: bf16
scale_a: 1x128
scale_b: 128x128
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
