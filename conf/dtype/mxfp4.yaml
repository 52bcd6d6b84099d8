# e2m1 with a power-of-two scale for each 32 along K. scale_rule: floor (OCP) or ceil.
name: mxfp4
a: e2m1
b: e2m1
c: null
d: bf16
scale_a: mx
scale_b: mx
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
