# @package _global_
# One sequence a step, within a Radeon 610M's limits: only the output layer can be shared.
defaults:
  - hybrid
  - override /model: canary
  - _self_

arms: [torch-cpu, tuned-cpu, opencl, hybrid]
arm:
  torch-cpu: {role: baseline}
device: cpu
opencl:
  device: cpu
  cores_each: 1
  limits: radeon-610m
