# @package _global_
# A clip fed in real time, in frames of 1,280 samples (80 ms), under two profiles.
defaults: [command, _self_]

arms: [parity, fast]
unit: audio_seconds
inputs:
  clip: null # a WAV file; without one, espeak-ng speaks
protocol:
  warmup_steps: 0 # each stream begins with two warm-up frames instead

arm:
  parity:
    role: baseline
    argv: ["{python}", "{examples}/stream.py"]
    options:
      model: facebook/wav2vec2-base-960h
      clip: "{clip}"
      repeat: "{steps}"
      dtype: float32
      attention: eager
      fold-weight-norm: false
      pack-weights: false
  fast:
    extends: parity
    options:
      attention: sdpa # PARITY: eager
      fold-weight-norm: true # PARITY: false
      pack-weights: true # PARITY: false
