# @package _global_
# Every rung from the first port to `opencl`.
defaults:
  - hybrid
  - _self_

arms: [naive, resident, tiled-matmul, tiled-attention, opencl]
