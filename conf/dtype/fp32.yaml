# IEEE single precision throughout.
name: fp32
a: fp32
b: fp32
c: null
d: fp32
scale_a: none
scale_b: none
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
