# e5m2 with a scale for each tensor. dtype.b=e4m3 gives the mixed form.
name: fp8_e5m2
a: e5m2
b: e5m2
c: null
d: bf16
scale_a: tensor
scale_b: tensor
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
