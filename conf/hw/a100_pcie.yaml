# A100 80 GB PCIe: it computes as fast as the SXM card, with slightly slower memory.
defaults: [a100, _self_]
name: a100_pcie
match: "A100( 80GB PCIe|-PCIE-80GB)(?!.*MIG)"
peak_gbps: 1935
