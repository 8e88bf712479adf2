"""Every derived figure, computed from the raw ones. The harness writes with this and `verify` checks with it."""

import itertools
import math
import statistics
from typing import Any

from . import stats
from .convergence import figures
from .evidence import Parity
from .families import family_of
from .gate import judge
from .schema import Arm, Projection, Receipt, Stream


def derive(receipt: Receipt) -> Receipt:
    """A copy with verdicts, rates, speed-ups, drift, utilization and projections filled in afresh."""
    yardsticks: dict[Any, Any] = {}
    arms = [_on_its_own(arm, judge(arm.parity, receipt, yardsticks), receipt) for arm in receipt.arms]
    receipt = receipt.model_copy(update={"arms": arms})
    baseline = receipt.baseline
    receipt.drift = stats.drift(receipt)
    if receipt.study:
        figures.derive(receipt, receipt.study)
    elif baseline and baseline.ranked:
        for arm in receipt.ranked:
            _against(arm, baseline, receipt)
    elif baseline and baseline.rate and receipt.evidence != "measured":
        for arm in receipt.arms:  # stated rates have a ratio, and no interval or verdict
            arm.speedup = arm.rate and arm.rate / baseline.rate
    if receipt.complete:
        family_of(receipt).derive(receipt)
    return receipt


def _on_its_own(arm: Arm, parity: Parity, receipt: Receipt) -> Arm:
    cleared = ["speedup", "speedup_interval", "verdict", "utilization", "projection", "stream"]
    cleared += ["tokens_per_s", "rtfx"] if receipt.evidence == "measured" else []
    arm = arm.model_copy(update=dict.fromkeys(cleared) | {"details": dict(arm.details)})
    arm.parity = parity
    if receipt.schema_version > 1 and arm.parity.precision and arm.parity.passed and len(arm.parity.after) < arm.rounds:
        arm.parity.passed = None  # the run stopped before the check that follows the timing
    if arm.parity.passed is not None and arm.status in ("ok", "parity_failed"):
        arm.status = "ok" if arm.parity.passed else "parity_failed"
    arm.unchecked = receipt.gate is not None and arm.status == "ok" and arm.parity.passed is None
    arm.spilled = arm.device_memory_bytes is not None and (arm.peak_memory_bytes or 0) > arm.device_memory_bytes
    if not arm.samples:
        return arm
    arm.stream = _stream(arm)
    if receipt.unit == "audio_seconds":
        arm.rtfx = stats.rate(arm.samples)
        return arm
    arm.tokens_per_s = stats.rate(arm.samples)
    if arm.peak_flops and receipt.model and receipt.model.flops_per_token:
        arm.utilization = arm.tokens_per_s * receipt.model.flops_per_token / arm.peak_flops
    if receipt.token_budget and arm.setup_seconds is not None and arm.ranked and not receipt.study:
        training = receipt.token_budget / arm.tokens_per_s
        arm.projection = Projection(
            tokens=receipt.token_budget,
            setup_seconds=arm.setup_seconds,
            training_seconds=training,
            seconds=arm.setup_seconds + training,
        )
    return arm


def _stream(arm: Arm) -> Stream | None:
    passes = [sample.packets for sample in arm.samples if sample.packets]
    if not passes:
        return None
    gaps = sorted(later - earlier for times in passes for earlier, later in itertools.pairwise(times))
    return Stream(
        packets=sum(map(len, passes)),
        first_packet_seconds=statistics.median(times[0] for times in passes),
        gap_median_seconds=statistics.median(gaps) if gaps else None,
        gap_p99_seconds=gaps[math.ceil(len(gaps) * 99 / 100) - 1] if gaps else None,  # a gap that really occurred
        real_time_factor=1 / stats.rate(arm.samples) if arm.samples[0].audio_seconds else None,
    )


def _against(arm: Arm, baseline: Arm, receipt: Receipt) -> None:
    found = stats.Ratio(1.0, 1.0, 1.0) if arm is baseline else stats.ratio(arm, baseline, receipt)
    arm.speedup, arm.speedup_interval = found.middle, found.interval
    arm.verdict = "baseline" if arm is baseline else stats.verdict(found, receipt)
    if arm.projection and baseline.projection:
        arm.projection.speedup = baseline.projection.seconds / arm.projection.seconds
        arm.projection.rate_factor = arm.speedup
        arm.projection.setup_factor = arm.projection.speedup / arm.speedup
