"""Clipping and AdamW behind one interface: torch's own, or one Triton pass over flat buffers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Unsupported
from ..layers import Matrix
from ..trainer import AdamWSettings
from .options import StepOptions

# Each parameter starts on a 256-byte boundary in bf16, which cuBLAS and the tensor copy engine like best.
ALIGNMENT = 128

Moments = Mapping[Tensor, tuple[Tensor, Tensor | None]]
"""Each parameter's running averages of the gradient and, where the rule has one, of its square."""


def decay_groups(
    module: nn.Module, settings: AdamWSettings, only: Collection[Tensor] | None = None
) -> list[dict[str, Any]]:
    """Parameter groups for a torch optimizer: matrices decay, vectors do not."""
    trained = [p for p in module.parameters() if p.requires_grad and (only is None or p in only)]
    return [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]


def add_gradient(parameter: Tensor, gradient: Tensor) -> None:
    """A first gradient is kept as it is, even in bf16. Sums are fp32."""
    if gradient.dtype != parameter.dtype:
        parameter.grad_dtype = None  # type: ignore[attr-defined]
    parameter.grad = gradient if parameter.grad is None else parameter.grad.float().add_(gradient)


class Optimizer(ABC):
    """`set_lr`, then `step`. It updates the module's trained parameters, or those among them in the set `only`."""

    capturable = True
    """Whether a CUDA graph may hold `step`, which then has to read the rate and the count of steps from the device."""

    def __init__(self, module: nn.Module, settings: AdamWSettings, only: Collection[Tensor] | None = None) -> None:
        self.settings = settings
        self.groups = decay_groups(module, settings, only)
        self.parameters: list[nn.Parameter] = [p for group in self.groups for p in group["params"]]
        self.last_norm = torch.full((), math.nan, device=self.parameters[0].device)
        """What the last step clipped by."""

    def gradient_holders(self) -> Sequence[Tensor]:
        """The tensors whose `grad` a backward pass sets for `step`."""
        return self.parameters

    def zero_grad(self) -> None:
        for holder in self.gradient_holders():
            holder.grad = None

    def load_gradients(self, named: Callable[..., Mapping[str, Tensor]], gradients: Mapping[str, Tensor]) -> None:
        """`named` is as `Llama.named`. A whole parameter that `gradients` lacks gets none."""
        for parameter in self.parameters:
            parameter.grad = self._place_for_gradient(parameter)
        owners = {parameter.grad: parameter for parameter in self.parameters}
        for name, view in named(lambda parameter: parameter.grad).items():
            if name in gradients or view not in owners:
                view.copy_(gradients[name])
            else:
                owners[view].grad = None

    def _place_for_gradient(self, parameter: Tensor) -> Tensor:
        return torch.zeros_like(parameter)

    @abstractmethod
    def set_lr(self, lr: float) -> None: ...

    def grad_norm(self) -> Tensor:
        """The norm of this optimizer's own gradients."""
        return nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])

    @abstractmethod
    def step(self, norm: Tensor | None = None) -> None:
        """Clip by `norm`, the norm of the whole model's gradients (default: `grad_norm()`), and update."""

    @abstractmethod
    def moments(self) -> Moments:
        """To read, or to overwrite in place and then hand to `keep`."""

    def keep(self, moments: Moments) -> None:  # noqa: B027
        """For an optimizer whose `moments` are copies of what it holds."""

    def counts(self) -> dict[Tensor, int]:
        """Each parameter's number of updates, where a step passes over those that have no gradient."""
        return {}

    def recount(self, counts: Mapping[Tensor, int]) -> None:  # noqa: B027
        """Set some of those, after a `restart`."""

    @abstractmethod
    def restart(self, steps: int = 0) -> None:
        """Zero the moments, set the count of steps taken, and take up weights that were changed from outside."""


