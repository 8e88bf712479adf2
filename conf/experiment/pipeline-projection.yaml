# @package _global_
# One device, measured, and what 2, 4 and 8 of them would give, projected.
defaults:
  - pipeline
  - _self_

device: cuda
arms: [single, single-tuned]
