# Signed bytes with an fp32 scale for each row of A and each column of B.
name: w8a8
a: int8
b: int8
c: null
d: bf16
scale_a: row
scale_b: row
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
