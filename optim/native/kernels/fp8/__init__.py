"""Kernels that write fp8."""
