# @package _global_
# Training from scratch on a text of 30 MB or more. An H100 takes two minutes for each arm. See docs/time-to-loss.md.
defaults:
  - time-to-loss
  - override /model: bytes-25m
  - _self_

device: cuda
token_budget: 12582912 # 384 steps
convergence:
  points: 4
