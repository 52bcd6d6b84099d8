# As fp8_block, in the encoding of AMD's gfx942.
name: fp8_block_fnuz
a: e4m3fnuz
b: e4m3fnuz
c: null
d: bf16
scale_a: 1x128
scale_b: 128x128
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
