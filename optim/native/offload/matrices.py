"""Matrices whose fp32 weights and gradients live on the host."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from ...layers import Matrix
from ...model import Llama
from ..memory import OFFLOAD_PIECE
from .pinning import pinned_zeros


def pieces(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Tensors of one size, cut alike into flat parts for which the device has room."""
    return list(zip(*(x.detach().view(-1).split(OFFLOAD_PIECE) for x in tensors), strict=True))


class Offloaded(Matrix):
    """The fp32 weight and its gradient are on the host. The device has only the copy that products read."""

    def __init__(
        self, matrix: Matrix, homes: Sequence[Tensor], dtype: torch.dtype, device: torch.device, one_product: bool
    ) -> None:
        """With `one_product`, a single product makes all of a pass's gradient. Otherwise it gathers in `slot`."""
        super().__init__(0, 0)
        self.weight, self.bias = nn.Parameter(homes[0].copy_(matrix.weight.detach())), matrix.bias
        self.copy = self.weight.detach().to(dtype).to(device, copy=True).requires_grad_()
        self.weight.grad_dtype = self.copy.grad_dtype = None  # type: ignore[attr-defined]
        self.gradient = homes[1]
        self.slot = None if one_product else torch.empty_like(self.copy, dtype=torch.float32)
        self.gradient_norm = torch.zeros((), device=device)

    @property
    def near(self) -> Tensor:
        return self.copy

    def cast(self, dtype: torch.dtype) -> Tensor:
        return self.copy

    def blank_gradient(self) -> Tensor:
        """A step's first product travels as it was made, which in bf16 is half the bytes. Sums are fp32."""
        if self.slot is not None:
            return self.slot
        return torch.empty_like(self.copy, dtype=self.copy.dtype if self.weight.grad is None else torch.float32)

    def settle(self, aside: Callable[[Callable[[], object]], object] = operator.call) -> None:
        """Add the device's gradient to the host's."""
        if (gradient := self.copy.grad) is None:
            return
        if self.weight.grad is not None:
            for piece, earlier in pieces(gradient, self.weight.grad):
                piece += earlier.to(piece.device, non_blocking=True)
        torch.linalg.vector_norm(gradient, dtype=torch.float32, out=self.gradient_norm)
        home = self.gradient.view(-1).view(gradient.dtype)[: gradient.numel()].view_as(gradient)
        # Only the copy: a kernel among the copies would wait for a gap between the products, and they behind it.
        aside(partial(home.copy_, gradient, non_blocking=True))
        self.weight.grad, self.copy.grad = home, None


def offload(model: Llama, device: torch.device) -> None:
    """Move a model from the CPU to the device, but for the master weights of its matrices."""
    matrices = [module for module in model.modules() if isinstance(module, Matrix)]
    homes = pinned_zeros([matrix.weight for matrix in matrices] * 2, device, model)
    pairs, in_blocks = zip(matrices, homes, homes[len(matrices) :], strict=False), {*model.blocks.modules()}
    model.replace(
        {matrix: Offloaded(matrix, pair, model.dtype, device, matrix in in_blocks) for matrix, *pair in pairs}
    )
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data = vector.data.to(device)


def bring_home(module: nn.Module) -> None:
    """Wait until the host may read and write the weights and gradients that it holds, all in fp32."""
    if matrices := [matrix for matrix in module.modules() if isinstance(matrix, Offloaded)]:
        for matrix in matrices:
            matrix.settle()
        torch.get_device_module(matrix.copy.device).synchronize(matrix.copy.device)
    for matrix in matrices:
        if (gradient := matrix.weight.grad) is not None and gradient.dtype != matrix.gradient.dtype:
            matrix.weight.grad = matrix.gradient.copy_(gradient.clone())  # the two overlap
