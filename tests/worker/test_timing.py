from functools import partial
from types import SimpleNamespace

import pytest

from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.harness.training import TrainingBench
from gpu_receipts.experiments.machine.peaks import peak_flops
from gpu_receipts.experiments.worker import measure
from gpu_receipts.experiments.worker.job import Job, Subject
from gpu_receipts.experiments.worker.measure import _of_ranks
from gpu_receipts.experiments.worker.messages import Room
from gpu_receipts.experiments.worker.meters import Meter
from gpu_receipts.experiments.worker.timing import Timer
from gpu_receipts.receipts import stats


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
    samples = [timer.one_pass(device.step, min_seconds=1.0) for _ in range(7)]
    assert timer.setup_seconds == pytest.approx(30)
    assert stats.rate(samples) == pytest.approx(10_000)
    assert len(samples) == 7
    assert min(sample.seconds for sample in samples) > 0.99
    assert timer.energy_joules == pytest.approx(300 * sum(sample.seconds for sample in samples))


def test_queued_work_is_waited_for_and_earlier_work_is_not_charged():
    device = QueuedDevice([5, 0.1])
    device.step()
    sample = device.timer().one_pass(device.step, min_seconds=0)
    assert sample.seconds == pytest.approx(0.1)


def test_a_slow_spell_does_not_shorten_later_passes():
    device = QueuedDevice([0.1] * 11 + [0.5] * 1000)
    timer = device.timer()
    timer.warm_up(device.step, 1)
    assert [timer.one_pass(device.step, 0.99).steps for _ in range(3)] == [10, 10, 10]


def test_a_pass_lasts_until_its_last_loss_is_read(tmp_path, monkeypatch):
    """Here the work is done only when a loss is read, and `synchronize` does nothing."""
    device = QueuedDevice([0.1] * 100)

    class Loss:
        def __float__(self):
            device.synchronize()
            return 1.0

    trainer = SimpleNamespace(step=lambda batch, lr: device.step() and Loss(), synchronize=lambda: None)
    monkeypatch.setattr(measure, "_builder", lambda job, runner: lambda job: Subject(trainer, "fp32", Meter()))
    monkeypatch.setattr(measure, "Timer", partial(Timer, clock=lambda: device.now))
    config = compose(["arms=[eager]", "data.max_tokens=64", "protocol.min_pass_s=0.25"])
    TrainingBench(config).write_inputs(tmp_path)
    measurement = measure.Measurement(Job(config, "eager", config.arm["eager"], tmp_path), "")
    measurement.start(check=False)
    sample = measurement.time().sample
    assert (sample.steps, sample.seconds) == (3, pytest.approx(0.3))


def test_a_gpu_outside_the_table_has_a_reason_and_no_peak():
    assert peak_flops("NVIDIA H200", "bf16", 2) == (1978e12, None)
    peak, reason = peak_flops("NVIDIA H200 NVL", "bf16")
    assert peak is None
    assert "NVIDIA H200 NVL" in reason


def test_ranks_add_up_their_memory_only_where_they_share_it():
    rooms = [Room(held=held, free=50, total=80, place=place) for held, place in ((10, "a"), (15, "b"), (8, "a"))]
    assert (_of_ranks(rooms).held, _of_ranks(rooms[:2]).held) == (18, 15)
