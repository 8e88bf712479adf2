"""Every derived figure, computed from the raw ones. The harness writes with this and `verify` checks with it."""

from . import stats
from .parity import judge
from .schema import Arm, Evidence, Parity, Projection, Receipt


def derive(receipt: Receipt) -> Receipt:
    """A copy with verdicts, rates, speed-ups, drift, utilization and projections filled in afresh."""
    receipt = receipt.model_copy(update={"arms": [_on_its_own(arm, receipt) for arm in receipt.arms]})
    baseline = receipt.baseline
    receipt.drift = stats.drift(baseline) if baseline else None
    if baseline and ranked(baseline):
        for arm in filter(ranked, receipt.arms):
            _against(arm, baseline)
    return receipt


def ranked(arm: Arm) -> bool:
    """Whether the arm's rate may be held against another's."""
    return arm.status == "ok" and bool(arm.samples) and bool(arm.parity.passed) and not arm.spilled


def _on_its_own(arm: Arm, receipt: Receipt) -> Arm:
    cleared = ("tokens_per_s", "speedup", "speedup_interval", "verdict", "utilization", "projection")
    arm = arm.model_copy(update=dict.fromkeys(cleared))
    if arm.parity.precision is None:
        arm.parity = Parity()
    else:
        arm.parity = judge(arm.parity, receipt.reference or Evidence(), arm.parity.precision)
        if arm.status in ("ok", "parity_failed"):
            arm.status = "ok" if arm.parity.passed else "parity_failed"
    arm.spilled = arm.device_memory_bytes is not None and (arm.peak_memory_bytes or 0) > arm.device_memory_bytes
    if not arm.samples:
        return arm
    arm.tokens_per_s = stats.rate(arm.samples)
    if arm.peak_flops and receipt.model and receipt.model.flops_per_token:
        arm.utilization = arm.tokens_per_s * receipt.model.flops_per_token / arm.peak_flops
    if receipt.token_budget and arm.setup_seconds is not None and ranked(arm):
        training = receipt.token_budget / arm.tokens_per_s
        arm.projection = Projection(
            tokens=receipt.token_budget,
            setup_seconds=arm.setup_seconds,
            training_seconds=training,
            seconds=arm.setup_seconds + training,
        )
    return arm


def _against(arm: Arm, baseline: Arm) -> None:
    arm.speedup = stats.rate(arm.samples) / stats.rate(baseline.samples)
    low, high = (1.0, 1.0) if arm is baseline else stats.interval(arm, baseline)
    arm.speedup_interval = [low, high]
    arm.verdict = "baseline" if arm is baseline else stats.verdict(low, high)
    if arm.projection and baseline.projection:
        arm.projection.speedup = baseline.projection.seconds / arm.projection.seconds
        arm.projection.rate_factor = arm.speedup
        arm.projection.setup_factor = arm.projection.speedup / arm.speedup
