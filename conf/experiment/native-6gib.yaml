# @package _global_
# A 6 GiB laptop's memory on any GPU. Each arm takes its best micro-batch at the same tokens per step.
defaults:
  - native
  - override /model: smollm2-135m
  - _self_

arms: [eager, tuned, hf-compile, hf-graphs, hf-liger, hf-compile-checkpoint, hf-graphs-checkpoint, hf-liger-checkpoint,
  zero-offload]
memory_limit_gib: 6
every_arm: {micro_batch: search}
workload: {batch_size: 16, seq_len: 2048}
