"""What a user would pick instead: Transformers through accelerate, with fused AdamW, each way at its best."""

import math
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...optim.batch import Batch
from ...optim.errors import Unsupported
from ...optim.native import support
from ...optim.native.general.attention import Attention
from ...optim.native.general.head import Head
from ...optim.native.general.probe import Probe, blocks_of
from ...optim.native.loss import cross_entropy
from ...optim.native.networks import named_parameters
from ...optim.native.options import Precision
from ...optim.trainer import TorchTrainer
from ..worker.job import Job, Subject
from ..worker.meters import ReplayMeter, meter_for
from .feeding import MicroBatches, WithLoss, optional
from .offload import Offload
from .optimizers import set_lr, torch_optimizers
from .runner import details
from .settings import FIXED_PRECISIONS, GPU_PEERS
from .unsloth_peer import SWITCHES, require_graphs, unsloth_model


class Peer(TorchTrainer):
    def __init__(self, job: Job, module: WithLoss, bf16: bool, attention: Attention | None) -> None:
        self.device, self._settings, self._model = job.device, job.adamw, module.model
        self._feed, self._graphs = MicroBatches(job, attention), job.arm.peer == "graphs"
        self._accelerator = Accelerator(
            mixed_precision="bf16" if bf16 else "no", cpu=job.device.type == "cpu", device_placement=False
        )
        self._arm, optimizers = job.arm, torch_optimizers(job.arm, module.model, job.adamw)
        self._forward, *self._optimizers = self._accelerator.prepare(module, *optimizers)
        if self._graphs:
            self._forward = torch.compile(self._forward, mode="reduce-overhead")

    def step(self, batch: Batch, lr: float) -> Tensor:
        loss = self._backward(batch)
        self._update(lr)
        return loss

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self._backward(batch)
        gradients = named_parameters(self._model, lambda parameter: parameter.grad)
        self._model.zero_grad()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        for name, parameter in self._model.named_parameters():
            parameter.grad = gradients[name].to(self.device) if name in gradients else None
        self._update(lr)

    def weights(self) -> dict[str, Tensor]:
        return named_parameters(self._model)

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.weights().items():
            parameter.copy_(weights[name])
        if self._arm.optimizer_class:  # whose state need not start at zero
            (self._optimizers[0].optimizer,) = torch_optimizers(self._arm, self._model, self._settings)
            return
        for state in (state for optimizer in self._optimizers for state in optimizer.state.values()):
            for tensor in state.values():  # kept, so that peak memory counts it
                tensor.zero_()

    def _backward(self, batch: Batch) -> Tensor:
        parts, total = self._feed.split(batch), torch.zeros((), device=self.device)
        if self._graphs and len(parts) > 1:  # a replay overwrites the last one's gradients, so they need a home
            for parameter in self._model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        for part in parts:
            with self._feed.attention(part):
                if self._graphs or self._arm.graph:
                    torch.compiler.cudagraph_mark_step_begin()
                loss = self._forward(*part)
                self._accelerator.backward(loss)
                total += loss.detach()
        return total

    def _update(self, lr: float) -> None:
        if self._settings.clip_norm < math.inf:
            self._accelerator.clip_grad_norm_(self._model.parameters(), self._settings.clip_norm)
        for optimizer in self._optimizers:
            set_lr(optimizer, lr)
            optimizer.step()
            optimizer.zero_grad()


