# @package _global_
# Small enough for any CPU, with layers enough for a pipeline of eight stages.
model:
  name: tiny-deep
  source: null
  pretrained: false
  shape:
    vocab_size: 1024
    hidden_size: 256
    intermediate_size: 768
    num_hidden_layers: 8
    num_attention_heads: 4
    num_key_value_heads: 2
    rope_theta: 10000.0
workload:
  batch_size: 8
  seq_len: 64
