"""The single-device family: a ladder of optimizations, and the peers that users would pick instead."""

from ..harness.asking import probe
from ..harness.bench import Family
from .bench import NativeBench, check_arms
from .settings import NativeConfig

FAMILY = Family(NativeConfig, NativeBench, lambda config, cuda, opencl: probe(check_arms, config))
