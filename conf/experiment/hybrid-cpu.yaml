# @package _global_
# One machine as two devices: OpenCL on one core, torch on another.
defaults:
  - hybrid
  - _self_

arms: [naive, opencl, hybrid, torch-cpu]
device: cpu
opencl:
  device: cpu
  cores_each: 1
model:
  name: tiny-wide
  shape:
    hidden_size: 256
    intermediate_size: 768
protocol:
  rounds: 3
  warmup_steps: 1 # a step of `naive` takes seconds
