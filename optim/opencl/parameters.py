"""Where each of the model's tensors lies in a few flat buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..model import Llama
from ..spec import ModelSpec
from .driver.launch import round_up
from .driver.memory import Allocator, View

ALIGNMENT = 16
"""Elements; every tensor starts on the widest vector."""
ROW = 2048
"""The optimizer sees a slab as rows of this many elements."""


@dataclass
class Slab:
    used: int = 0
    decayed: int = 0
    """Matrices come first, so the elements that decay are the first so many."""

    @property
    def rows(self) -> int:
        return round_up(self.used, ROW) // ROW


class Layout:
    """Packs `Llama`'s parameters into slabs, each within the device's buffer limit. Padding holds zeros.

    Weights, gradients and both moments each have one matrix per slab, on the device or on the host.
    """

    def __init__(self, spec: ModelSpec, allocator: Allocator) -> None:
        with torch.device("meta"):
            self._model = Llama(spec)
        self.slabs = [Slab()]
        self._places: dict[str, tuple[int, int, torch.Size]] = {}
        for name, tensor in sorted(self._model.named_parameters(), key=lambda item: item[1].ndim == 1):
            size = round_up(tensor.numel(), ALIGNMENT)
            allocator.check_buffer(name, round_up(size, ROW))
            if round_up(self.slabs[-1].used + size, ROW) > allocator.buffer_items:
                self.slabs.append(Slab())
            slab = self.slabs[-1]
            self._places[name] = len(self.slabs) - 1, slab.used, tensor.shape
            slab.used += size
            slab.decayed += size if tensor.ndim > 1 else 0

    def views(self, slabs: Sequence[View]) -> dict[str, View]:
        """Each parameter on the device, under `Llama`'s own name for it. A vector is one row."""
        return {
            name: View(slabs[index].storage, offset, shape.numel() // shape[-1], shape[-1], shape[-1])
            for name, (index, offset, shape) in self._places.items()
        }

    def tensors(self, arrays: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """The same for slabs on the host."""
        return {
            name: torch.from_numpy(arrays[index].reshape(-1)[offset : offset + shape.numel()]).view(shape)
            for name, (index, offset, shape) in self._places.items()
        }

    def named(self, arrays: Sequence[np.ndarray]) -> dict[str, Tensor]:
        """Views of host slabs under Transformers' names."""
        tensors = self.tensors(arrays)
        by_identity = {id(parameter): tensors[name] for name, parameter in self._model.named_parameters()}
        return self._model.named(lambda parameter: by_identity[id(parameter)])

    def pack(self, tensors: Mapping[str, Tensor]) -> list[np.ndarray]:
        """Host slabs that hold the tensors given under Transformers' names."""
        arrays = [np.zeros((slab.rows, ROW), np.float32) for slab in self.slabs]
        for name, view in self.named(arrays).items():
            if name not in tensors or tensors[name].shape != view.shape:
                found = list(tensors[name].shape) if name in tensors else "none"
                raise ValueError(f"expected {name} of shape {list(view.shape)}, found {found}")
            view.copy_(tensors[name].detach())
        return arrays
