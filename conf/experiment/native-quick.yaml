# @package _global_
# A first look at a device, short enough for two CPU cores.
defaults:
  - native
  - override /protocol: quick
  - _self_

arms: [eager, compact, tuned]
arm:
  compact: {precision: fp32} # on a CPU with no bf16 instructions, a bf16 step can take 70 times as long
protocol:
  budget_s: 60
