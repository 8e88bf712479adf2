"""Single-device optimizations: each a part that works alone, and `TrainStep`, which puts them together."""
