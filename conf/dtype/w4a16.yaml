# Signed 4-bit weights with a scale for each group along K, against 16-bit activations.
name: w4a16
a: bf16
b: int4
c: null
d: bf16
scale_a: none
scale_b: group
scale_rule: floor
accumulator: fp32
group: 128 # or 32, 64, row
reordered: false # true scatters each group along K, as GPTQ's desc_act does
