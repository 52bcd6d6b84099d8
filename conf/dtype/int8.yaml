# Signed bytes, summed exactly.
name: int8
a: int8
b: int8
c: null
d: int32
scale_a: none
scale_b: none
scale_rule: floor
accumulator: int32
group: 128
reordered: false
