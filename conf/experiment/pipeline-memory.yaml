# @package _global_
# Memory as micro-batches are added. The timed batch is the smallest, so that it leaves no larger heap behind.
defaults:
  - pipeline
  - _self_

arms: [gpipe, 1f1b]
workload:
  batch_size: 4
pipeline:
  memory_sweep: [4, 8, 16, 32]
