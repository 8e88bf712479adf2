"""The CPU and the device together: the same training at every split, and the choice of split."""

import json
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opencl.rig import ALIGNED, AWKWARD, device, random_batch, random_weights, reference_gradients
from support import worst_error

from gpu_receipts.optim import AdamWSettings, TrainStep
from gpu_receipts.optim.native.kernels import onednn
from gpu_receipts.optim.opencl import balance, host, peers
from gpu_receipts.optim.opencl.balance import CPU_ALONE, DEVICE_ALONE, Balance, Usage, Work, hybrid_trainer
from gpu_receipts.optim.opencl.peers import cpu_options
from gpu_receipts.optim.opencl.plan import Split
from gpu_receipts.optim.opencl.shared import Share, SharedTrainer
from gpu_receipts.optim.opencl.trainer import OpenCLTrainer
from gpu_receipts.optim.race import remembering

fractions = st.floats(0, 1)
CANARY_WORK = Work(sequences=1, length=2048, layers=6_291_456, output=24_576_000)


def shared(spec, share, mapped=True, **options):
    chosen = replace(device("cpu"), shares_memory=True) if mapped else replace(device(), shares_memory=False)
    return SharedTrainer(spec, random_weights(spec), share, device=chosen, **options)


@settings(max_examples=10)
@given(
    spec=st.sampled_from([ALIGNED, AWKWARD]),
    sequences=st.integers(1, 5),
    share=st.builds(Share, fractions, fractions),
    mapped=st.booleans(),
    micro_batch=st.sampled_from([None, 1, 2]),
)
@example(spec=ALIGNED, sequences=1, share=Share(1, 0.4), mapped=True, micro_batch=None)
@example(spec=ALIGNED, sequences=1, share=Share(0, 0.6), mapped=True, micro_batch=None)
@example(spec=ALIGNED, sequences=1, share=Share(1, 0), mapped=False, micro_batch=None)
@example(spec=AWKWARD, sequences=1, share=Share(0, 1), mapped=False, micro_batch=None)
@example(spec=ALIGNED, sequences=5, share=Share(0.6, 0.4), mapped=True, micro_batch=1)
@example(spec=AWKWARD, sequences=5, share=Share(0.4, 0.5), mapped=True, micro_batch=2)
@example(spec=ALIGNED, sequences=2, share=Share(0.5, 0.5), mapped=False, micro_batch=None)
def test_every_split_gives_the_whole_batchs_gradients(spec, sequences, share, mapped, micro_batch):
    cpu = {"cpu_micro_batch": 2 if spec is AWKWARD else None}
    cpu["cpu_kernels"] = ("cpu", "onednn") if micro_batch != 2 and onednn.available() else ("cpu",)
    trainer = shared(spec, share, mapped, micro_batch=micro_batch, **cpu)
    for seed in range(2):  # the second finds what the first left behind
        batch = random_batch(spec, sequences, 21, seed, documents=spec is AWKWARD)
        loss, expected = reference_gradients(spec, trainer.weights(), batch)
        assert worst_error(trainer.gradients(batch), expected) < 1e-4
        assert float(trainer.step(batch, 1e-2)) == pytest.approx(loss, rel=1e-5)


def test_guest_rows_beyond_what_can_be_put_off_are_still_counted(monkeypatch):
    monkeypatch.setattr(host, "PUT_OFF_ELEMENTS", 5 * ALIGNED.vocab)
    trainer, batch = shared(ALIGNED, Share(1, 0.2)), random_batch(ALIGNED, 1, 40)
    assert worst_error(trainer.gradients(batch), reference_gradients(ALIGNED, trainer.weights(), batch)[1]) < 1e-4


@pytest.mark.parametrize("mapped", [True, False])
def test_training_is_the_same_while_the_share_and_the_batch_change(mapped):
    trainer, alone = (
        shared(ALIGNED, Share(0.5, 0.5), mapped),
        TrainStep.from_weights(ALIGNED, random_weights(ALIGNED), cpu_options()),
    )
    for step, (sequences, share) in enumerate([(4, (0.5, 0.4)), (4, (0.25, 0.45)), (1, (1, 0.5)), (3, (0, 0.2))]):
        batch, trainer.share = random_batch(ALIGNED, sequences, 16, step), Share(*share)
        assert float(trainer.step(batch, 1e-3)) == pytest.approx(float(alone.step(batch, 1e-3)), rel=1e-5)
    assert worst_error(trainer.weights(), alone.weights()) < 1e-4


