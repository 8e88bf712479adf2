"""Pick a kernel's tile by timing each candidate once for a device and a size."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import triton
from torch import Tensor

from ..choose import fastest

Tile = TypeVar("Tile")
_chosen: dict[Hashable, Any] = {}


def fastest_tile(run: Callable[[Tile], object], tiles: tuple[Tile, ...], x: Tensor, problem: Hashable) -> Tile:
    """Inputs `x` of about one size share a choice. Tiles that the device has no room for are passed over."""
    if not x.is_cuda or len(tiles) == 1:
        return tiles[0]
    key = problem, x.device, x.dtype, x.numel().bit_length()
    if key not in _chosen:
        fitting = {}
        for tile in tiles:
            with suppress(triton.OutOfResources):
                run(tile)
                fitting[tile] = partial(run, tile)
        _chosen[key] = fastest(fitting) or tiles[0]
    return _chosen[key]
