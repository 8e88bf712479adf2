# @package _global_
# The small example shape of The Hidden Canopy's Canopy-Foundry repository.
model:
  name: canary
  source: null
  pretrained: false
  shape:
    vocab_size: 32000
    hidden_size: 128
    intermediate_size: 512
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    rope_theta: 10000.0
workload:
  batch_size: 1
  seq_len: 2048
