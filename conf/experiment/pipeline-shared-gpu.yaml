# @package _global_
# Every schedule and engine over NCCL on a machine with one GPU. It checks parity, and times nothing.
defaults:
  - pipeline
  - _self_

device: cuda
arms: [sequential, gpipe, 1f1b, interleaved, zero-bubble, tuned, deepspeed, ddp]
pipeline:
  share_device: true
