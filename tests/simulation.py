"""Workers that answer at once, at rates that a test chooses. All the rest of a run is real."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gate_evidence import AFTER, EVIDENCE

from gpu_receipts.experiments.worker.messages import Result, Room
from gpu_receipts.receipts import store
from gpu_receipts.receipts.derive import derive
from gpu_receipts.receipts.evidence import Evidence, Parity
from gpu_receipts.receipts.schema import Arm, Device, Environment, Model, Receipt, Sample, Timing

SMALL = ("device=cpu", "data.max_tokens=64", "protocol.passes=3", "protocol.parity_steps=3")
HOSTILE = ["<script>alert(1)</script>", "=1+1", "[a](b) | *c* `d`", "\x1b[2J[bold]x", "@SUM(1)\r\nnext", "$\\frac{$"]


def evidence(steps=3):
    return Evidence(**EVIDENCE | {"losses": [*EVIDENCE["losses"], *[4.0] * steps][:steps]})


def arm(name, rate=1000.0, role="candidate", noise=0.005, **changes):
    samples = [Sample(tokens=8192, seconds=8192 / rate * (1 + noise) ** power) for power in (0, 1, -1)]
    values = {
        "status": "ok",
        "samples": samples,
        "parity": Parity(**EVIDENCE, precision="fp32", after=[AFTER]),
        "setup_seconds": 2.0,
    }
    values |= {"peak_memory_bytes": 2**30, "closing_samples": samples if role == "baseline" else []}
    return Arm(name=name, role=role, **values | changes)


def stopped(name, status, role="candidate"):
    return Arm(name=name, role=role, status=status, reason=f"it is {status}")


def receipt(*arms, batch_size=8, gpu="Card A", **changes):
    config = {"arms": [one.name for one in arms], "arm": {one.name: {"role": one.role} for one in arms}}
    config |= {"model": {"name": "tiny"}, "workload": {"batch_size": batch_size, "seq_len": 128}}
    for sample in (sample for one in arms for sample in one.samples + one.closing_samples):
        sample.steps = sample.tokens and sample.tokens // (batch_size * 128)
    values = {
        "id": "made",
        "created": "2026-01-01T00:00:00+00:00",
        "family": "native",
        "evidence": "measured",
        "complete": True,
        "config": config | {"protocol": {"passes": 3, "rounds": 1, "resolution": 0.03}},
        "timing": Timing(order="processes", resolution=0.03),
        "environment": Environment(devices=[Device(type="gpu", name=gpu)], packages={"torch": "2.13"}),
        "reference": Evidence(**EVIDENCE),
        "controls": {"fp32": Evidence(**EVIDENCE)},
    }
    return derive(Receipt(arms=list(arms), **values | changes))


def saved(made, path):
    store.write(made, Path(path))
    return str(path)


def resealed(path, change, to="forged.json"):
    """A copy that a stranger has edited and given a correct digest."""
    made = store.read(path)
    change(made)
    return saved(made, to)


def receipts(folder="runs"):
    """Oldest first."""
    paths = sorted(Path(folder).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
    return [store.read(path) for path in paths]


@dataclass
class Workers:
    rates: dict = field(default_factory=dict)
    """By arm: a rate, a status, or a function of the config that gives either. Other arms make 1,000 tokens/s."""
    device: Device = field(default_factory=lambda: Device(type="gpu", name="Card A"))
    model: Model = field(default_factory=lambda: Model(architecture="llama", parameters=1000))
    launched: list = field(default_factory=list)
    """The config and the arm of every worker."""
    noise: random.Random = field(default_factory=lambda: random.Random(0))
    pace: Callable = lambda name: 1.0
    """Multiplies the time of each pass, in the order of the passes."""
    held: dict = field(default_factory=dict)
    """By arm, how much it takes of the device's 100 units of memory. Other arms take 1."""
    checks_fit: Callable = lambda arm: True
    """Given an arm's settings, whether its last checks have room."""
    alive: list = field(default_factory=list)
    passes: list = field(default_factory=list)
    """The arm of every pass."""

    def launch(self, order):
        self.launched.append((order.config, order.name))
        return Worker(self, order.config, order.name)


class Worker:
    def __init__(self, workers, config, name):
        self.workers, self.config, self.name = workers, config, name
        self.held = workers.held.get(name, 1)
        workers.alive.append(self)

    def close(self):
        if self in self.workers.alive:
            self.workers.alive.remove(self)

    def ask(self, request, report):
        workers, config, name = self.workers, self.config, self.name
        if name == "reference":
            made = evidence(config.protocol.parity_steps)
            return Result(reference=made, controls={"fp32": made, "bf16": made}, model=workers.model.model_copy())
        if request == "pass":
            workers.passes.append(name)
            tokens = config.workload.tokens_per_step
            seconds = tokens / self.rate * workers.noise.uniform(0.998, 1.002) * workers.pace(name)
            return Result(sample=Sample(tokens=tokens, steps=1, seconds=seconds))
        row = Arm(name=name, role=config.arm[name].role, status="ok", device=workers.device.name, setup_seconds=2.0)
        if request == "finish" and not workers.checks_fit(config.arm[name]):
            return Result(status="oom", reason="it is oom")
        if request == "finish":
            return Result(arm=row.model_copy(update={"peak_memory_bytes": 2**30, "parity": Parity(after=[AFTER])}))
        rate = workers.rates.get(name, 1000.0)
        self.rate, free = rate(config) if callable(rate) else rate, 100 - sum(one.held for one in workers.alive)
        if isinstance(status := "oom" if free < 0 else self.rate, str):
            return Result(status=status, reason=f"it is {status}", crowded=free < 0)
        precision = getattr(config.arm[name], "precision", None) or "fp32"
        row.features = [f"precision={precision}"]
        row.parity = Parity(**dict(evidence(config.protocol.parity_steps)), precision=precision)
        room = {workers.device.name: Room(held=self.held, free=free, total=100)}
        return Result(arm=row, room=room, devices=[workers.device.model_copy()])
