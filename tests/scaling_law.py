"""Workers of a time-to-loss run whose loss follows a formula, so that the right answer is known."""

import math
import random
from dataclasses import dataclass, field

from gpu_receipts.experiments.worker.messages import Result, Room
from gpu_receipts.receipts.schema import Arm, Device, Model, Sample

START = 7.0


@dataclass
class Law:
    """An arm that needs `1 / saving` of the baseline's steps, and takes them `speed` times as fast."""

    speed: float = 1.0
    saving: float = 1.0
    best_lr: float = 2e-3
    stable_below: float = math.inf
    held: int = 1

    def loss(self, seed, lr, steps):
        if lr >= self.stable_below:
            return None
        off = math.log2(lr / self.best_lr)
        return 2 + 0.01 * seed + 4 * (1 + self.saving * steps) ** -0.3 + 0.5 * off**2 / (4 + off**2)


@dataclass
class Studio:
    laws: dict = field(default_factory=dict)
    begun: list = field(default_factory=list)
    """The arm, seed, rate and steps of every trial."""
    launched: list = field(default_factory=list)
    alive: list = field(default_factory=list)
    at_a_trial: object = lambda name, count: None
    """May raise, or return a failed result."""
    slowness: object = lambda name, clock: 1.0
    """Multiplies the time of a pass that begins so many seconds into the run."""
    clock: float = 0.0
    evaluator_needs: int = 0
    """Of the device's 100 units of memory."""
    latest: float | None = None
    noise: random.Random = field(default_factory=lambda: random.Random(0))

    def launch(self, order):
        self.launched.append(order.name)
        return Worker(self, order.config, order.name)


class Worker:
    def __init__(self, studio, config, name):
        self.studio, self.config, self.name, self.law = studio, config, name, studio.laws.get(name, Law())
        studio.alive.append(self)

    def close(self):
        if self in self.studio.alive:
            self.studio.alive.remove(self)

    def ask(self, request, report):
        studio, law = self.studio, self.law
        match request.split():
            case ["describe"]:
                return Result(model=Model(architecture="llama", parameters=1), devices=[Device(type="gpu", name="A")])
            case ["initial", _]:
                return Result(loss=START, targets=5000)
            case ["latest"]:
                if studio.evaluator_needs + sum(one.law.held for one in studio.alive) > 100:
                    return Result(status="oom", reason="it is oom", crowded=True)
                return Result(loss=studio.latest, targets=5000)
            case ["start"]:
                if (free := 100 - sum(one.law.held for one in studio.alive)) < 0:
                    return Result(status="oom", reason="it is oom", crowded=True)
                row = Arm(name=self.name, role="candidate", status="ok", setup_seconds=2.0)
                row.features = [f"update={self.config.arm[self.name].update or 'adamw'}"]
                return Result(arm=row, room={"A": Room(held=law.held, free=free, total=100)})
            case ["begin", seed, lr, steps]:
                failure = studio.at_a_trial(self.name, len(studio.begun))
                self.trial, self.steps = (int(seed), float(lr), int(steps)), 0
                studio.begun.append((self.name, *self.trial))
                return failure or Result()
            case ["train", until]:
                steps, self.steps = int(until) - self.steps, int(until)
                studio.latest = law.loss(*self.trial[:2], self.steps)
                seconds = steps / 10 / law.speed * studio.noise.uniform(0.998, 1.002)
                seconds *= studio.slowness(self.name, studio.clock)
                studio.clock += seconds
                sample = Sample(tokens=steps * self.config.workload.tokens_per_step, steps=steps, seconds=seconds)
                return Result(sample=sample, steps=self.steps, peak_memory_bytes=2**30)
        raise AssertionError(request)
