# @package _global_
# Two speech-recognition engines on one clip: RTFx as the median of 7 passes after one warm-up, transcripts compared.
defaults: [command, _self_]

arms: [fp32, int8]
unit: audio_seconds
inputs:
  clip: null # a WAV file; without one, espeak-ng speaks
protocol:
  warmup_steps: 1

arm:
  fp32:
    role: baseline
    argv: ["{python}", "{examples}/transcribe.py"]
    options: {model: openai/whisper-tiny, clip: "{clip}", language: en, repeat: "{steps}", precision: fp32}
  int8:
    extends: fp32
    options: {precision: int8}
