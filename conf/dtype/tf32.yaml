# fp32 storage with 11-bit significands, summed in fp32.
name: tf32
a: tf32
b: tf32
c: null
d: fp32
scale_a: none
scale_b: none
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
