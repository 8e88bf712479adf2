"""The runs that every arm is held against: Transformers with torch's AdamW, sharing no code with the arms.

The reference is in fp32. A control is the same run in an arm's precision, and shows how far rounding alone takes it.
"""

import gc
import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.func import functional_call

from ...optim.batch import IGNORE, Batch
from ...optim.errors import Unsupported
from ...optim.trainer import AdamWSettings, Trainer
from ...receipts.evidence import Evidence, Precision
from ...receipts.schema import Model
from ..config.errors import InputError
from ..workload import models
from .arithmetic import arithmetic
from .checks import Training, first_steps
from .evidence import number
from .job import Job
from .messages import Result
from .meters import Meter, meter_for, torch_device
from .timing import Timer

TOKENS_AT_ONCE = 4096


class Reference(Trainer):
    """Packed documents run in rows of their own, so isolation does not rest on any attention mask."""

    def __init__(self, model: Any, settings: AdamWSettings, control: Precision | None = None) -> None:
        self.model, self.settings, self.control = model, settings, control
        self.rounded_losses: list[float] = []
        self._optimizer = self._new_optimizer()

    def step(self, batch: Batch, lr: float) -> Tensor:
        if self.control is None:
            self.rounded_losses.append(self._rounded_loss(batch))
        loss = self._backward(batch)
        self._update(lr)
        return loss

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.grad = gradients[name].to(parameter.device, copy=True) if parameter.requires_grad else None
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.detach() for name, parameter in self.model.named_parameters()}

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.weights().items():
            parameter.copy_(weights[name])
        self._optimizer = self._new_optimizer()

    def synchronize(self) -> None:
        """Nothing here is timed."""

    def _new_optimizer(self) -> torch.optim.AdamW:
        groups = [
            {"params": [p for p in self.model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, self.settings.weight_decay), (False, 0.0))
        ]
        return torch.optim.AdamW(groups, betas=self.settings.betas, eps=self.settings.eps, foreach=False)

    @torch.no_grad()
    def _rounded_loss(self, batch: Batch) -> float:
        rounded = {name: p.bfloat16().float() for name, p in self.model.named_parameters() if p.ndim > 1}
        return sum(loss.item() for loss in self._losses(batch, rounded))

    def _losses(self, batch: Batch, weights: dict[str, Tensor]) -> Iterator[Tensor]:
        """Shares of the batch's mean loss, a few rows at a time, with `weights` in place of the model's own."""
        batch, device = batch.unpacked(), self.model.device
        rows = max(TOKENS_AT_ONCE // batch.ids.shape[1], 1)
        for ids, targets in zip(batch.ids.to(device).split(rows), batch.targets.to(device).split(rows), strict=True):
            with arithmetic(self.control, self.model):
                logits = functional_call(self.model, weights, kwargs={"input_ids": ids, "use_cache": False}).logits
            logits = logits.float().flatten(0, 1)
            summed = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE, reduction="sum")
            yield summed / max(batch.target_count, 1)

    def _backward(self, batch: Batch) -> Tensor:
        self.model.zero_grad()
        total = torch.zeros((), dtype=torch.float64)
        for loss in self._losses(batch, {}):
            loss.backward()
            total += loss.item()
        return total

    def _update(self, lr: float) -> None:
        if self.settings.clip_norm < math.inf:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.clip_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()


def run_reference(job: Job) -> Result:
    """Write the initial weights for every arm, then train from them."""
    config = job.config
    try:
        device = torch_device(config.device)
        if device.type == "cpu":
            torch_device(config.device, config.memory_limit_gib)  # refuses a cap that no arm could keep
    except Unsupported as error:
        raise InputError(str(error)) from None
    model, facts = write_weights(job)
    evidence = _train(job, model, device, None)
    if None in evidence.losses:
        raise FloatingPointError("its loss is not finite; lower workload.lr")
    (job.folder / "reference.json").write_text(evidence.model_dump_json(), encoding="utf-8")
    controls: dict[Precision, Evidence] = {"fp32": _train(job, model, device, "fp32")}
    meter = meter_for(device)
    return Result(reference=evidence, controls=controls, model=facts, devices=[meter.device], drivers=meter.drivers)


def run_control(job: Job, precision: Precision, alone: bool = True) -> Evidence:
    """Train in this precision from the weights that the reference wrote."""
    return _train(job, job.transformers_model(torch.device("cpu")), torch_device(job.config.device), precision, alone)


def _train(job: Job, model: Any, device: torch.device, control: Precision | None, alone: bool = True) -> Evidence:
    """From the initial weights, and on the CPU where the GPU is too small even with no arm on it."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        return _evidence(job, model.to(device), control)
    except torch.OutOfMemoryError:
        if device.type == "cpu" or not alone:
            raise
    model.zero_grad()
    model.cpu()
    gc.collect()
    torch.cuda.empty_cache()
    report = job.progress
    job = replace(job, progress=lambda phase: report(f"on the CPU, as the GPU ran out of memory: {phase}"))
    return _evidence(job, model, control)


def _evidence(job: Job, model: Any, control: Precision | None) -> Evidence:
    for name, buffer in load_file(job.folder / "buffers.safetensors").items():
        model.get_buffer(name).copy_(buffer)
    trainer = Reference(model, job.adamw, control)
    trainer.reset(job.weights)
    evidence, _ = first_steps(Training(job, trainer), Timer(trainer.synchronize), Meter(), control is not None)
    return evidence.model_copy(update={"rounded_losses": list(map(number, trainer.rounded_losses))})


def write_weights(job: Job) -> tuple[Any, Model]:
    """Draw or load the model from which every arm starts. Returns it, and what the receipt says of it."""
    config = job.config
    job.progress("loading the model" if config.model.pretrained else "drawing the weights")
    torch.manual_seed(config.workload.seed)
    model = models.build(job.description, config.model.source if config.model.pretrained else None)
    path, stored = job.folder / "weights.safetensors", model.state_dict()
    parameters = dict(model.named_parameters())
    head = next(name for name, parameter in parameters.items() if parameter is model.get_output_embeddings().weight)
    save_file({name: parameter.detach().contiguous() for name, parameter in parameters.items()}, path, {"head": head})
    buffers = {name: buffer.clone().contiguous() for name, buffer in model.named_buffers() if name in stored}
    save_file(buffers, job.folder / "buffers.safetensors")
    facts = Model(architecture=model.config.model_type, parameters=model.num_parameters())
    if config.model.pretrained:
        digest = hashlib.sha256()
        for name in sorted(parameters):
            digest.update(parameters[name].detach().contiguous().numpy().data)
        facts.weights_sha256 = digest.hexdigest()
    return model, facts