class TorchAdamW(Optimizer):
    def __init__(
        self, module: nn.Module, settings: AdamWSettings, fused: bool = False, only: Collection[Tensor] | None = None
    ) -> None:
        super().__init__(module, settings, only)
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

    def step(self, norm: Tensor | None = None) -> None:
        if (limit := self.settings.clip_norm) < math.inf:
            self.last_norm.copy_(self.grad_norm() if norm is None else norm)
            if self._optimizer.defaults["fused"]:  # its kernel divides by this, which spares a pass
                self._optimizer.grad_scale = ((self.last_norm + 1e-6) / limit).clamp(min=1)  # type: ignore[attr-defined]
            else:
                nn.utils.clip_grads_with_norm_(self.parameters, limit, self.last_norm)
        self._optimizer.step()

    def moments(self) -> Moments:
        return {p: (state["exp_avg"], state["exp_avg_sq"]) for p, state in self._optimizer.state.items()}

    def counts(self) -> dict[Tensor, int]:
        return {p: int(state["step"]) for p, state in self._optimizer.state.items()}

    def recount(self, counts: Mapping[Tensor, int]) -> None:
        for parameter in counts.keys() & self._optimizer.state.keys():
            self._optimizer.state[parameter]["step"].fill_(counts[parameter])

    def restart(self, steps: int = 0) -> None:
        for parameter in self.parameters:
            state = self._optimizer.state[parameter]
            if not state:
                state["step"] = torch.zeros((), device=self._counter_device)
                state["exp_avg"], state["exp_avg_sq"] = torch.empty_like(parameter), torch.empty_like(parameter)
            state["step"].fill_(steps)
            state["exp_avg"].zero_()
            state["exp_avg_sq"].zero_()


