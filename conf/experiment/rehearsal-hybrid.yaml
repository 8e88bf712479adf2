# @package _global_
# stand-in-hybrid, small enough for OpenCL on a CPU.
defaults:
  - hybrid
  - _self_

arms: [naive, resident, opencl, hybrid, torch-cpu]
device: cpu
opencl:
  device: cpu
  limits: radeon-610m
workload:
  batch_size: 1
  seq_len: 256
