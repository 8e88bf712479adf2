"""Triton kernels. Offsets are 64-bit throughout, so a tensor may hold more than 2**31 elements."""
