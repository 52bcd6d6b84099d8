# Unsigned 4-bit weights with a scale and a zero point for each group along K.
name: w4a16_zp
a: bf16
b: uint4
c: null
d: bf16
scale_a: none
scale_b: group
scale_rule: floor
accumulator: fp32
group: 128 # or 32, 64, row
reordered: false # true scatters each group along K, as GPTQ's desc_act does
