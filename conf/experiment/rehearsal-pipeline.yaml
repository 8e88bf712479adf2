# @package _global_
# stand-in-pipeline, small enough for two CPU cores.
defaults:
  - pipeline
  - _self_

arms: [sequential, gpipe, 1f1b]
device: cpu
