# @package _global_
# For omni-native-training: small steps, within the 6 GiB of an RTX 4050 Laptop.
defaults:
  - native
  - override /model: smollm2-135m
  - _self_

arms: [eager, tuned, hf-compile]
device: cuda
memory_limit_gib: 6
token_budget: 1.0e9
workload:
  batch_size: 1
  seq_len: 512
