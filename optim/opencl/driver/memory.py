"""Device memory: buffers counted against the device's limits, and matrices inside them."""

import weakref
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyopencl as cl

from ..devices import Device

ITEM_BYTES = 4
"""Every element is a float32 or an int32."""
MAX_ITEMS = 2**31 - 2**20
"""Kernels index with int, and some look a tile past the end before they compare."""
PAGE_BYTES = 4096


class DeviceMemoryError(MemoryError):
    """The work does not fit the device. The message gives both sizes."""


def size_text(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size:,} bytes"


def page_aligned(items: int) -> np.ndarray:
    """Zeros that a driver can use in place."""
    spare = np.zeros(items + PAGE_BYTES // ITEM_BYTES, np.float32)
    start = -spare.ctypes.data % PAGE_BYTES // ITEM_BYTES
    return spare[start : start + items]


class Allocator:
    """Drivers allocate lazily and fail at some later launch, so the limits are checked here instead."""

    def __init__(self, context: cl.Context, device: Device) -> None:
        self.context, self.device = context, device
        self.buffer_items = min(device.limits.buffer_bytes // ITEM_BYTES, MAX_ITEMS)
        self.used_bytes = self.peak_bytes = self.allocations = 0

    @property
    def free_bytes(self) -> int:
        return self.device.limits.memory_bytes - self.used_bytes

    def check_buffer(self, name: str, items: int) -> None:
        if items > self.buffer_items:
            raise DeviceMemoryError(
                f"{name} needs a buffer of {size_text(items * ITEM_BYTES)}, "
                f"and {self.device.name} allows {size_text(self.buffer_items * ITEM_BYTES)}"
            )

    def allocate(self, name: str, items: int, host: np.ndarray | None = None) -> "Allocation":
        """With `host`, the buffer lives in that array."""
        self.check_buffer(name, items)
        size = items * ITEM_BYTES
        if size > self.free_bytes:
            raise DeviceMemoryError(
                f"{name} brings the memory in use to {size_text(self.used_bytes + size)}, "
                f"and {self.device.name} has {size_text(self.device.limits.memory_bytes)}"
            )
        flags = cl.mem_flags.READ_WRITE | (0 if host is None else cl.mem_flags.USE_HOST_PTR)
        allocation = Allocation(cl.Buffer(self.context, flags, size, host))
        self.allocations += 1
        self._count(size)
        weakref.finalize(allocation, self._count, -size)
        return allocation

    def _count(self, size: int) -> None:
        self.used_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)


@dataclass(eq=False)
class Allocation:
    """Counted until the last reference to it goes."""

    buffer: cl.Buffer


@dataclass(eq=False)
class Storage:
    """A run of elements on the device, on the host, or in host memory that the device uses in place."""

    name: str
    items: int
    device: Allocation | None = None
    host: np.ndarray | None = None

    @property
    def buffer(self) -> Any:
        assert self.device is not None
        return self.device.buffer


@dataclass(frozen=True)
class View:
    """A row-major matrix in a storage. Rows are `stride` apart; a stride of 0 repeats one row."""

    storage: Storage
    offset: int
    rows: int
    cols: int
    stride: int

    @property
    def end(self) -> int:
        return self.offset + (self.rows - 1) * self.stride + self.cols

    @property
    def dense(self) -> bool:
        return self.rows == 1 or self.stride == self.cols

    def row_range(self, start: int, stop: int) -> "View":
        assert 0 <= start < stop <= self.rows
        return replace(self, offset=self.offset + start * self.stride, rows=stop - start)

    def col_range(self, start: int, stop: int) -> "View":
        assert 0 <= start < stop <= self.cols
        return replace(self, offset=self.offset + start, cols=stop - start)

    def reshaped(self, rows: int, cols: int) -> "View":
        """The first rows x cols elements."""
        assert self.dense and rows * cols <= self.rows * self.cols
        return replace(self, rows=rows, cols=cols, stride=cols)

    def repeated(self, rows: int) -> "View":
        assert self.rows == 1
        return replace(self, rows=rows, stride=0)


def vector_width(widest: int, *things: View | int) -> int:
    """The largest power of two up to `widest` that divides every number, and every view's offset, stride and width."""
    numbers = [n for x in things for n in ((x.offset, x.stride, x.cols) if isinstance(x, View) else (x,))]
    return int(np.gcd.reduce([widest, *numbers]))
