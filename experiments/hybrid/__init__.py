"""The OpenCL family: does this device help training, alone or together with the CPU?"""

from ..harness.bench import Family
from .bench import HybridBench, check_arms
from .settings import HybridConfig

FAMILY = Family(HybridConfig, HybridBench, check_arms)
