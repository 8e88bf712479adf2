# @package _global_
# Documents packed into full rows, against the same documents padded to a row each. Both count real tokens.
defaults:
  - native
  - _self_

arms: [padded, tuned]
arm:
  padded: {role: baseline, tuned: true, padded: true}
protocol: {warmup_steps: 32} # padded rows bring new shapes, and each is tuned when it first appears
workload: {documents: isolated}
