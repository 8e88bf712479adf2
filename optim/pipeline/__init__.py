"""Pipeline-parallel training on PyTorch's and DeepSpeed's engines. `plan` and `timeline` import no torch."""
