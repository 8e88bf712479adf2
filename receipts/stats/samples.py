"""What every method takes from an arm's samples."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from ..schema import Arm, Sample


def rate(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.rate for sample in samples)


def processes(arm: Arm) -> list[list[Sample]]:
    rounds = defaultdict(list)
    for sample in arm.samples:
        rounds[sample.round].append(sample)
    return [rounds[index] for index in sorted(rounds)] + ([arm.closing_samples] if arm.closing_samples else [])


def within_processes(arm: Arm) -> float:
    """The standard deviation of passes, from their median distance to their process's median."""
    distances = []
    for samples in processes(arm):
        middle = rate(samples)
        distances += [abs(math.log(sample.rate / middle)) for sample in samples]
    return 1.4826 * statistics.median(distances)


def closing_drift(baseline: Arm) -> float | None:
    if not baseline.samples or not baseline.closing_samples:
        return None
    return rate(baseline.closing_samples) / rate(processes(baseline)[0]) - 1
