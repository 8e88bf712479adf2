"""Decide from measured steps how to share the work between the CPU and a device, or not to share it."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from typing import Any

import pyopencl as cl
from torch import Tensor

from ..batch import Batch
from ..native.step import TrainStep
from ..native.tuned import cpu_kernels
from ..race import decided
from ..spec import ModelSpec
from ..trainer import AdamWSettings, Trainer
from .devices import Device, choose_device
from .driver.memory import DeviceMemoryError
from .driver.runtime import TRANSFER
from .peers import best_cpu_micro_batch, cpu_options
from .plan import Split
from .shared import Share, SharedTrainer
from .tiles import Tuning
from .trainer import OpenCLTrainer

DEVICE_ALONE, CPU_ALONE = Share(1, 1), Share(0, 0)
LEAST_GAIN = 1.03
"""Sharing is chosen only where it beats the faster side by more than a short measurement's noise."""
MOST_TRIALS = 10
SETTLED = 0.02
"""Trials go on until the ratio of the two sides' speeds is known to about this share."""
SAMPLE_SECONDS = 0.02
DOES_NOT_FIT = DeviceMemoryError, cl.MemoryError
"""By our own count, or by the driver's where other programs hold some of the memory."""


@dataclass(frozen=True)
class Usage:
    """Seconds in one step. Transfers are what the device's queue spends on copies and mappings."""

    step: float
    cpu_busy: float
    device_busy: float
    transfers: float


