"""Rates, drift, and the ratio of two arms with its interval and verdict, by the method of each receipt's format."""

import math
from typing import NamedTuple

from ..schema import Arm, Receipt, Verdict
from . import format_1, format_2, seeds
from .samples import closing_drift, rate

DRIFT_WARNING = 0.03
RESOLUTION = 0.03  # for a receipt that states none
MOST_GROWTH = 50  # of a suggested budget: a few passes say too little about how many more are needed


class Ratio(NamedTuple):
    middle: float
    low: float
    high: float

    @classmethod
    def reaching(cls, middle: float, below: float, above: float) -> "Ratio":
        """`below` and `above` are logarithms."""
        return cls(middle, middle / math.exp(min(below, 100)), middle * math.exp(min(above, 100)))

    @property
    def interval(self) -> list[float]:
        return [self.low, self.high]

    @property
    def reach(self) -> float:
        """The logarithm of the longer side."""
        return math.log(max(self.high / self.middle, self.middle / self.low))

    def over(self, other: "Ratio") -> "Ratio":
        """The ratio of two ratios that were measured apart."""
        below = math.hypot(math.log(self.middle / self.low), math.log(other.high / other.middle))
        above = math.hypot(math.log(self.high / self.middle), math.log(other.middle / other.low))
        return self.reaching(self.middle / other.middle, below, above)

    def verdict(self, resolution: float) -> Verdict:
        if not self.low <= 1 <= self.high:
            return "faster" if self.low > 1 else "slower"
        return "no difference" if max(self.high - 1, 1 - self.low) <= 2 * resolution else "inconclusive"


def ratio(arm: Arm, against: Arm, receipt: Receipt, its_receipt: Receipt | None = None) -> Ratio:
    """One arm's pace over another's. `its_receipt` holds the second arm, where that is another run."""
    gain = throughput(arm, against, receipt, its_receipt)
    if not (arm.convergence and against.convergence):
        return gain
    cost, reach = seeds.saving(against.convergence, arm.convergence)
    return gain.over(Ratio.reaching(math.exp(cost), reach, reach))


def throughput(arm: Arm, against: Arm, receipt: Receipt, its_receipt: Receipt | None = None) -> Ratio:
    """One arm's rate over another's. In a study, arms of one group take turns even where the groups cannot."""
    other = its_receipt or receipt
    if other is receipt and (receipt.took_turns or receipt.study) and (found := format_2.paired(arm, against)):
        return Ratio.reaching(math.exp(found[0]), *found[1:])
    if receipt.schema_version == other.schema_version == 1:
        runs = [receipt] if other is receipt else [receipt, other]
        reach = max(format_1.reach(_timed_baseline(run) or against, arm, against) for run in runs)
    else:
        reach = math.hypot(_reach(arm, receipt), _reach(against, other))
    if other is receipt and receipt.study and not any(one.closing_samples for one in receipt.arms):
        reach += format_2.UNKNOWN  # nothing shows how the machine changed between the two
    return Ratio.reaching(rate(arm.samples) / rate(against.samples), reach, reach)


def speedup(arm: Arm | None) -> Ratio | None:
    """As the receipt stores it."""
    return Ratio(arm.speedup, *arm.speedup_interval) if arm and arm.speedup and arm.speedup_interval else None


def verdict(found: Ratio, receipt: Receipt) -> Verdict:
    """As the receipt stores it. Format 1 has no `inconclusive`."""
    return found.verdict(math.inf if receipt.schema_version == 1 else resolution(receipt))


def resolution(*receipts: Receipt) -> float:
    """The coarsest that these runs asked for."""
    return max((receipt.timing.resolution for receipt in receipts if receipt.timing), default=RESOLUTION)


def needed_reach(resolution: float) -> float:
    """A little under the resolution, so that an interval this narrow is never inconclusive."""
    return math.log1p(2 * resolution) / 2


def settling(reach: float, receipt: Receipt) -> str:
    """The overrides with which an interval of this reach would come within the receipt's resolution."""
    rounds = max(min((arm.rounds for arm in receipt.arms if arm.samples), default=1), 1)
    needed, steady = needed_reach(resolution(receipt)), format_2.BETWEEN_PROCESSES
    more = min(max(math.ceil((steady / max(0.75 * needed, 1e-6)) ** 2), rounds), 100)
    growth = max(reach**2 - steady**2 / rounds, 0.0) / max(needed**2 - steady**2 / more, 1e-12)
    spent = receipt.timing.seconds if receipt.timing else 0.0
    budget = max(math.ceil(spent * min(max(1.5 * growth, 2), MOST_GROWTH) / 30), 1) * 30
    return f"protocol.budget_s={budget}" + f" protocol.rounds={more}" * (more > rounds)


def drift(receipt: Receipt) -> float | None:
    if not (baseline := _timed_baseline(receipt)):
        return None
    if receipt.took_turns and (third := len(baseline.samples) // 3):
        return rate(baseline.samples[-third:]) / rate(baseline.samples[:third]) - 1
    return closing_drift(baseline)


def _timed_baseline(receipt: Receipt) -> Arm | None:
    """In a study, the arm that was timed again at the end stands in for a baseline that could not be."""
    baseline = next((arm for arm in receipt.arms if receipt.study and arm.closing_samples), receipt.baseline)
    return baseline if baseline and baseline.samples else None


def _reach(arm: Arm, receipt: Receipt) -> float:
    if receipt.schema_version == 1:
        return format_1.reach(_timed_baseline(receipt) or arm, arm)
    return format_2.reach(arm, _timed_baseline(receipt), receipt.took_turns)
