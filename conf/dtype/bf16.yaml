# bfloat16, summed in fp32.
name: bf16
a: bf16
b: bf16
c: null
d: bf16
scale_a: none
scale_b: none
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
