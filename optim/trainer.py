"""What every way of training offers, whatever runs underneath: torch, OpenCL or several ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .batch import Batch


@dataclass(frozen=True)
class AdamWSettings:
    """torch's AdamW after `clip_grad_norm_`. Matrices and embeddings decay; norms and biases do not."""

    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    """0 or less means no clipping, as in Transformers."""

    @property
    def clip_norm(self) -> float:
        """The norm to clip to. Where it is infinite, skip the division: a norm that overflowed would give NaN."""
        return self.max_grad_norm if self.max_grad_norm > 0 else math.inf


class Trainer(ABC):
    """A model with its optimizer.

    Tensors go in and out under the names of Transformers' `named_parameters()`, so a tied matrix appears once, as
    the embedding. They may be on any device, and may be views that the next call overwrites. A trainer that holds
    part of a model returns that part, and looks up only that part in what it is given.
    """

    @abstractmethod
    def step(self, batch: Batch, lr: float) -> Tensor:
        """Forward, backward, clip and update. Returns the mean loss per target, and need not wait for the device."""

    @abstractmethod
    def gradients(self, batch: Batch) -> Mapping[str, Tensor]:
        """The gradients that `step` would clip and apply. Changes no weight and no optimizer state."""

    @abstractmethod
    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        """Clip the given gradients and update, through the optimizer that `step` uses."""

    @abstractmethod
    def weights(self) -> Mapping[str, Tensor]:
        """The fp32 master weights."""

    @abstractmethod
    def reset(self, weights: Mapping[str, Tensor]) -> None:
        """Start again from these weights with an optimizer that has taken no step."""

    @abstractmethod
    def synchronize(self) -> None:
        """Return once all queued work has finished."""


class TorchTrainer(Trainer):
    """A trainer whose work runs on one torch device."""

    device: torch.device

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
