"""Workers that answer at once, at rates that a test chooses. All the rest of a run is real."""

import random
from dataclasses import dataclass, field
from pathlib import Path

from gpu_receipts.experiments.worker.messages import Result
from gpu_receipts.receipts import store
from gpu_receipts.receipts.derive import derive
from gpu_receipts.receipts.evidence import Evidence, Parity
from gpu_receipts.receipts.schema import Arm, Device, Environment, Model, Receipt, Sample

SKETCHES = {"w": [2.0, 1.0, -3.0]}
EVIDENCE = {"losses": [5.0, 4.5, 4.25], "gradients": SKETCHES, "update": SKETCHES, "optimizer": SKETCHES}
SMALL = ("device=cpu", "data.max_tokens=64", "protocol.passes=3")
HOSTILE = ["<script>alert(1)</script>", "=1+1", "[a](b) | *c* `d`", "\x1b[2J[bold]x", "@SUM(1)\r\nnext", "$\\frac{$"]


def arm(name, rate=1000.0, role="candidate", noise=0.005, **changes):
    samples = [Sample(tokens=1000, seconds=1000 / rate * (1 + noise) ** power) for power in (0, 1, -1)]
    values = {"status": "ok", "samples": samples, "parity": Parity(**EVIDENCE, precision="fp32"), "setup_seconds": 2.0}
    values |= {"peak_memory_bytes": 2**30, "closing_samples": samples if role == "baseline" else []}
    return Arm(name=name, role=role, **values | changes)


def stopped(name, status, role="candidate"):
    return Arm(name=name, role=role, status=status, reason=f"it is {status}")


def receipt(*arms, batch_size=8, gpu="Card A", **changes):
    config = {"arms": [one.name for one in arms], "arm": {one.name: {"role": one.role} for one in arms}}
    config |= {"model": {"name": "tiny"}, "workload": {"batch_size": batch_size, "seq_len": 128}}
    values = {
        "id": "made",
        "created": "2026-01-01T00:00:00+00:00",
        "family": "native",
        "evidence": "measured",
        "complete": True,
        "config": config | {"protocol": {"passes": 3, "rounds": 1}},
        "environment": Environment(devices=[Device(type="gpu", name=gpu)], packages={"torch": "2.13"}),
        "reference": Evidence(**EVIDENCE),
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

    def launch(self, config, task, name):
        self.launched.append((config, name))
        if task == "reference":
            return Result(reference=Evidence(**EVIDENCE), model=self.model.model_copy())
        rate = self.rates.get(name, 1000.0)
        if isinstance(rate := rate(config) if callable(rate) else rate, str):
            return Result(status=rate, reason=f"it is {rate}")
        seconds = (1000 / rate * self.noise.uniform(0.998, 1.002) for _ in range(config.protocol.passes))
        samples = [Sample(tokens=1000, seconds=taken) for taken in seconds]
        made = arm(name, role=config.arm[name].role, samples=samples, closing_samples=[], device=self.device.name)
        return Result(arm=made, devices=[self.device.model_copy()])
