# As fp8, but sums may stay in the matrix unit's narrow accumulator.
name: fp8_fast
a: e4m3
b: e4m3
c: null
d: bf16
scale_a: tensor
scale_b: tensor
scale_rule: floor
accumulator: fp32_fast
group: 128
reordered: false
