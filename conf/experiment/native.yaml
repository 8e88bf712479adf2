# @package _global_
family: native
arms: [eager, tuned, hf-compile, hf-graphs, hf-liger]

arm:
  # The ladder: each rung adds one thing to the rung that it extends.
  eager: {role: baseline}
  tf32: {extends: eager, precision: tf32}
  bf16: {extends: tf32, precision: bf16}
  fused-adamw: {extends: bf16, optimizer: fused}
  compact: {extends: fused-adamw, model: compact}
  compiled: {extends: compact, compile: true}
  graph: {extends: compiled, graph: true}
  fused-loss: {extends: graph, loss: fused}
  flat-adamw: {extends: fused-loss, optimizer: flat}
  kernels: {extends: flat-adamw, compile: false, kernels: [accumulate, norm, rope, swiglu]}
  epilogue: {extends: kernels, kernels: [accumulate, norm, rope, swiglu, epilogue]}
  attention: {extends: epilogue, kernels: [accumulate, norm, rope, swiglu, epilogue, attention]}
  overlap: {extends: attention, kernels: [accumulate, norm, rope, swiglu, epilogue, attention, overlap]}
  mixed-residual: {extends: overlap, residual: mixed}
  lean: {extends: mixed-residual, kernels: [accumulate, norm, rope, swiglu, epilogue, attention, overlap, lean]}
  loss-epilogue: {extends: lean, loss: epilogue}

  tuned: {tuned: true}
  tuned-fp8: {extends: tuned, precision: fp8}
  tuned-general: {extends: tuned, model: transformers}
  tuned-checkpoint: {extends: tuned, checkpoint: true}

  hf-compile: {role: peer, peer: compile}
  hf-graphs: {role: peer, peer: graphs}
  hf-liger: {role: peer, peer: liger}
  hf-compile-checkpoint: {extends: hf-compile, role: peer, checkpoint: true}
  hf-graphs-checkpoint: {extends: hf-graphs, role: peer, checkpoint: true}
  hf-liger-checkpoint: {extends: hf-liger, role: peer, checkpoint: true}
  peft-compile: {extends: hf-compile, role: peer, adapter_only: true}
  peft-graphs: {extends: hf-graphs, role: peer, adapter_only: true}
  peft-liger: {extends: hf-liger, role: peer, adapter_only: true}
  unsloth: {role: peer, peer: unsloth}
  unsloth-graphs: {extends: unsloth, role: peer, graph: true}
  unsloth-checkpoint: {extends: unsloth, role: peer, checkpoint: true}
  hf-float8: {role: peer, peer: float8}
  zero-offload: {role: peer, peer: offload}
