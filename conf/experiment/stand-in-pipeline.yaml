# @package _global_
# For pipeline-1f1b: 20 micro-batches on two GPUs, within the 32 GiB of an RTX 5090.
defaults:
  - pipeline
  - override /model: smollm2-135m
  - _self_

arms: [sequential, gpipe, 1f1b, deepspeed]
device: cuda
workload:
  batch_size: 20
  seq_len: 1024
