# For trying a config out. Its intervals are wide.
defaults:
  - default
  - _self_

passes: 3
min_pass_s: 0.05
resolution: 0.05
budget_s: 10
parity_steps: 3
