"""Loss scaling for fp16, whose range is too narrow for a mean loss's gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .optimizer import Optimizer

LEAST, MOST = 2.0**-8, 2.0**12
STEPS_TO_GROW = 2000


@dataclass
class LossScale:
    """Each target's loss counts `weight` times. A pass that overflows runs again at half that: no step is skipped."""

    weight: float = 2.0**8
    clean_steps: int = 0

    def backward(self, run: Callable[[float], Tensor], targets: int | Tensor, optimizer: Optimizer) -> Tensor:
        """`run` fills the gradients for a weight, and returns the weighted loss. Leaves those of the mean loss."""
        weight = self.weight
        loss = run(weight)
        while not (finite := bool(optimizer.grad_norm().isfinite())) and loss.isfinite() and weight > LEAST:
            weight /= 2
            loss = run(weight)
        if finite:
            self.weight, self.clean_steps = weight, (self.clean_steps + 1) * (weight == self.weight)
            if self.clean_steps == STEPS_TO_GROW:
                self.weight, self.clean_steps = min(2 * weight, MOST), 0
        torch._foreach_div_([p.grad for p in optimizer.parameters if p.grad is not None], weight * targets)
        return loss / (weight * targets)
