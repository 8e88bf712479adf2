# @package _global_
# A plain Transformers script, with and without fused AdamW. A pattern reads its log.
defaults: [command, _self_]

arms: [plain, fused]
inputs:
  text: null # a UTF-8 file

arm:
  plain:
    role: baseline
    argv: ["{python}", "{examples}/train.py"]
    options: {model: HuggingFaceTB/SmolLM2-135M, text: "{text}", steps: "{steps}", batch-size: 1, seq-len: 128}
    pattern: '(?P<tokens>\d+) tokens, loss (?P<loss>\S+)'
  fused:
    extends: plain
    options: {fused: true}
  bf16:
    extends: fused
    options: {bf16: true}
