"""The runs that every arm is held against: Transformers with torch's AdamW, sharing no code with the arms.

The reference is in fp32. A control is the same run in an arm's precision, and shows how far rounding alone takes it.
"""

import gc
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ...optim.batch import Batch
from ...optim.errors import Unsupported
from ...optim.trainer import AdamWSettings, Trainer
from ...receipts.evidence import Evidence, Precision
from ..config.errors import InputError
from ..workload.adapters import widened
from ..workload.sizes import REFERENCE_ROOM, Sizes
from .arithmetic import HALVES, arithmetic, summed_loss
from .checks import Training, first_steps
from .evidence import number
from .frugal import fetching, logits_in_chunks, make_fetchable, parts, zeros_on_disk
from .initial import write_weights
from .job import Job
from .messages import SPILL, Result
from .meters import Meter, meter_for, torch_device
from .timing import Timer

LEAST_LOGITS = 64  # tokens in a chunk


class Reference(Trainer):
    """Computes on `device`, wherever the model's weights are and however its frozen ones are stored.

    Weights on the host keep their moments in files in the folder `spill`, if there is one.
    """

    def __init__(
        self,
        model: Any,
        settings: AdamWSettings,
        control: Precision | None = None,
        device: torch.device | None = None,
        spill: Path | None = None,
    ) -> None:
        self.model, self.settings, self.control, self._spill = model, settings, control, spill
        self.device: torch.device = device or model.device
        self.rounded_losses: list[float] = []
        self._optimizer = self._new_optimizer()
        self._sizes, self._room, self._recomputing = Sizes.of_model(model), REFERENCE_ROOM, False
        self.fit(least=REFERENCE_ROOM)
        self._head = model.get_output_embeddings().weight
        make_fetchable(model)
        if getattr(model, "is_gradient_checkpointing", False):  # it would recompute in an earlier run's arithmetic
            model.gradient_checkpointing_disable()

    def fit(self, least: int = 0) -> None:
        """Size the chunks for the memory that is free on the GPU now."""
        if self.device.type == "cuda":
            self._room = max(least, torch.cuda.mem_get_info(self.device)[0] // 6)

    def step(self, batch: Batch, lr: float) -> Tensor:
        if self.control is None:
            self.rounded_losses.append(self.loss(batch, rounded=True))
        loss = self._backward(batch)
        self._update(lr)
        return loss

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        return {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        for name, parameter in self.model.named_parameters():
            parameter.grad = gradients[name].to(parameter.device, copy=True) if name in gradients else None
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return {name: parameter.data for name, parameter in self.model.named_parameters()}

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.weights().items():
            if name in weights:
                parameter.copy_(weights[name])
        self._optimizer = self._new_optimizer()

    def synchronize(self) -> None:
        """Nothing here is timed."""

    def _new_optimizer(self) -> torch.optim.AdamW:
        groups = [
            {"params": [p for p in self.model.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, self.settings.weight_decay), (False, 0.0))
        ]
        optimizer = torch.optim.AdamW(groups, betas=self.settings.betas, eps=self.settings.eps, foreach=False)
        if self._spill and self.model.device.type == "cpu":
            for parameter in (p for p in self.model.parameters() if p.requires_grad):
                moments = {name: zeros_on_disk(parameter, self._spill) for name in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        return optimizer

    @torch.no_grad()
    def loss(self, batch: Batch, rounded: bool = False) -> float:
        """With `rounded`, had the matrices been rounded to bf16."""
        return sum(loss.item() for loss in self._losses(batch, rounded))

    def _fetch(self, rounded: bool, stored: Tensor) -> Tensor:
        weight: Any = (widened(stored) if hasattr(stored, "quant_state") else stored).to(self.device)
        if not weight.is_floating_point():
            return weight
        if self.control in HALVES and not stored.requires_grad:
            weight = weight.to(HALVES[self.control])
        else:
            weight = (weight.bfloat16() if rounded and weight.ndim > 1 else weight).float()
        weight.is_head = stored is self._head
        return weight

    def _arithmetic(self) -> AbstractContextManager[None]:
        return arithmetic(self.control, self.device, lambda weight: getattr(weight, "is_head", False))

    def _tokens_at_once(self, length: int) -> int:
        """Turns on recomputation where one row's activations, with any copies of the weights, are over the room."""
        sizes, copied = self._sizes, self.device != self.model.device or self._sizes.trained < self._sizes.parameters
        over = length * sizes.activation_bytes() + 4 * sizes.parameters * copied > self._room
        if over and not self._recomputing and self.model.supports_gradient_checkpointing:
            again = lambda: (nullcontext(), self._arithmetic())  # noqa: E731
            self.model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": again})
            self._recomputing = True
        return self._room // sizes.activation_bytes(self._recomputing)

    def _losses(self, batch: Batch, rounded: bool = False) -> Iterator[Tensor]:
        """Shares of the batch's mean loss, a few rows or logits at a time. Call `backward` on each in turn."""
        head, device = self.model.get_output_embeddings(), self.device
        at_once = self._tokens_at_once(batch.ids.shape[1])
        chunk = max(self._room // self._sizes.logit_bytes, LEAST_LOGITS)

        def run(ids: Tensor) -> Tensor:
            with self._arithmetic():
                return self.model(input_ids=ids.to(device), use_cache=False).logits

        def run_head(hidden: Tensor) -> Tensor:
            with self._arithmetic():
                return head(hidden)

        buffers = None if device == self.model.device else lambda buffer: buffer.to(device)
        with fetching(self.model, partial(self._fetch, bool(rounded)), buffers):
            for ids, targets in parts(batch, at_once):
                whole, left = ids.numel() <= chunk, targets.to(device).flatten()
                for logits in [run(ids).flatten(0, 1)] if whole else logits_in_chunks(run, run_head, head, ids, chunk):
                    these, left = left[: len(logits)], left[len(logits) :]
                    summed = summed_loss(self.control, logits, these)
                    del logits
                    yield summed / max(batch.target_count, 1)

    def _backward(self, batch: Batch) -> Tensor:
        """In fp16 the loss is scaled up, by as much as leaves every gradient finite."""
        scaled = self.control == "fp16"
        for scale in [2.0**power * max(batch.target_count, 1) for power in range(8, -9, -1)] if scaled else [1.0]:
            self.model.zero_grad()
            total = torch.zeros((), dtype=torch.float64)
            for loss in self._losses(batch):
                (loss * scale).backward()
                total += loss.item()
            gradients = (p.grad for p in self.model.parameters() if p.grad is not None)
            if not scaled or all([gradient.div_(scale).isfinite().all() for gradient in gradients]):  # noqa: C419
                break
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
    model, facts = write_weights(job, device)
    evidence = _train(job, model, device, None)
    if None in evidence.losses:
        raise FloatingPointError("its loss is not finite; lower workload.lr")
    (job.folder / "reference.json").write_text(evidence.model_dump_json(), encoding="utf-8")
    controls: dict[Precision, Evidence] = {"fp32": _train(job, model, device, "fp32")}
    meter = meter_for(device)
    return Result(reference=evidence, controls=controls, model=facts, devices=[meter.device], drivers=meter.drivers)


def run_control(job: Job, precision: Precision, alone: bool = True) -> Evidence:
    """Train in this precision from the weights that the reference wrote."""
    model = job.transformers_model(torch.device("cpu"), None)
    return _train(job, model, torch_device(job.config.device), precision, alone)


def _train(job: Job, model: Any, device: torch.device, control: Precision | None, alone: bool = True) -> Evidence:
    """From the initial weights. A GPU that is too small with no arm on it gets a layer at a time, or else nothing."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    try:
        return _evidence(job, model.to(device), control, device)
    except torch.OutOfMemoryError:
        if device.type == "cpu" or not alone:
            raise

    def from_the_host(where: torch.device, how: str) -> Evidence:
        model.zero_grad()
        model.cpu()
        gc.collect()
        torch.cuda.empty_cache()
        told = replace(job, progress=lambda phase: job.progress(f"{how}, as the GPU ran out of memory: {phase}"))
        return _evidence(told, model, control, where)

    with suppress(RuntimeError):  # out of memory again, or an architecture that asks its weights where they are
        return from_the_host(device, "with the weights on the host")
    return from_the_host(torch.device("cpu"), "on the CPU")


def _evidence(job: Job, model: Any, control: Precision | None, device: torch.device) -> Evidence:
    for name, buffer in load_file(job.folder / "buffers.safetensors").items():
        model.get_buffer(name).copy_(buffer)
    spill = job.folder / SPILL
    trainer = Reference(model, job.adamw, control, device, spill if spill.is_dir() else None)
    trainer.reset(job.weights)
    evidence, _ = first_steps(Training(job, trainer), Timer(trainer.synchronize), Meter(), control is not None)
    return evidence.model_copy(update={"rounded_losses": list(map(number, trainer.rounded_losses))})
