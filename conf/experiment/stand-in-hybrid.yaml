# @package _global_
# For amd-opencl-hybrid: the publisher's public example shape, within the limits of a Radeon 610M.
defaults:
  - hybrid
  - override /model: canary
  - _self_

arms: [naive, resident, opencl, hybrid, torch-cpu]
opencl:
  device: gpu
  limits: radeon-610m
protocol:
  timeout_s: 7200 # at the published baseline's rate, one step takes 156 s
