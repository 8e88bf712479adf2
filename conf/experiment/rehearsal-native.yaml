# @package _global_
# stand-in-native, small enough for a CPU.
defaults:
  - native
  - _self_

arms: [eager, tuned]
device: cpu
token_budget: 1.0e9
workload:
  batch_size: 1
  seq_len: 512
