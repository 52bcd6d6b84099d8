# IEEE half precision, summed in fp32.
name: fp16
a: fp16
b: fp16
c: null
d: fp16
scale_a: none
scale_b: none
scale_rule: floor
accumulator: fp32
group: 128
reordered: false
