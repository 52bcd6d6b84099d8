# H200 SXM: an H100 with faster memory.
defaults: [h100, _self_]
name: h200
match: "\\bH200(?!.*(NVL|MIG|\\dC$))"
peak_gbps: 4800
