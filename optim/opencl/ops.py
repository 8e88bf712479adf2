"""The model's operations as launches. `PlainOps` is a first port, and `tiled_ops` builds on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .driver.launch import Argument, Launch, Operation, Program, Written, ceil_div, power_of_two_below
from .driver.memory import View
from .tiles import Heads, Problem, Product, Tuning

PLAIN = Program.of("plain")

Scratch = Callable[[str, int, int], View]
"""Gives a [rows, cols] matrix that holds nothing between operations. Equal names may share memory."""


@dataclass(frozen=True)
class Attention:
    """One attention call's matrices, a row per token. `saved` has the shape that `Ops.attention_saves` gives."""

    shape: Heads
    positions: View
    q: View
    k: View
    v: View
    out: View
    saved: View


class PlainOps:
    """One work-item per output."""

    chunks_loss = False

    def __init__(self, tuning: Tuning, scratch: Scratch) -> None:
        self.tuning, self.scratch = tuning, scratch
        self.problems: list[Problem] = []
        """What has been given to a tiled kernel so far, for the tuner."""

    def matmul(
        self, a: View, b: View, c: View, a_t: bool = False, b_t: bool = False, addend: View | None = None
    ) -> Operation:
        """c = a b + addend, with an operand transposed first if its flag is set. The addend may be c itself."""
        problem = product_of(a, b, c, a_t, b_t)
        return [self._grid(PLAIN, "matmul", c.rows, c.cols, problem.k, a_t, b_t, a, b, *epilogue(addend, c, a))]

    def clear(self, x: View) -> Operation:
        return [self._elementwise("clear", x.rows, x.cols, Written(x))]

    def add(self, addend: View, x: View) -> Operation:
        return [self._elementwise("add", x.rows, x.cols, addend, Written(x, kept=True))]

    def column_sums(self, x: View, sums: View, adds: bool) -> Operation:
        width = self._width(x, sums)
        arguments = x.rows, x.cols, x, adds, Written(sums, adds)
        return [self._teams("reductions", "column_sums", x.cols // width, x.rows, width, *arguments)]

    def embed(self, ids: View, table: View, x: View) -> Operation:
        return [self._elementwise("embed", x.rows, x.cols, ids, table, Written(x), aligned=(table, x))]

    def embed_backward(self, ids: View, order: View, pad_id: int | None, d_x: View, d_table: View) -> Operation:
        """Adds to `d_table`. `order` lists the tokens sorted by id."""
        arguments = -1 if pad_id is None else pad_id % d_table.rows, ids, order, d_x, Written(d_table, kept=True)
        return [self._elementwise("embed_backward", d_x.rows, d_x.cols, *arguments, aligned=(d_x, d_table))]

    def rope(self, x: View, positions: View, cosines: View, sines: View, backward: bool = False) -> Operation:
        arguments = cosines.cols, -1.0 if backward else 1.0, positions, cosines, sines, Written(x, kept=True)
        return [self._elementwise("rope", x.rows, x.cols // 2, *arguments, aligned=(cosines, sines, x))]

    def swiglu(self, gate_up: View, y: View) -> Operation:
        return [self._elementwise("swiglu", y.rows, y.cols, gate_up, Written(y))]

    def swiglu_backward(self, d_y: View, gate_up: View) -> Operation:
        """Overwrites `gate_up` with its gradient."""
        return [self._elementwise("swiglu_backward", d_y.rows, d_y.cols, d_y, Written(gate_up, kept=True))]

    def norm(self, x: View, weight: View, eps: float, y: View, rstd: View) -> Operation:
        """RMSNorm of each run of `weight.cols` columns. `rstd` keeps one number for each."""
        count, per_row, width = segments(x, weight)
        return [
            self._line(PLAIN, "norm_rstd", count, count, per_row, width, float(eps), x, Written(rstd)),
            self._grid(PLAIN, "norm_apply", count, width, per_row, x, weight, rstd, Written(y)),
        ]

    def norm_backward(
        self, x: View, weight: View, rstd: View, d_y: View, d_x: View, adds_x: bool, d_weight: View, adds_weight: bool
    ) -> Operation:
        """Sets each gradient, or adds to it. `d_x` may be `d_y`."""
        count, per_row, width = shape = segments(x, weight)
        pulls, to_weight = self.scratch("rows", 1, count), Written(d_weight, adds_weight)
        inputs = x, weight, rstd, pulls, d_y
        return [
            self._line(PLAIN, "norm_backward_weight", width, *shape, x, rstd, d_y, adds_weight, to_weight),
            self._line(PLAIN, "norm_backward_pulls", count, *shape, x, weight, d_y, Written(pulls)),
            self._grid(PLAIN, "norm_backward_input", count, width, per_row, *inputs, adds_x, Written(d_x, adds_x)),
        ]

    def cross_entropy(self, logits: View, targets: View, scale: View, losses: View) -> Operation:
        """Each row's loss times `scale`. Overwrites the logits with the gradient of the sum."""
        rows, vocab, lse = logits.rows, logits.cols, self.scratch("rows", 1, logits.rows)
        return [
            self._line(PLAIN, "row_logsumexp", rows, rows, vocab, logits, Written(lse)),
            self._line(PLAIN, "row_losses", rows, rows, targets, scale, lse, logits, Written(losses)),
            self._grid(PLAIN, "logit_gradients", rows, vocab, targets, scale, lse, Written(logits, kept=True)),
        ]

    def attention_saves(self, shape: Heads) -> tuple[int, int]:
        return shape.sequences * shape.heads * shape.length, shape.length

    def attention(self, x: Attention) -> Operation:
        heads, scale, weights = _plain_heads(x.shape), x.shape.head_dim**-0.5, x.saved
        size, lse = (weights.rows, weights.cols), self.scratch("rows", 1, weights.rows)
        return [
            self._grid(PLAIN, "pair_dots", *size, *heads, scale, -math.inf, x.positions, x.q, x.k, Written(weights)),
            self._line(PLAIN, "row_logsumexp", weights.rows, *size, weights, Written(lse)),
            self._grid(PLAIN, "softmax", *size, lse, Written(weights, kept=True)),
            self._grid(PLAIN, "mix_keys", x.out.rows, x.out.cols, *heads, weights, x.v, Written(x.out)),
        ]

    def attention_backward(self, x: Attention, d_out: View, d_q: View, d_k: View, d_v: View) -> Operation:
        heads, scale, weights = _plain_heads(x.shape), x.shape.head_dim**-0.5, x.saved
        size = weights.rows, weights.cols
        pairs, dots = self.scratch("score gradients", *size), self.scratch("rows", 1, weights.rows)
        return [
            self._grid(PLAIN, "pair_dots", *size, *heads, 1.0, 0.0, x.positions, d_out, x.v, Written(pairs)),
            self._line(PLAIN, "row_dots", weights.rows, *size, weights, pairs, Written(dots)),
            self._grid(PLAIN, "softmax_backward", *size, scale, weights, dots, Written(pairs, kept=True)),
            self._grid(PLAIN, "mix_keys", d_q.rows, d_q.cols, *heads, pairs, x.k, Written(d_q)),
            self._grid(PLAIN, "mix_queries", d_k.rows, d_k.cols, *heads, pairs, x.q, Written(d_k)),
            self._grid(PLAIN, "mix_queries", d_v.rows, d_v.cols, *heads, weights, d_out, Written(d_v)),
        ]

    def clip_factor(self, gradients: list[View], max_norm: float, clip: View) -> Operation:
        """What `clip_grad_norm_` would multiply by."""
        squares, launches, start = self.scratch("rows", 1, sum(x.rows for x in gradients)), [], 0
        for x in gradients:
            width, mine = self._width(x), Written(squares.col_range(start, start := start + x.rows))
            launches.append(
                self._teams("reductions", "row_squares", x.rows, x.cols // width, width, x.rows, x.cols, x, mine)
            )
        arguments = squares.cols, float(max_norm), squares, Written(clip)
        return [*launches, self._teams("reductions", "clip_factor", 1, x.cols // width, width, *arguments)]

    def adamw(
        self, decayed: int, betas: tuple[float, float], eps: float, schedule: View, clip: View, *state: View
    ) -> Operation:
        """`state` is the gradients, means, squares and weights."""
        gradients, *updated = state
        arguments = decayed, 1.0 - betas[0], 1.0 - betas[1], float(eps), schedule, clip, gradients
        written = (Written(x, kept=True) for x in updated)
        return [self._elementwise("adamw", gradients.rows, gradients.cols, *arguments, *written, aligned=state)]

    def _width(self, *aligned: View | int) -> int:
        return 1

    def _team(self, vectors: int) -> int:
        return 1

    def _program(self, source: str, width: int, team: int = 1) -> Program:
        return Program.of(source, VW=width, TEAM=team, SIMD=self.tuning.simd and width > 1)

    def _elementwise(
        self, name: str, rows: int, cols: int, *arguments: Argument, aligned: tuple[View, ...] | None = None
    ) -> Launch:
        """`aligned` lists the matrices that are accessed by vectors, if not all are."""
        views = (x.view if isinstance(x, Written) else x for x in arguments if isinstance(x, View | Written))
        return self._grid(
            self._program("elementwise", self._width(cols, *(aligned or views))), name, rows, cols, *arguments
        )

    def _grid(self, program: Program, name: str, rows: int, cols: int, *arguments: Argument) -> Launch:
        """A work-item per vector. A CPU driver compiles a kernel again for each group size, so there is one size."""
        size = min(256, power_of_two_below(self.tuning.limits.work_group))
        across = min(32, size)
        groups = ceil_div(cols // dict(program.options)["VW"], across), ceil_div(rows, size // across)
        return Launch(program, name, groups, (across, size // across), (rows, cols, *arguments))

    def _line(self, program: Program, name: str, count: int, *arguments: Argument) -> Launch:
        size = min(32, self.tuning.limits.work_group)
        return Launch(program, name, (ceil_div(count, size),), (size,), arguments)

    def _teams(self, source: str, name: str, count: int, vectors: int, width: int, *arguments: Argument) -> Launch:
        """`count` teams, each of which has `vectors` to get through."""
        team = self._team(vectors)
        if team == 1 and source == "reductions":
            return self._line(self._program(source, width), name, count, *arguments)
        return Launch(self._program(source, width, team), name, (count,), (team,), arguments)


def product_of(a: View, b: View, c: View, a_t: bool, b_t: bool) -> Product:
    m, k = (a.cols, a.rows) if a_t else (a.rows, a.cols)
    depth, n = (b.cols, b.rows) if b_t else (b.rows, b.cols)
    if (m, n, k) != (c.rows, c.cols, depth):
        raise ValueError(f"cannot multiply [{m}, {k}] by [{depth}, {n}] into [{c.rows}, {c.cols}]")
    return Product(m, n, k, a_t, b_t)


def epilogue(addend: View | None, c: View, unread: View) -> tuple[Argument, ...]:
    """The last arguments of a product. Without an addend, `unread` fills its place."""
    return addend is not None, addend or unread, Written(c)


def segments(x: View, weight: View) -> tuple[int, int, int]:
    """How many runs a norm treats, how many lie in a row, and their width."""
    return x.rows * x.cols // weight.cols, x.cols // weight.cols, weight.cols


def _plain_heads(shape: Heads) -> tuple[int, ...]:
    return shape.length, shape.heads, shape.heads // shape.kv_heads, shape.head_dim
