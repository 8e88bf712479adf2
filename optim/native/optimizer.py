"""Clipping and AdamW behind one interface: torch's own, or one Triton pass over flat buffers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import Matrix
from ..trainer import AdamWSettings
from .options import StepOptions

# Each parameter starts on a 256-byte boundary in bf16, which cuBLAS and the tensor copy engine like best.
ALIGNMENT = 128


def decay_groups(module: nn.Module, settings: AdamWSettings) -> list[dict[str, Any]]:
    """Parameter groups for a torch optimizer: matrices decay, vectors do not."""
    trained = [p for p in module.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]


class Optimizer(ABC):
    """`set_lr`, then `step`, which a CUDA graph may hold: it reads the rate from the device."""

    def __init__(self, module: nn.Module, settings: AdamWSettings) -> None:
        self.settings = settings
        self.groups = decay_groups(module, settings)
        self.parameters: list[nn.Parameter] = [p for group in self.groups for p in group["params"]]

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def load_gradients(self, named: Callable[..., Mapping[str, Tensor]], gradients: Mapping[str, Tensor]) -> None:
        """`named` is as `Llama.named`."""
        for parameter in self.parameters:
            parameter.grad = torch.empty_like(parameter)
        for name, view in named(lambda parameter: parameter.grad).items():
            view.copy_(gradients[name])

    @abstractmethod
    def set_lr(self, lr: float) -> None: ...

    @abstractmethod
    def grad_norm(self) -> Tensor:
        """The norm of this optimizer's own gradients."""

    @abstractmethod
    def step(self, norm: Tensor | None = None) -> None:
        """Clip by `norm`, the norm of the whole model's gradients (default: `grad_norm()`), and update."""

    @abstractmethod
    def moments(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        """Each parameter's two running averages, to read or to overwrite in place."""

    @abstractmethod
    def restart(self, steps: int = 0) -> None:
        """Zero the moments, set the count of steps taken, and take up weights that were changed from outside."""


class TorchAdamW(Optimizer):
    def __init__(self, module: nn.Module, settings: AdamWSettings, fused: bool = False) -> None:
        super().__init__(module, settings)
        device = self.parameters[0].device
        self._on_device = fused and device.type == "cuda"
        self._optimizer = torch.optim.AdamW(
            self.groups,
            lr=torch.zeros((), device=device) if self._on_device else 0.0,
            betas=settings.betas,
            eps=settings.eps,
            fused=fused or None,
            capturable=self._on_device,
        )
        self._counter_device = device if fused else torch.device("cpu")
        self.restart()

    def set_lr(self, lr: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr"].fill_(lr) if self._on_device else lr

    def grad_norm(self) -> Tensor:
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])

    def step(self, norm: Tensor | None = None) -> None:
        if (limit := self.settings.clip_norm) < math.inf:
            nn.utils.clip_grads_with_norm_(self.parameters, limit, self.grad_norm() if norm is None else norm)
        self._optimizer.step()

    def moments(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        return {p: (state["exp_avg"], state["exp_avg_sq"]) for p, state in self._optimizer.state.items()}

    def restart(self, steps: int = 0) -> None:
        for parameter in self.parameters:
            state = self._optimizer.state[parameter]
            if not state:
                state["step"] = torch.zeros((), device=self._counter_device)
                state["exp_avg"], state["exp_avg_sq"] = torch.empty_like(parameter), torch.empty_like(parameter)
            state["step"].fill_(steps)
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()


class FlatAdamW(Optimizer):
    """Moves the module's weights into one buffer, and gives each `Matrix` its `slot` and its `working` copy.

    After the norm is read, one kernel clips, updates and writes the `dtype` copy: 34 bytes a parameter in all. A
    parameter without a gradient is updated as if that were zero.
    """

    def __init__(self, module: nn.Module, settings: AdamWSettings, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(module, settings)
        device = self.parameters[0].device
        self._starts, size = {}, 0
        for parameter in self.parameters:
            self._starts[parameter] = size
            size += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
        self._decayed = min((self._starts[p] for p in self.groups[1]["params"]), default=size)
        self._master = torch.zeros(size, device=device)
        for parameter in self.parameters:
            parameter.data = self._view(self._master, parameter).copy_(parameter.data)
        self._gradient, self._exp_avg, self._exp_avg_sq = (torch.zeros_like(self._master) for _ in range(3))
        self._working = None if dtype == torch.float32 else self._master.to(dtype)
        self._slots = {p: self._view(self._gradient, p) for p in self.parameters}
        for matrix in module.modules():
            if isinstance(matrix, Matrix):
                matrix.slot = self._slots[matrix.weight]
                matrix.working = None if self._working is None else self._view(self._working, matrix.weight)
        self._lr = torch.zeros((), device=device)
        # In fp32, 1 - 0.999 ** step would lose four of its seven digits.
        self._betas = torch.tensor(settings.betas, dtype=torch.float64, device=device)
        self._steps = torch.zeros((), dtype=torch.float64, device=device)

    def set_lr(self, lr: float) -> None:
        self._lr.fill_(lr)

    def grad_norm(self) -> Tensor:
        self._collect()
        return torch.linalg.vector_norm(self._gradient)

    def step(self, norm: Tensor | None = None) -> None:
        from .kernels.adamw import adamw

        self._collect()
        if self.settings.clip_norm == math.inf:
            norm = torch.zeros_like(self._lr)
        norm = self.grad_norm() if norm is None else norm.to(self._lr)
        corrections = 1 - self._betas ** self._steps.add_(1)
        buffers = self._master, self._gradient, self._exp_avg, self._exp_avg_sq
        adamw(buffers, self._working, self._decayed, (self._lr, norm, corrections), self.settings)

    def moments(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        return {p: (self._view(self._exp_avg, p), self._view(self._exp_avg_sq, p)) for p in self.parameters}

    def restart(self, steps: int = 0) -> None:
        self._steps.fill_(steps)
        self._exp_avg.zero_()
        self._exp_avg_sq.zero_()
        if self._working is not None:
            self._working.copy_(self._master)

    def _view(self, buffer: Tensor, parameter: nn.Parameter) -> Tensor:
        return buffer.narrow(0, self._starts[parameter], parameter.numel()).view(parameter.shape)

    def _collect(self) -> None:
        """Bring in the gradients that autograd made elsewhere. Those written straight to their slot cost nothing."""
        slots, strays = [], []
        for parameter, slot in self._slots.items():
            if parameter.grad is None:
                slot.zero_()
            elif parameter.grad is not slot:
                slots.append(slot)
                strays.append(parameter.grad)
            parameter.grad = slot
        if slots:
            torch._foreach_copy_(slots, strays)


def optimizer_for(module: nn.Module, options: StepOptions, settings: AdamWSettings) -> Optimizer:
    if options.optimizer == "flat":
        return FlatAdamW(module, settings, torch.bfloat16 if options.low_precision else torch.float32)
    return TorchAdamW(module, settings, fused=options.optimizer == "fused")