@dataclass(frozen=True)
class Work:
    """A batch's shape, and the FLOPs of one token in the layers and in the output layer."""

    sequences: int
    length: int
    layers: int
    output: int

    @classmethod
    def of(cls, spec: ModelSpec, sequences: int, length: int) -> "Work":
        output = 6 * spec.hidden * spec.vocab
        return cls(sequences, length, spec.flops_per_token(length) - output, output)

    def fraction(self, share: Share) -> float:
        """Of all FLOPs, on the device."""
        return (share.layers * self.layers + share.output * self.output) / (self.layers + self.output)

    def best_share(self, device_seconds: float, cpu_seconds: float) -> Share:
        """The true sharing that should end first, given how long each side would take for the whole batch."""
        tokens, grain = self.sequences * self.length, max(1, min(32, self.length // 8))
        splits = [
            Split(whole, rows)
            for whole in range(self.sequences + 1)
            for rows in range(whole * self.length - self.length // grain * grain, (whole + 1) * self.length + 1, grain)
            if 0 <= rows <= tokens and (whole, rows) not in ((0, 0), (self.sequences, tokens))
        ]
        best = min(splits, key=lambda split: self.predict(split, device_seconds, cpu_seconds))
        return Share(best.sequences / self.sequences, best.rows / tokens)

    def predict(self, split: Split, device_seconds: float, cpu_seconds: float) -> float:
        """A step's seconds. The lender's backward pass waits for the rows that it gave to the helper."""
        tokens = self.sequences * self.length
        border, flops = split.sequences * self.length, tokens * (self.layers + self.output)
        sides = [(border, device_seconds / flops), (tokens - border, cpu_seconds / flops)]
        (lender_tokens, lender), (helper_tokens, helper) = sides if split.rows <= border else sides[::-1]
        moved, forward = abs(split.rows - border), self.layers / 3
        lent_at, helper_ready = lender * forward * lender_tokens, helper * forward * helper_tokens
        helping_from = max(lent_at, helper_ready) if moved else helper_ready
        returned_at = helping_from + helper * self.output * moved * 2 / 3 if moved else 0.0
        lender_ready = lent_at + lender * self.output * (lender_tokens - moved)
        return max(
            max(lender_ready, returned_at) + lender * 2 * forward * lender_tokens,
            helping_from + helper * (self.output * (moved + helper_tokens) + 2 * forward * helper_tokens),
        )


@dataclass
class Balance:
    """The seconds a step took with each share that was tried."""

    work: Work
    seconds: dict[Share, float] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    """Why a trial did not fit the device."""
    predicted: Share | None = None
    """The best by all trials together."""
    noise: float = 0.0
    """The relative spread, between trials, of the ratio of the two sides' speeds."""

    @property
    def chosen(self) -> Share:
        """Another share must beat the predicted one by more than the noise, or the luckiest trial would win."""
        shares = [share for share in self.seconds if share not in (DEVICE_ALONE, CPU_ALONE)]
        shares.sort(key=lambda share: self.seconds[share] * (1 if share == self.predicted else 1 + 2 * self.noise))
        rivals = [share for share in self.seconds if share not in shares[1:]]
        return min(rivals, key=lambda share: self.seconds[share] * (LEAST_GAIN if share in shares else 1))

    @property
    def fits_device(self) -> bool:
        return DEVICE_ALONE in self.seconds

    @property
    def verdict(self) -> str:
        if not self.fits_device:
            return "sharing does not help here: the model does not fit the OpenCL device, so the CPU trains alone"
        if self.chosen not in (DEVICE_ALONE, CPU_ALONE):
            return f"sharing helps: the OpenCL device does {self.work.fraction(self.chosen):.0%} of the work"
        return f"sharing does not help here: the {'CPU' if self.chosen == CPU_ALONE else 'OpenCL device'} alone is best"

    def search(self, measure: Callable[[Share], Usage]) -> None:
        """Both sides' times alone are known. The mean of all trials replaces them, for the two slow each other."""
        device, cpu = self.seconds[DEVICE_ALONE], self.seconds[CPU_ALONE]
        paces: list[tuple[float, float]] = []
        steps: dict[Share, list[float]] = {}
        for _ in range(MOST_TRIALS):
            share = self.work.best_share(device, cpu)
            if share in steps and self.noise <= SETTLED * math.sqrt(len(paces)):
                self.predicted = share
                break
            usage, fraction = measure(share), self.work.fraction(share)
            steps.setdefault(share, []).append(usage.step)
            self.predicted, self.seconds[share] = share, statistics.median(steps[share])
            paces.append((max(usage.device_busy, 1e-9) / fraction, usage.cpu_busy / (1 - fraction)))
            device, cpu = (statistics.fmean(side) for side in zip(*paces, strict=True))
            self.noise = statistics.pstdev((a / device - b / cpu) for a, b in paces)


def measure_usage(trainer: Trainer, batch: Batch, samples: int = 3) -> Usage:
    """The median of a few samples after a warm-up step. This trains, at a rate of 0, so the moments change."""

    def run(steps: int) -> tuple[float, float]:
        """Seconds a step, in all and inside `step` but not waiting."""
        waited, start = getattr(trainer, "waited_seconds", 0.0), time.perf_counter()
        for _ in range(steps):
            trainer.step(batch, 0.0)
        busy = time.perf_counter() - start - (getattr(trainer, "waited_seconds", 0.0) - waited)
        trainer.synchronize()
        return (time.perf_counter() - start) / steps, busy / steps

    def sample(steps: int) -> Usage:
        if not isinstance(trainer, OpenCLTrainer):
            seconds, _ = run(steps)
            return Usage(seconds, seconds, 0.0, 0.0)
        with trainer.runtime.profile() as log:
            seconds, busy = run(steps)
        transfers = sum(taken for name, taken in log if name == TRANSFER) / steps
        kernels = sum(taken for name, taken in log if name != TRANSFER) / steps
        return Usage(seconds, busy if isinstance(trainer, SharedTrainer) else 0.0, kernels, transfers)

    run(1)
    found = [sample(1)]
    if (steps := int(SAMPLE_SECONDS / found[0].step)) > 1:
        found = []
    found += [sample(max(steps, 1)) for _ in range(samples - len(found))]
    return Usage(*(statistics.median(values) for values in zip(*(vars(u).values() for u in found), strict=True)))


def hybrid_trainer(
    spec: ModelSpec,
    weights: Mapping[str, Tensor],
    example: Batch,
    settings: AdamWSettings | None = None,
    device: Device | None = None,
    *,
    tuning: Tuning | None = None,
    micro_batch: int | None = None,
) -> tuple[Trainer, Balance]:
    """Time each side alone and a few shares on `example`, and return an untrained trainer for the fastest.

    Where sharing does not help, that is the one side's own trainer, which carries none of the cost of sharing.
    A model that does not fit the device gets the CPU's. Without `micro_batch`, the CPU takes its quickest.
    """
    device, work = device or choose_device(), Work.of(spec, *example.ids.shape)
    kernels = cpu_kernels(spec, (work.sequences, work.length))
    on_cpu = micro_batch or best_cpu_micro_batch(spec, weights, example, kernels=kernels)

    def build(share: Share) -> Trainer:
        if share == CPU_ALONE:
            return TrainStep.from_weights(spec, weights, cpu_options(on_cpu, kernels), settings)
        if share == DEVICE_ALONE:
            return OpenCLTrainer(spec, weights, settings, device, tuning=tuning, micro_batch=micro_batch)
        cpu: dict[str, Any] = {"cpu_micro_batch": on_cpu, "cpu_kernels": kernels}
        return SharedTrainer(spec, weights, share, settings, device, tuning=tuning, micro_batch=micro_batch, **cpu)

    def race() -> dict[str, Any]:
        found = Balance(work, {CPU_ALONE: measure_usage(build(CPU_ALONE), example).step})
        try:
            found.seconds[DEVICE_ALONE] = measure_usage(build(DEVICE_ALONE), example).step
            found.search(lambda share: measure_usage(build(share), example))
        except DOES_NOT_FIT as error:
            found.refused.append(str(error))
        trials = [[*astuple(share), seconds] for share, seconds in found.seconds.items()]
        predicted = found.predicted and list(astuple(found.predicted))
        return {"trials": trials, "refused": found.refused, "predicted": predicted, "noise": found.noise}

    kept = decided(f"opencl share {work.sequences}x{work.length} {spec.outline}", race)
    seconds = {Share(layers, output): taken for layers, output, taken in kept["trials"]}
    balance = Balance(work, seconds, kept["refused"], kept["predicted"] and Share(*kept["predicted"]), kept["noise"])
    return build(balance.chosen), balance
