import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.harness.experiment import turns
from gpu_receipts.experiments.machine.peaks import peak_flops
from gpu_receipts.experiments.worker.timing import Timer
from gpu_receipts.receipts import stats
from gpu_receipts.receipts.schema import Arm, Sample


class QueuedDevice:
    """Takes work at once, and moves the clock only when it is waited for."""

    def __init__(self, durations):
        self.now, self.queued, self.durations = 0.0, 0.0, iter(durations)

    def step(self):
        self.queued += next(self.durations)
        return 1000

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def timer(self):
        return Timer(self.synchronize, lambda: self.now, joules=lambda: 300 * self.now)


def test_warm_up_is_set_up_and_passes_are_long_enough():
    device = QueuedDevice([10] * 3 + [0.1] * 1000)
    timer = device.timer()
    timer.warm_up(device.step, 3)
    samples = list(timer.passes(device.step, 7, min_seconds=1.0))
    assert timer.setup_seconds == pytest.approx(30)
    assert stats.rate(samples) == pytest.approx(10_000)
    assert len(samples) == 7
    assert min(sample.seconds for sample in samples) > 0.99
    assert timer.energy_joules == pytest.approx(300 * sum(sample.seconds for sample in samples))


def test_queued_work_is_waited_for_and_earlier_work_is_not_charged():
    device = QueuedDevice([5, 0.1])
    device.step()
    (sample,) = device.timer().passes(device.step, 1, min_seconds=0)
    assert sample.seconds == pytest.approx(0.1)


def experiment(rate_of, rounds=1):
    """Two arms in the harness's own order. `rate_of(name, turn number)` gives one pass's rate."""
    arms = {
        "eager": Arm(name="eager", role="baseline", status="ok"),
        "bf16": Arm(name="bf16", role="candidate", status="ok"),
    }
    for number, turn in enumerate(PLANS[rounds]):
        samples = [Sample(tokens=1000, seconds=1000 / rate_of(turn.name, number), round=turn.round) for _ in range(7)]
        (arms[turn.name].closing_samples if turn.closing else arms[turn.name].samples).extend(samples)
    return arms["bf16"], arms["eager"]


PLANS = {rounds: turns(compose(["arms=[bf16,eager]", f"protocol.rounds={rounds}"])) for rounds in (1, 3)}


def noisy(seed, pass_noise, process_noise, gain=1.0):
    generator = random.Random(seed)
    offsets = [generator.gauss(0, process_noise) for _ in range(7)]
    return lambda name, turn: math.exp(offsets[turn] + generator.gauss(0, pass_noise)) * (gain if name == "bf16" else 1)


def test_rounds_rotate_and_the_baseline_opens_and_closes():
    assert [turn.name for turn in PLANS[3]] == ["eager", "bf16", "bf16", "eager", "eager", "bf16", "eager"]
    assert [turn.closing for turn in PLANS[1]] == [False, False, True]


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_steadily_slowing_clock_shows_drift_and_no_winner(rounds):
    passes = iter(range(1000))
    arm, baseline = experiment(lambda name, turn: 1 / (1 + 0.01 * next(passes)), rounds)
    assert stats.drift(baseline) < -stats.DRIFT_WARNING
    assert stats.verdict(*stats.interval(arm, baseline)) == "no difference"


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize("noise", [(0.05, 0.0), (0.03, 0.03), (0.005, 0.015)])
def test_identical_arms_read_no_difference(noise, rounds):
    verdicts = [stats.verdict(*stats.interval(*experiment(noisy(seed, *noise), rounds))) for seed in range(100)]
    assert verdicts.count("no difference") >= 90


@pytest.mark.parametrize(("gain", "expected"), [(1.15, "faster"), (0.85, "slower")])
def test_a_real_difference_is_found(gain, expected):
    verdicts = [stats.verdict(*stats.interval(*experiment(noisy(seed, 0.01, 0.01, gain)))) for seed in range(100)]
    assert verdicts.count(expected) >= 90


@given(st.integers(0, 10**6), st.floats(0, 0.3), st.floats(0, 0.3), st.floats(0.01, 100), st.sampled_from([1, 3]))
def test_the_interval_holds_the_ratio_and_inverts_with_it(seed, pass_noise, process_noise, gain, rounds):
    arm, baseline = experiment(noisy(seed, pass_noise, process_noise, gain), rounds)
    low, high = stats.interval(arm, baseline)
    assert low < stats.rate(arm.samples) / stats.rate(baseline.samples) < high
    assert stats.interval(baseline, arm, baseline) == pytest.approx((1 / high, 1 / low))


def test_a_gpu_outside_the_table_has_a_reason_and_no_peak():
    assert peak_flops("NVIDIA H200", "bf16", 2) == (1978e12, None)
    peak, reason = peak_flops("NVIDIA H200 NVL", "bf16")
    assert peak is None
    assert "NVIDIA H200 NVL" in reason
