# @package _global_
# A whole model on each rank: the tuned step against DDP, FSDP2, ZeRO-2 and one device. These arms take an adapter too.
defaults:
  - pipeline
  - _self_

arms: [ddp, tuned-ddp, fsdp2, zero2, single-tuned]

arm:
  ddp: {role: baseline}
