# @package _global_
# A first look at a device, short enough for OpenCL on two CPU cores.
defaults:
  - hybrid
  - override /protocol: quick
  - _self_

arms: [naive, resident, opencl, hybrid, torch-cpu]
workload:
  batch_size: 2
  seq_len: 128
protocol:
  min_pass_s: 0.3 # a driver's threads make shorter passes erratic
