"""Pick a kernel's tile by timing each candidate once for a device and a size."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch
import triton
from torch import Tensor

from ...race import decided
from ..choose import fastest

Tile = TypeVar("Tile", bound=tuple[int, ...])
_raced: dict[tuple[str, torch.device], list[int]] = {}


def fastest_tile(run: Callable[[Tile], object], tiles: tuple[Tile, ...], x: Tensor, problem: str) -> Tile:
    """Inputs `x` of about one size share a choice. Tiles that the device has no room for are passed over."""
    if not x.is_cuda or len(tiles) == 1:
        return tiles[0]
    key = f"tile {problem} {x.dtype} elements<2^{x.numel().bit_length()}"

    def race() -> list[int]:
        if (key, x.device) not in _raced:
            fitting = {}
            for tile in tiles:
                with suppress(triton.OutOfResources):
                    run(tile)
                    fitting[tile] = partial(run, tile)
            _raced[key, x.device] = list(fastest(fitting) or tiles[0])
        return _raced[key, x.device]

    return tiles[tiles.index(tuple(decided(key, race)))]
