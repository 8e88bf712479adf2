# @package _global_
# The shape of HuggingFaceTB/SmolLM2-135M.
model:
  name: smollm2-135m
  source: null
  pretrained: false
  shape:
    vocab_size: 49152
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    rope_theta: 100000.0
workload:
  batch_size: 4
  seq_len: 512
