"""Intervals over seeds, at 99%: Student's t on one figure from each."""

import math
import statistics
from collections.abc import Sequence

from ..trials import Convergence
from .format_2 import UNKNOWN, student


def reach(values: Sequence[float]) -> float:
    """Half the width of the interval of the mean of two or more."""
    return student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))


def reach_of_logs(values: Sequence[float]) -> float:
    return reach(values) if len(values) > 1 else UNKNOWN


def saving(arm: Convergence, against: Convergence) -> tuple[float, float]:
    """The logarithm of how many times fewer tokens one arm needs, seed by seed, and its reach. No clock enters it."""
    pairs = zip(arm.reached, against.reached, strict=False)  # of two runs, one may have more seeds
    ratios = [math.log(theirs.tokens / ours.tokens) for ours, theirs in pairs if ours and theirs]
    return statistics.fmean(ratios), reach_of_logs(ratios)
