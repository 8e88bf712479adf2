"""Matrices whose fp32 weights and gradients live on the host."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...layers import Matrix
from ...model import Llama
from ..memory import OFFLOAD_PIECE
from .parking import Parking


def pinned(likes: Sequence[Tensor], device: torch.device, owner: object) -> list[Tensor]:
    """fp32 zeros of these shapes, which the device can copy while it computes, for as long as `owner` lives.

    torch's own pinned memory comes in powers of two, and so can take twice as much.
    """
    memory = torch.zeros(sum(sizes := [like.numel() for like in likes]))
    if device.type == "cuda":
        if error := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise Unsupported(
                f"offload could not pin {memory.nbytes / 2**30:.1f} GiB of host memory (CUDA error {error})"
            )
        weakref.finalize(owner, _unpin, memory, device).atexit = False
    return [part.view(like.shape) for part, like in zip(memory.split(sizes), likes, strict=True)]


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def pieces(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Tensors of one size, cut alike into flat parts for which the device has room."""
    return list(zip(*(x.detach().view(-1).split(OFFLOAD_PIECE) for x in tensors), strict=True))


class Offloaded(Matrix):
    """The fp32 weight and its gradient are on the host. The device has only the copy that products read."""

    def __init__(
        self, matrix: Matrix, homes: Sequence[Tensor], dtype: torch.dtype, device: torch.device, one_product: bool
    ) -> None:
        """With `one_product`, a single product makes all of a pass's gradient."""
        super().__init__(0, 0)
        self.weight, self.bias = nn.Parameter(homes[0].copy_(matrix.weight.detach())), matrix.bias
        self.copy = self.weight.detach().to(dtype).to(device, copy=True).requires_grad_()
        self.weight.grad_dtype = self.copy.grad_dtype = None  # type: ignore[attr-defined]
        self.gradient, self._one_product = homes[1], one_product
        self.gradient_norm = torch.zeros((), device=device)

    @property
    def near(self) -> Tensor:
        return self.copy

    def cast(self, dtype: torch.dtype) -> Tensor:
        return self.copy

    def blank_gradient(self) -> Tensor:
        """A step's first product travels as it was made, which in bf16 is half the bytes. Sums are fp32."""
        first = self._one_product and self.weight.grad is None
        return torch.empty_like(self.copy, dtype=self.copy.dtype if first else torch.float32)

    def settle(self) -> None:
        """Add the device's gradient to the host's, on the current stream."""
        if (gradient := self.copy.grad) is None:
            return
        if self.weight.grad is not None:
            for piece, earlier in pieces(gradient, self.weight.grad):
                piece += earlier.to(piece.device, non_blocking=True)
        self.gradient_norm.copy_(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        home = self.gradient.view(-1).view(gradient.dtype)[: gradient.numel()].view_as(gradient)
        self.weight.grad, self.copy.grad = home.copy_(gradient, non_blocking=True), None


def offload(model: Llama, device: torch.device) -> None:
    """Move a model from the CPU to the device, but for the master weights of its matrices."""
    matrices = [module for module in model.modules() if isinstance(module, Matrix)]
    homes, in_blocks = pinned([matrix.weight for matrix in matrices] * 2, device, model), {*model.blocks.modules()}
    pairs = zip(matrices, homes, homes[len(matrices) :], strict=False)
    model.replace(
        {matrix: Offloaded(matrix, pair, model.dtype, device, matrix in in_blocks) for matrix, *pair in pairs}
    )
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data = vector.data.to(device)
    model.keeping_inputs = Parking(device).block


def bring_home(module: nn.Module) -> None:
    """Wait until the host may read and write the weights and gradients that it holds, all in fp32."""
    if matrices := [matrix for matrix in module.modules() if isinstance(matrix, Offloaded)]:
        for matrix in matrices:
            matrix.settle()
        torch.get_device_module(matrix.copy.device).synchronize(matrix.copy.device)
    for matrix in matrices:
        if (gradient := matrix.weight.grad) is not None and gradient.dtype != matrix.gradient.dtype:
            matrix.weight.grad = matrix.gradient.copy_(gradient.clone())  # the two overlap
