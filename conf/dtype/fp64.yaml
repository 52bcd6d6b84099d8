# IEEE double precision throughout.
name: fp64
a: fp64
b: fp64
c: null
d: fp64
scale_a: none
scale_b: none
scale_rule: floor
accumulator: fp64
group: 128
reordered: false
