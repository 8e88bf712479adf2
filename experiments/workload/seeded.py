"""Random integers that are the same on every machine and NumPy version."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def hashed(*keys: ArrayLike) -> NDArray[np.uint64]:
    """64 well-mixed bits for each combination of the broadcast keys, by SplitMix64's finalizer."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = (state ^ np.asarray(key).astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state
