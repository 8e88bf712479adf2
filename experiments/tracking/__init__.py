"""A finished receipt as a run in W&B or TensorBoard."""
