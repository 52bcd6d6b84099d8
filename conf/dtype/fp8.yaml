# e4m3 with a scale for each tensor. dtype.scale_a=row dtype.scale_b=row gives one a row.
name: fp8
a: e4m3
b: e4m3
c: null
d: bf16
scale_a: tensor
scale_b: tensor
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
