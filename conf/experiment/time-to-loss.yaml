# @package _global_
# How long each arm takes to reach one held-out loss. See docs/time-to-loss.md.
family: time-to-loss
arms: [tuned, tuned-fp8, adamw-8bit, bf16-state, tuned-muon, hf-muon]

arm:
  tuned: {role: baseline, tuned: true}
  tuned-fp8: {extends: tuned, precision: fp8}
  adamw-8bit: {extends: tuned, update: adamw-8bit}
  bf16-state: {extends: tuned, update: bf16-state}
  tuned-muon: {extends: tuned, update: muon}
  hf-muon: {role: peer, peer: compile, update: muon}

  eager: {}
  hf-compile: {role: peer, peer: compile}
  hf-float8: {role: peer, peer: float8}

convergence:
  seeds: 3
  target_loss: null # null is the baseline's held-out loss after token_budget
  longest: 2 # an arm may train for this many times the budget
  points: 8 # evaluations in each trial
  held_out_tokens: null # a sixteenth of the budget, from 8,192 to 131,072; never over a tenth of the data

workload:
  lr: null # where each search begins: 2e-3; 2e-4 for pretrained weights; 1e-3 for an adapter
  total_steps: 200 # the budget, unless token_budget is given
  warmup_steps: null # a tenth of the run

protocol:
  resolution: 0.05 # arms within twice this of each other show no difference
