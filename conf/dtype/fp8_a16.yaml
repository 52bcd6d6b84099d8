# e4m3 weights with an fp32 scale for each output, against 16-bit activations.
name: fp8_a16
a: bf16
b: e4m3
c: null
d: bf16
scale_a: none
scale_b: row
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
