# @package _global_
defaults:
  - native
  - _self_

arms: [eager, tf32, bf16, fused-adamw, compact, compiled, graph, fused-loss, flat-adamw, kernels, epilogue, attention,
       overlap, mixed-residual, lean, loss-epilogue, tuned]
