name: tensorboard
dir: null # null is a tensorboard folder in `out`
timeout_s: 120
