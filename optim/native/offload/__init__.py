"""Training with most of the state in the host's memory: the matrices, AdamW, and the inputs of recomputed blocks."""

from .adamw import OffloadedAdamW
from .matrices import bring_home, offload
from .parking import Parking

__all__ = ["OffloadedAdamW", "Parking", "bring_home", "offload"]
