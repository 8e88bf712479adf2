# @package _global_
# Small enough for any CPU.
model:
  name: tiny
  source: null
  pretrained: false
  shape:
    vocab_size: 1024
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    rope_theta: 10000.0
workload:
  batch_size: 8
  seq_len: 128
