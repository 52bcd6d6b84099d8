# A100 40 GB, SXM or PCIe: it computes as fast as the 80 GB card, with slower memory.
defaults: [a100, _self_]
name: a100_40gb
match: "A100-(SXM4|PCIE)-40GB(?!.*MIG)"
peak_gbps: 1555
