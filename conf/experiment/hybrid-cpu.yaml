# @package _global_
# One machine as two devices: OpenCL on one core, torch on another.
defaults:
  - hybrid
  - _self_

arms: [torch-cpu, tuned-cpu, opencl, hybrid, tinygrad]
arm:
  torch-cpu: {role: baseline} # on one core, a step of `naive` would take many seconds
device: cpu
opencl:
  device: cpu
  cores_each: 1
model:
  name: tiny-wide
  shape:
    hidden_size: 256
    intermediate_size: 768
workload:
  batch_size: 16
protocol: # a shared host's speed changes between processes far more than within one
  rounds: 9
  passes: 5
