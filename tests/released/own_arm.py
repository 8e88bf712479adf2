"""A user's own arm, written against the first release: a Trainer with six methods, a Meter, and a factory."""

import torch
import torch.nn.functional as F

from gpu_receipts.experiments.job import Job, Subject
from gpu_receipts.experiments.meters import Meter
from gpu_receipts.optim import Llama, Trainer


class Plain(Trainer):
    def __init__(self, spec, weights, settings):
        self.model, self.settings = Llama(spec), settings
        self.reset(weights)

    def step(self, batch, lr):
        loss = self._backward(batch)
        self._update(lr)
        return loss

    def gradients(self, batch):
        self._backward(batch)
        return self.model.named(lambda parameter: parameter.grad)

    def apply(self, gradients, lr):
        for parameter in self.model.parameters():
            parameter.grad = torch.empty_like(parameter)
        for name, view in self.model.named(lambda parameter: parameter.grad).items():
            view.copy_(gradients[name])
        self._update(lr)

    def weights(self):
        return self.model.named()

    def reset(self, weights):
        self.model.load(weights)
        self.moments = [(p, torch.zeros_like(p), torch.zeros_like(p)) for p in self.model.parameters()]
        self.updates = 0

    def synchronize(self):
        pass

    def _backward(self, batch):
        self.model.zero_grad()
        logits = self.model.logits(self.model(batch.ids, batch.positions))
        loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum") / batch.target_count
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def _update(self, lr):
        """AdamW written out, since torch.optim takes seconds to import."""
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm)
        self.updates += 1
        beta1, beta2 = self.settings.betas
        for weight, mean, square in self.moments:
            mean.lerp_(weight.grad, 1 - beta1)
            square.lerp_(weight.grad.square(), 1 - beta2)
            spread = (square / (1 - beta2**self.updates)).sqrt() + self.settings.eps
            weight.mul_(1 - lr * self.settings.weight_decay * (weight.ndim > 1))
            weight.addcdiv_(mean, spread, value=-lr / (1 - beta1**self.updates))


class Abacus(Meter):
    def __init__(self):
        super().__init__()
        self.device = self.device.model_copy(update={"name": "Abacus"})
        self.drivers, self.memory_bytes, self.readings = {"beads": "1.0"}, 2**20, 0

    def reset_peak(self):
        pass

    def peak_bytes(self):
        return 4096

    def joules(self):
        self.readings += 1
        return float(self.readings)


def build(job: Job) -> Subject:
    trainer, confirmed = Plain(job.spec, job.weights, job.adamw), []
    job.progress("built")

    def details():
        return {
            "arm": [job.name, job.arm.role, job.arm.micro_batch, job.rank],
            "job": [job.config.workload.seq_len, job.device.type, job.folder.is_dir(), job.description["model_type"]],
            "head": [job.head, *job.weights[job.head].shape],
            "batch": job.batch(1).ids[0, :4].tolist(),
            "confirmed": bool(confirmed),
        }

    return Subject(
        trainer,
        "fp32",
        Abacus(),
        features=["by hand"],
        confirm=lambda: confirmed.append(True),
        details=details,
        gather=lambda value: [value],
    )
