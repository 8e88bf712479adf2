passes: 7
rounds: 1
min_pass_s: 0.5
warmup_steps: 3
parity_steps: 5
timeout_s: 1200 # for each arm's process
reference_timeout_s: 7200
