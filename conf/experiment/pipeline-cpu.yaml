# @package _global_
# Two ranks with a core each: the ablation's main rungs against DeepSpeed.
defaults:
  - pipeline
  - _self_

device: cpu
arms: [sequential, gpipe, 1f1b, kernels, tuned, deepspeed]
protocol: # a shared host's speed changes between processes far more than within one
  rounds: 9
  passes: 3
pipeline:
  cores_per_rank: 1
