"""Weight gradients on a CPU from several micro-batches at once.

A product over a micro-batch's few rows reads and writes the whole gradient for little arithmetic. The price of
grouping is a copy of each product's operands for every micro-batch of a group.
"""

from torch import Tensor

from ..layers import Matrix
from ..native.products import Operand, Products, accumulate

# Beyond about this many rows, a larger product is no quicker for each row.
GROUP_ROWS = 320
LARGEST_GROUP = 5


class _Group:
    """One matrix's operands, as [micro-batches, rows, features]. Those from `turn` to the end make the first group."""

    def __init__(self, size: int, turn: int, a: Tensor, b: Tensor) -> None:
        self.a, self.b = a.new_empty(size, *a.shape), b.new_empty(size, *b.shape)
        self.turn = self.start = self.end = turn % size

    def add(self, matrix: Matrix, a: Tensor, b: Tensor) -> None:
        self.a[self.end], self.b[self.end] = a, b  # copies, since an engine reuses the buffers that it receives in
        self.end += 1
        if self.end == len(self.a):
            self.run(matrix, 0)

    def run(self, matrix: Matrix, next_start: int) -> None:
        if self.start < self.end:
            accumulate(matrix, *(Operand(x[self.start : self.end].flatten(0, 1).T) for x in (self.a, self.b)))
        self.start = self.end = next_start


class GroupedProducts(Products):
    """For fp32, and one shape of micro-batch in a step. Gradients are complete only after `finish`."""

    def __init__(self) -> None:
        super().__init__()
        self._groups: dict[Matrix, _Group] = {}
        self._rows = 0

    def add_gradient(self, matrix: Matrix, a: Operand, b: Operand) -> None:
        if (rows := a.data.shape[1]) != self._rows:
            self._groups, self._rows = {}, rows
        # Matrices fill up in turn, so that all backward passes take about as long. With an odd size, a layer's four
        # matrices do not fall on the same turn in every layer.
        size = min(GROUP_ROWS // rows, LARGEST_GROUP) | 1
        if size == 1:
            return accumulate(matrix, a, b)
        if matrix not in self._groups:
            self._groups[matrix] = _Group(size, len(self._groups), a.data.T, b.data.T)
        self._groups[matrix].add(matrix, a.data.T, b.data.T)

    def finish(self) -> None:
        for matrix, group in self._groups.items():
            group.run(matrix, group.turn)
