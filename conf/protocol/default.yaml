passes: 7 # at least
rounds: 1
min_pass_s: null # 0.05 for an arm on a CPU, and otherwise 0.5
resolution: 0.03 # timing goes on until every speed-up is known this closely,
budget_s: 120 # or this much time is spent
warmup_steps: 3
parity_steps: 5
timeout_s: 1200 # for an arm's set-up and checks, for each pass, and for each run of an outside program
reference_timeout_s: 7200
