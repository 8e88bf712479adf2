# For trying a config out. Its intervals are wide.
defaults:
  - default
  - _self_

passes: 3
min_pass_s: 0.05
parity_steps: 3
