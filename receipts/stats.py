"""Rates, drift and the interval of a speed-up. Spreads are taken on logarithms, so they are relative."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from .schema import Arm, Sample, Verdict

DRIFT_WARNING = 0.03
# Two processes running the same code differ by about this much even when each is perfectly steady.
LEAST_SPREAD = 0.01
# Student's t at 95%, by the number of processes; 2.3 beyond the table. Its 12.7 and 4.3 for two and three would hide a
# twofold gain, so they are capped, and the drift that `interval` adds on top makes up the coverage.
STUDENT_T = {2: 3.0, 3: 3.0, 4: 3.0, 5: 2.8, 6: 2.6, 7: 2.4, 8: 2.4}


def rate(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.rate for sample in samples)


def drift(baseline: Arm) -> float | None:
    if not baseline.samples or not baseline.closing_samples:
        return None
    return rate(baseline.closing_samples) / rate(_processes(baseline)[0]) - 1


def interval(arm: Arm, against: Arm, baseline: Arm | None = None) -> tuple[float, float]:
    """Where the ratio of the two arms' rates lies, allowing for noise, the spread between processes and drift.

    Passes within a process are not independent, so each process counts as one observation. `baseline` (by default
    `against`) supplies the drift, and the spread between processes for an arm that ran only once.
    """
    baseline = baseline or against
    borrowed = _between_processes(baseline) or 0.0

    def uncertainty(of: Arm) -> float:
        between = _between_processes(of)
        spread = max(2 * _within_processes(of), 2 * LEAST_SPREAD, borrowed if between is None else between)
        return spread / math.sqrt(len({sample.round for sample in of.samples}))

    drifted = abs(math.log(max(1 + (drift(baseline) or 0.0), 1e-12)))
    widening = math.exp(min(math.hypot(uncertainty(arm), uncertainty(against)) + drifted, 100))
    ratio = rate(arm.samples) / rate(against.samples)
    return ratio / widening, ratio * widening


def verdict(low: float, high: float) -> Verdict:
    return "faster" if low > 1 else "slower" if high < 1 else "no difference"


def _processes(arm: Arm) -> list[list[Sample]]:
    rounds = defaultdict(list)
    for sample in arm.samples:
        rounds[sample.round].append(sample)
    return [rounds[index] for index in sorted(rounds)] + ([arm.closing_samples] if arm.closing_samples else [])


def _within_processes(arm: Arm) -> float:
    """The standard deviation of passes, from their median distance to their process's median."""
    distances = []
    for samples in _processes(arm):
        middle = rate(samples)
        distances += [abs(math.log(sample.rate / middle)) for sample in samples]
    return 1.4826 * statistics.median(distances)


def _between_processes(arm: Arm) -> float | None:
    medians = [math.log(rate(samples)) for samples in _processes(arm)]
    return STUDENT_T.get(len(medians), 2.3) * statistics.stdev(medians) if len(medians) > 1 else None