def build_peer(job: Job) -> Subject:
    kind, device, workload = job.arm.peer, job.device, job.config.workload
    precision: Precision = job.arm.precision or FIXED_PRECISIONS.get(kind) or support.default_precision(device)
    support.require_precision(precision, device)
    if kind in GPU_PEERS:
        support.require_cuda(GPU_PEERS[kind], device)
    support.require_compiler(device)
    if job.config.adapter and kind in ("float8", "offload"):
        raise Unsupported(f"the {kind} peer trains every weight, and this workload trains an adapter")
    if (job.arm.adapter_only or kind == "unsloth") and not job.config.adapter:
        raise Unsupported("it trains an adapter; add adapter=lora or adapter=qlora")
    if kind == "unsloth":
        return _unsloth(job)
    if kind == "liger":
        _patch_with_liger(job.description["model_type"])
    model = job.transformers_model(torch.device("cpu") if kind == "offload" else device, precision)
    module, probe = WithLoss(model, own_loss=kind == "liger"), Probe(model, support.dtype_of(precision))
    rule = job.arm.optimizer_class or ("torch's Muon and fused AdamW" if job.arm.update == "muon" else "fused AdamW")
    features = [f"precision={precision}", "ZeRO-2 with AdamW on the CPU" if kind == "offload" else rule]
    attention, rows = None, job.arm.micro_batch or workload.batch_size
    if workload.documents == "isolated" and not job.arm.padded:
        probe.require_packing()
    with suppress(Unsupported):  # such a model keeps its own masks, and torch's choice of back end
        attention = Attention(probe, device)
    if kind in ("compile", "float8", "offload"):
        with suppress(Unsupported):
            module.head = Head(probe)
    if job.arm.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        features.append("checkpoint=true")
    if kind == "float8":
        _convert_to_float8(model)
        features.append("torchao float8, tensor-wise")
    if kind in ("compile", "float8", "offload"):
        _compile_blocks(module)
    features.append({"graphs": "whole model, reduce-overhead", "liger": "Liger"}.get(kind, "blocks and loss compiled"))
    records_at_once = kind == "graphs" and rows < workload.batch_size
    return Subject(
        Offload(job, module, attention) if kind == "offload" else Peer(job, module, precision != "fp32", attention),
        precision,
        ReplayMeter(device) if records_at_once else meter_for(device),
        features,
        confirm=lambda: None if kind == "liger" else support.require_compiled(graphs=kind == "graphs"),
        details=lambda: details(job, job.arm.micro_batch, attention.chosen if attention else None),
    )


def _unsloth(job: Job) -> Subject:
    """It compiles its blocks and chooses its attention by itself."""
    model, arm = unsloth_model(job), job.arm
    features = ["precision=bf16", arm.optimizer_class or "fused AdamW", f"Unsloth {version('unsloth')}"]
    features += [f"{name}={str(value).lower()}" for name in SWITCHES if (value := getattr(arm, name))]
    return Subject(
        Peer(job, WithLoss(model, own_loss=True), True, None),
        "bf16",
        ReplayMeter(job.device) if arm.graph else meter_for(job.device),
        features,
        confirm=lambda: require_graphs(job.device) if arm.graph else None,
        details=lambda: details(job, arm.micro_batch, None),
    )


def _compile_blocks(module: WithLoss) -> None:
    """The output layer is compiled with the loss, which lets the compiler pad an odd vocabulary and fuse its casts."""
    for block in blocks_of(module.model):
        block.compile()
    if head := module.head:
        head.layer = module.model.get_output_embeddings()  # torchao replaces it
        module.loss = torch.compile(lambda hidden, *rest: cross_entropy(head.logits(hidden), *rest))
    else:
        module.loss = torch.compile(cross_entropy)


def _patch_with_liger(model_type: str) -> None:
    patches = optional("liger_kernel.transformers.monkey_patch", "liger-kernel").MODEL_TYPE_TO_APPLY_LIGER_FN
    if model_type not in patches:
        raise Unsupported(f"Liger has no kernels for the architecture {model_type}")
    patches[model_type]()


def _convert_to_float8(model: Any) -> None:
    """torchao's fastest recipe on every linear layer."""
    float8 = optional("torchao.float8", "torchao")

    def suits(layer: nn.Module, name: str) -> bool:
        return isinstance(layer, nn.Linear) and not any(size % 16 for size in layer.weight.shape)

    if not any(suits(layer, name) for name, layer in model.named_modules()):
        raise Unsupported("the model has no linear layer whose sizes are multiples of 16")
    float8.convert_to_float8_training(model, module_filter_fn=suits)