@pytest.mark.parametrize("size", [3.0, 1e19], ids=["large", "the norm overflows"])
@pytest.mark.parametrize("share", [None, Share(0.5, 0.5)], ids=["alone", "shared"])
def test_a_limit_of_zero_leaves_the_gradients_unclipped(share, size):
    settings, start = AdamWSettings(eps=size, weight_decay=0, max_grad_norm=0), random_weights(ALIGNED)
    trainer = shared(ALIGNED, share, settings=settings) if share else OpenCLTrainer(ALIGNED, start, settings, device())
    trainer.apply({name: torch.full_like(x, size) for name, x in start.items()}, 1.0)
    assert worst_error(trainer.weights(), {name: x - 0.5 for name, x in start.items()}) < 1e-5  # g / (|g| + eps)


def test_where_memory_is_shared_the_cpu_reads_the_devices_own_weights():
    trainer = shared(ALIGNED, Share(0.5, 0.5))
    slab = trainer.weight_slabs[0].storage.host
    assert slab.ctypes.data % 4096 == 0
    assert trainer._host.model.embedding.weight.data_ptr() == slab.ctypes.data


def test_each_side_has_work_queued_before_it_waits_for_the_other(monkeypatch):
    """The device's own rows are queued before the CPU's start, and its backward pass before they end."""
    trainer, events = shared(ALIGNED, Share(1, 0.5)), []
    plan, run = trainer.plan(16, Split(1, 8)), trainer.runtime.run
    names = {id(plan.output): "device output", id(plan.backward): "device backward"}
    monkeypatch.setattr(trainer.runtime, "run", lambda ops: (events.append(names.get(id(ops))), run(ops)))
    for name in ("guest_rows", "catch_up"):
        real = getattr(trainer._host, name)
        monkeypatch.setattr(
            trainer._host, name, lambda *args, name=name, real=real: (events.append(name), real(*args))[1]
        )
    trainer.step(random_batch(ALIGNED, 1, 16), 1e-3)
    assert list(filter(None, events)) == ["device output", "guest_rows", "device backward", "catch_up"]


@given(share=st.builds(Share, fractions, fractions), sequences=st.integers(1, 9), length=st.integers(1, 99))
def test_a_split_moves_at_most_one_sequence(share, sequences, length):
    split = share.split(sequences, length)
    assert 0 <= split.sequences <= sequences and 0 <= split.rows <= sequences * length
    assert abs(split.rows - split.sequences * length) <= length


def test_a_share_outside_the_range_is_refused():
    with pytest.raises(ValueError, match=r"from 0 to 1, found 1\.5"):
        Share(1.5, 0.5)


def simulate(work, device_seconds, cpu_seconds, overhead=0.0, cpu_slowed=1.0):
    """A search on a machine that behaves as predicted, but for a fixed cost and a CPU that the device slows."""

    def measure(share):
        cpu, fraction = cpu_seconds * cpu_slowed, work.fraction(share)
        step = work.predict(share.split(work.sequences, work.length), device_seconds, cpu) + overhead
        return Usage(step, cpu * (1 - fraction), device_seconds * fraction, 0.0)

    found = Balance(work, {DEVICE_ALONE: device_seconds, CPU_ALONE: cpu_seconds})
    found.search(measure)
    return found


@pytest.mark.parametrize(("device_seconds", "cpu_seconds", "layers"), [(1, 1.01, 1), (1, 3, 1), (3, 1, 0)])
def test_one_sequence_is_shared_through_the_output_layer(device_seconds, cpu_seconds, layers):
    found = simulate(CANARY_WORK, device_seconds, cpu_seconds)
    together = 1 / device_seconds + 1 / cpu_seconds
    assert found.chosen.layers == layers and 0 < found.chosen.output < 1
    assert 0.9 * together < 1 / found.seconds[found.chosen] <= together
    assert found.verdict.startswith("sharing helps")


def test_on_a_noisy_machine_the_share_rests_on_all_trials():
    work, noise, errors = replace(CANARY_WORK, sequences=16, length=32), random.Random(0), []

    def measure(share):
        device_seconds, cpu_seconds = (noise.lognormvariate(0, 0.15) for _ in range(2))
        step, fraction = work.predict(share.split(16, 32), device_seconds, cpu_seconds), work.fraction(share)
        return Usage(step, cpu_seconds * (1 - fraction), device_seconds * fraction, 0.0)

    for _ in range(20):
        found = Balance(work, {DEVICE_ALONE: 1.0, CPU_ALONE: 1.3})
        found.search(measure)
        errors.append(abs(work.fraction(found.chosen) - 0.5))
    assert sum(errors) / len(errors) < 0.025  # one trial alone is off by 0.04 on average


