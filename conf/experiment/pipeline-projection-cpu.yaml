# @package _global_
# The projection's method against real ranks: one core projects each schedule, and `pipeline.ranks` cores then run it.
defaults:
  - pipeline
  - _self_

device: cpu
arms: [single, gpipe, 1f1b, zero-bubble]
protocol:
  passes: 5
  parity_steps: 3
pipeline:
  cores_per_rank: 1
  projection: # gloo over loopback
    link_gb_per_s: 2
    link_latency_us: 100

arm:
  single: {micro_batch: 5}
