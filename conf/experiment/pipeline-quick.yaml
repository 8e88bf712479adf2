# @package _global_
# A first look at the schedules, short enough for two CPU cores.
defaults:
  - pipeline
  - override /model: tiny
  - override /protocol: quick
  - _self_

arms: [sequential, gpipe, 1f1b]
workload:
  batch_size: 8
protocol:
  budget_s: 45
  passes: 8 # the fewest whose interval does not assume normal noise
