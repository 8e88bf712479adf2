"""One product or attention call on random inputs, ready to be checked and timed with any tile."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

from ...race import wall_seconds
from ..driver.launch import Operation
from ..driver.memory import View
from ..driver.runtime import Runtime
from ..ops import Attention, PlainOps
from ..plan import Workspace
from ..tiled_ops import FusedOps
from ..tiles import Heads, Problem, Product, Tuning

TOLERANCE = 2e-4
"""Of the largest error over the largest value. Rounding stays ten times below it, and one missing term lies above."""


class Trial(ABC):
    outputs: list[View]

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self._scratch = runtime, Workspace(runtime, scratch=True)
        self._random = np.random.default_rng(0)

    @abstractmethod
    def _operations(self, ops: PlainOps) -> list[Operation]: ...

    @abstractmethod
    def error(self) -> float:
        """How far the outputs on the device are from a result computed on the host. NaN if any is."""

    def checked(self, tuning: Tuning) -> Callable[[], None]:
        """A function that queues the work. Raises ArithmeticError if the result is wrong."""
        ops = FusedOps(tuning, self._scratch)
        operations = self._operations(ops)
        self.runtime.run([*map(ops.clear, self.outputs), *operations])
        if not (error := self.error()) < TOLERANCE:
            raise ArithmeticError(f"expected an error under {TOLERANCE:g}, found {error:.2g}")
        return lambda: self.runtime.run(operations)

    def seconds(self, work: Callable[[], None], samples: int = 3, least: float = 0.003) -> list[float]:
        """Seconds a call, from samples that each last about `least` or hold one call."""
        self.runtime.finish()
        calls = max(1, int(least / wall_seconds(work, self.runtime.finish)))
        return [wall_seconds(work, self.runtime.finish, calls) for _ in range(samples)]

    def _values(self, rows: int, cols: int) -> np.ndarray:
        # Repeating a block of prime length is far quicker than drawing every value, and lines up with no tile.
        return np.resize(self._random.standard_normal(1_000_003, np.float32), (rows, cols))


class ProductTrial(Trial):
    """Checked by Freivalds' method: c x must equal a (b x) for random signs x, which every element of c affects."""

    def __init__(self, runtime: Runtime, problem: Product) -> None:
        super().__init__(runtime)
        self.problem, m, n, k = problem, problem.m, problem.n, problem.k
        a, b = self._values(*((k, m) if problem.a_t else (m, k))), self._values(*((n, k) if problem.b_t else (k, n)))
        self.a, self.b, self.c = runtime.upload("a", a), runtime.upload("b", b), runtime.empty("c", m, n)
        runtime.drain()
        self.outputs, self._signs = [self.c], self._random.choice(np.array([-1, 1], np.float32), n)
        self._expected = (a.T if problem.a_t else a) @ ((b.T if problem.b_t else b) @ self._signs)

    def _operations(self, ops: PlainOps) -> list[Operation]:
        return [ops.matmul(self.a, self.b, self.c, self.problem.a_t, self.problem.b_t)]

    def error(self) -> float:
        return _difference(self.runtime.read(self.c) @ self._signs, self._expected)


class AttentionTrial(Trial):
    """Forward and backward, checked against torch."""

    def __init__(self, runtime: Runtime, shape: Heads) -> None:
        super().__init__(runtime)
        tokens, counts = shape.sequences * shape.length, (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
        arrays = [self._values(tokens, count * shape.head_dim) for count in counts]
        self._shape, self._inputs = shape, [runtime.upload("q, k, v and a gradient", array) for array in arrays]
        self._positions = runtime.upload("positions", np.arange(tokens, dtype=np.int32) % shape.length)
        self._saved = runtime.empty("lse", shape.sequences * shape.heads, shape.length)
        self.outputs = [runtime.empty("results", x.rows, x.cols) for x in self._inputs]
        split = shape.sequences, shape.length, -1, shape.head_dim
        *qkv, d_out = (torch.from_numpy(x).view(split).transpose(1, 2).requires_grad_() for x in arrays)
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True, enable_gqa=True)
        results = *torch.autograd.grad(out, qkv, d_out), out.detach()
        self._expected = [x.transpose(1, 2).reshape(tokens, -1).numpy() for x in results]

    def _operations(self, ops: PlainOps) -> list[Operation]:
        (q, k, v, d_out), (d_q, d_k, d_v, out) = self._inputs, self.outputs
        call = Attention(self._shape, self._positions, q, k, v, out, self._saved)
        return [ops.attention(call), ops.attention_backward(call, d_out, d_q, d_k, d_v)]

    def error(self) -> float:
        pairs = zip(self.outputs, self._expected, strict=True)
        return float(np.max([_difference(self.runtime.read(view), expected) for view, expected in pairs]))


def trial_for(runtime: Runtime, problem: Problem) -> Trial:
    return ProductTrial(runtime, problem) if isinstance(problem, Product) else AttentionTrial(runtime, problem)


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max() / max(np.abs(expected).max(), 1.0))