def test_the_share_follows_the_rates_measured_while_sharing():
    work = replace(CANARY_WORK, sequences=8)
    assert simulate(work, 1, 1).chosen == Share(0.5, 0.5)
    assert simulate(work, 1, 1, cpu_slowed=3).chosen == Share(0.75, 0.75)


@pytest.mark.parametrize(
    ("seconds", "chosen", "side"), [((0.004, 0.3), DEVICE_ALONE, "OpenCL device"), ((9, 0.1), CPU_ALONE, "CPU")]
)
def test_where_sharing_loses_one_side_gets_nothing(seconds, chosen, side):
    found = simulate(CANARY_WORK, *seconds, overhead=0.003)
    assert len(found.seconds) > 2
    assert (found.chosen, found.verdict) == (chosen, f"sharing does not help here: the {side} alone is best")


@pytest.mark.parametrize("fastest", [OpenCLTrainer, TrainStep, SharedTrainer])
def test_the_fastest_trainer_is_returned_untrained(fastest, monkeypatch):
    real = balance.measure_usage

    def rigged(trainer, batch):
        return replace(real(trainer, batch, samples=1), step=1.0 if type(trainer) is fastest else 2.0)

    monkeypatch.setattr(balance, "measure_usage", rigged)
    weights, batch = random_weights(ALIGNED), random_batch(ALIGNED, 2, 16)
    with remembering(choices := {}):
        trainer, found = hybrid_trainer(ALIGNED, weights, batch, device=device("cpu"))
    monkeypatch.setattr(balance, "measure_usage", lambda *_: pytest.fail("timed again"))
    with remembering(json.loads(json.dumps(choices))):
        again, replayed = hybrid_trainer(ALIGNED, weights, batch, device=device("cpu"))
    assert (type(again), replayed) == (fastest, found)
    fresh = TrainStep.from_weights(ALIGNED, weights, cpu_options())
    assert type(trainer) is fastest
    for step in (trainer, fresh):
        step.step(random_batch(ALIGNED, 2, 16, seed=1), 1e-3)
    assert worst_error(trainer.weights(), fresh.weights()) < 1e-4


def test_a_model_too_large_for_the_device_trains_on_the_cpu():
    small = device().within(memory_bytes=2**20)
    trainer, found = hybrid_trainer(ALIGNED, random_weights(ALIGNED), random_batch(ALIGNED, 1, 8), device=small)
    assert type(trainer) is TrainStep and "does not fit the OpenCL device, so the CPU trains alone" in found.verdict
    assert "brings the memory in use" in found.refused[0]


@pytest.mark.parametrize(("sequences", "quickest"), [(1, 1), (6, 6), (6, 2), (16, 4), (16, 1)])
def test_the_cpu_takes_its_quickest_micro_batch(sequences, quickest, monkeypatch):
    now = [0.0]

    def step(self, batch, lr):
        now[0] += 0.1 if len(self._micro_batches()[0][0]) == quickest else 0.2

    monkeypatch.setattr(TrainStep, "step", lambda self, batch, lr: (self._upload(batch), step(self, batch, lr)))
    batch = random_batch(ALIGNED, sequences, 4)
    best = partial(peers.best_cpu_micro_batch, ALIGNED, random_weights(ALIGNED), batch, lambda: now[0])
    with remembering({}):
        assert best() == quickest
        first, quickest, before = quickest, 3, now[0]
        assert (best(), now[0]) == (first, before)


@pytest.mark.parametrize(
    ("length", "left", "timed"), [(2048, None, {4}), (8193, None, set()), (4, 3, {3}), (4, 0, set())]
)
def test_the_search_times_no_more_sequences_than_the_cpu_could_take_at_once(length, left, timed, monkeypatch):
    seen = set()
    monkeypatch.setattr(TrainStep, "step", lambda self, batch, lr: seen.add(len(batch.ids)))
    batch = random_batch(ALIGNED, 9, length)
    size = peers.best_cpu_micro_batch(ALIGNED, random_weights(ALIGNED), batch, sequences=left)
    assert seen == timed and 1 <= size <= max(timed, default=1)
