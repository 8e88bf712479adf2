"""Training with most of the state in the host's memory: the matrices, AdamW, and the inputs of recomputed blocks."""

from .adamw import OffloadedAdamW
from .matrices import Offloaded, bring_home, offload

__all__ = ["Offloaded", "OffloadedAdamW", "bring_home", "offload"]