class FlatOptimizer(Optimizer):
    """Moves the module's weights into one buffer, and gives each `Matrix` its `slot` and its `working` copy.

    A parameter without a gradient is updated as if that were zero.

    The gradients of the `narrow` weights, each from a single product, stay in `dtype`, as autocast makes them. That
    spares 2 bytes a parameter of memory, and 6 of traffic.

    `copies` is for a model that autograd differentiates, and maps weights to their bf16 copies. Its matrices get a
    launch each: gathering their gradients would cost a pass, and memory while the activations are at their peak.
    """

    alignment = ALIGNMENT

    def __init__(
        self,
        module: nn.Module,
        settings: AdamWSettings,
        dtype: torch.dtype = torch.float32,
        copies: Mapping[Tensor, Tensor] | None = None,
        narrow: Sequence[Tensor] = (),
        only: Collection[Tensor] | None = None,
    ) -> None:
        super().__init__(module, settings, only)
        device, own = self.parameters[0].device, {*self.parameters}
        narrow = [p for p in narrow if p in own]
        copies = copies and {master: copy for master, copy in copies.items() if master in own}
        self._apart = list(narrow if copies is None else dict.fromkeys([*copies, *self.groups[0]["params"]]))
        self._starts, size = {}, 0
        for parameter in dict.fromkeys([*self._apart, *self.parameters]):
            self._starts[parameter] = size
            size += -(-parameter.numel() // self.alignment) * self.alignment

        def end_of(first: Iterable[Tensor]) -> int:
            return min((self._starts[p] for p in self._starts.keys() - {*first}), default=size)

        self._decayed, self._split = end_of(self.groups[0]["params"]), end_of(self._apart)
        self._master = torch.zeros(size, device=device)
        for parameter in self._starts:
            parameter.data = self._view(self._master, parameter).copy_(parameter.data)
        self._working = self._master[: 0 if dtype == torch.float32 else size if copies is None else end_of(copies)].to(
            dtype
        )
        self._gradient = self._master.new_zeros(size - self._split)
        self._narrow = self._working.new_zeros(self._split if narrow else 0)
        self._slots = {
            p: self._view(self._gradient, p, self._split) for p, at in self._starts.items() if at >= self._split
        }
        self._narrow_slots = {p: self._view(self._narrow, p) for p in narrow}
        for parameter in narrow:
            parameter.grad_dtype = None  # type: ignore[attr-defined]
        for master, copy in (copies or {}).items():
            copy.data = self._view(self._working, master)
        for matrix in module.modules():
            if isinstance(matrix, Matrix) and matrix.weight in own:
                matrix.slot = self._narrow_slots.get(matrix.weight, self._slots.get(matrix.weight))
                matrix.working = self._view(self._working, matrix.weight) if len(self._working) else None
        self._lr = torch.zeros((), device=device)
        self._allocate()

    @abstractmethod
    def _allocate(self) -> None:
        """Make the rule's own state."""

    def set_lr(self, lr: float) -> None:
        self._lr.fill_(lr)

    def grad_norm(self) -> Tensor:
        gradients = self._gradients().values()
        norms: list[Tensor] = []
        for dtype in (torch.float32, torch.bfloat16):
            if len(alike := [gradient for gradient in gradients if gradient.dtype == dtype]) > 1:
                norms += torch._foreach_norm(alike, 2, torch.float32)
            elif alike:  # a whole buffer, which that function would take in many launches
                norms.append(torch.linalg.vector_norm(alike[0], dtype=torch.float32))
        return torch.linalg.vector_norm(torch.stack(norms)) if len(norms) > 1 else norms[0]

    def restart(self, steps: int = 0) -> None:
        self._copy_to_working()

    def _copy_to_working(self) -> None:
        self._working.copy_(self._master[: len(self._working)])

    def _norm(self, norm: Tensor | None) -> Tensor:
        """What to clip by. It is zero where nothing is clipped."""
        if self.settings.clip_norm == math.inf:
            return torch.zeros_like(self._lr)
        return self.last_norm.copy_(self.grad_norm() if norm is None else norm)

    def _clip_factor(self, norm: Tensor | None) -> Tensor:
        return (self.settings.clip_norm / (self._norm(norm) + 1e-6)).clamp(max=1)

    def _view(self, buffer: Tensor, parameter: Tensor, offset: int = 0) -> Tensor:
        return buffer.narrow(0, self._starts[parameter] - offset, parameter.numel()).view(parameter.shape)

    def _gradients(self) -> dict[int, Tensor]:
        """By their start in the flat buffers. Those written straight to their slot cost no copy."""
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
        gathered = {self._split: self._gradient} if self._slots else {}
        if self._narrow_slots and all(p.grad is slot for p, slot in self._narrow_slots.items()):
            return {0: self._narrow} | gathered
        apart = {self._starts[p]: torch.zeros_like(p) if p.grad is None else p.grad.contiguous() for p in self._apart}
        return apart | gathered


class FlatAdamW(FlatOptimizer):
    """After the norm is read, one kernel clips, updates and writes the working copy: 34 bytes a parameter in all."""

    state_dtype = torch.float32

    def _allocate(self) -> None:
        self._exp_avg, self._exp_avg_sq = (torch.zeros_like(self._master, dtype=self.state_dtype) for _ in range(2))
        # In fp32, 1 - 0.999 ** step would lose four of its seven digits.
        self._betas = torch.tensor(self.settings.betas, dtype=torch.float64, device=self._lr.device)
        self._steps = self._betas.new_zeros(())

    def step(self, norm: Tensor | None = None) -> None:
        scalars = self._lr, self._norm(norm), 1 - self._betas ** self._steps.add_(1), self._steps
        for start, gradient in self._gradients().items():
            part = slice(start, start + gradient.numel())
            buffers = self._master[part], gradient, self._exp_avg[part], self._exp_avg_sq[part]
            working = self._working[part] if start < len(self._working) else None
            self._kernel()(buffers, working, self._decayed - start, scalars, self.settings)

    def moments(self) -> Moments:
        return {p: (self._view(self._exp_avg, p), self._view(self._exp_avg_sq, p)) for p in self.parameters}

    def restart(self, steps: int = 0) -> None:
        super().restart()
        self._steps.fill_(steps)
        self._exp_avg.zero_()
        self._exp_avg_sq.zero_()

    def _kernel(self) -> Callable[..., None]:
        from .kernels.adamw import adamw

        return adamw


def flat_layout(
    module: nn.Module, options: StepOptions, copies: Mapping[Tensor, Tensor] | None, one_pass: bool
) -> dict[str, Any]:
    """`FlatOptimizer`'s arguments. `one_pass` says that, without a micro-batch, a step has a single backward pass."""
    if options.optimizer != "flat":
        return {}
    narrow = []
    if one_pass and options.low_precision and not options.micro_batch and "accumulate" in options.kernels:
        narrow = [p for p in module.get_submodule("blocks").parameters() if p.ndim == 2]
    return {"dtype": torch.bfloat16 if options.low_precision else torch.float32, "copies": copies, "narrow": narrow}


def optimizer_for(
    module: nn.Module,
    options: StepOptions,
    settings: AdamWSettings,
    copies: Mapping[Tensor, Tensor] | None = None,
    one_pass: bool = False,
    only: Collection[Tensor] | None = None,
) -> Optimizer:
    """Exact AdamW. `updates` has the other rules."""
    if options.update != "adamw":
        raise Unsupported(f"update={options.update} is offered by TrainStep alone")
    if options.offload:
        raise Unsupported("offload is offered by TrainStep alone, on one device")
    if options.optimizer != "flat":
        return TorchAdamW(module, settings, options.optimizer == "fused", only)
    return FlatAdamW(module, settings, **flat_layout(module, options, copies, one_pass), only=only)
