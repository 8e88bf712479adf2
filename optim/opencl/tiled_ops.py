"""The rungs above the plain kernels. Each class replaces one kind of kernel in the one before it."""

from .driver.launch import Argument, Launch, Operation, Program, Written, ceil_div, round_up
from .driver.memory import View, vector_width
from .ops import Attention, PlainOps, epilogue, product_of, segments
from .tiles import Heads


class TiledMatmulOps(PlainOps):
    """Tiled, register-blocked, vectorized matrix products."""

    def matmul(
        self, a: View, b: View, c: View, a_t: bool = False, b_t: bool = False, addend: View | None = None
    ) -> Operation:
        self.problems.append(problem := product_of(a, b, c, a_t, b_t))
        tile, simd = self.tuning.matmul(problem), self.tuning.simd
        options = {
            "TILE_N": tile.n,
            "TILE_K": tile.k,
            "ITEM_M": tile.item_m,
            "ITEM_N": tile.item_n,
            "A_T": a_t,
            "B_T": b_t,
        }
        if simd:
            program = Program.of("matmul_packed", VW=self.tuning.vector, **options)
        else:
            program = Program.of("matmul_tiled", VW=_quads(a, b, c, addend or c), TILE_M=tile.m, **options)
        depth = round_up(ceil_div(problem.k, tile.parts), 16 if simd else tile.k)
        parts = ceil_div(problem.k, depth)
        groups = (ceil_div(c.rows, tile.m) * ceil_div(c.cols, tile.n) * parts,)
        size, arguments = (tile.group_size(simd),), (c.rows, c.cols, problem.k, depth, tile.m, a, b)
        if parts == 1:
            return [Launch(program, "matmul", groups, size, (*arguments, *epilogue(addend, c, a)))]
        partial = self.scratch("partial sums", parts * c.rows, c.cols)
        adder = self._program("elementwise", vector_width(self.tuning.vector, partial, c, addend or c))
        return [
            Launch(program, "matmul", groups, size, (*arguments, *epilogue(None, partial, a))),
            self._grid(adder, "add_parts", c.rows, c.cols, parts, partial, *epilogue(addend, c, partial)),
        ]


class TiledAttentionOps(TiledMatmulOps):
    """Attention in tiles, with an online softmax. Only each row's log-sum-exp is kept for the backward pass."""

    def attention_saves(self, shape: Heads) -> tuple[int, int]:
        return shape.sequences * shape.heads, shape.length

    def attention(self, x: Attention) -> Operation:
        self.problems.append(x.shape)
        return [self._attend("attend", x, x.shape.heads, (x.out,), Written(x.out), Written(x.saved))]

    def attention_backward(self, x: Attention, d_out: View, d_q: View, d_k: View, d_v: View) -> Operation:
        delta, aligned = self.scratch("rows", x.saved.rows, x.saved.cols), (x.out, d_out, d_q, d_k, d_v)
        queries = x.out, x.saved, d_out, Written(delta), Written(d_q)
        keys = x.saved, d_out, delta, Written(d_k), Written(d_v)
        return [
            self._attend("attend_backward_queries", x, x.shape.heads, aligned, *queries),
            self._attend("attend_backward_keys", x, x.shape.kv_heads, aligned, *keys),
        ]

    def _attend(self, name: str, x: Attention, heads: int, aligned: tuple[View, ...], *arguments: Argument) -> Launch:
        shape, tile, simd = x.shape, self.tuning.attention(x.shape), self.tuning.simd
        options = {"HEAD_DIM": shape.head_dim, "ROWS": tile.rows, "COLS": tile.cols, "ITEM_ROWS": tile.item_rows}
        if simd:
            program = Program.of("attention_lanes", VW=self.tuning.vector, SIMD=1, **options)
        else:
            program = Program.of("attention_tiled", VW=_quads(shape.head_dim, x.q, x.k, x.v, *aligned), **options)
        groups = (shape.sequences * heads * ceil_div(shape.length, tile.rows),)
        sizes = shape.sequences, shape.length, shape.heads, shape.kv_heads, shape.head_dim**-0.5
        return Launch(program, name, groups, (tile.group_size(simd),), (*sizes, x.positions, x.q, x.k, x.v, *arguments))


class FusedOps(TiledAttentionOps):
    """Vectors everywhere, one kernel for a norm or the loss, and logits made a chunk at a time."""

    chunks_loss = True

    def norm(self, x: View, weight: View, eps: float, y: View, rstd: View) -> Operation:
        count, per_row, width = segments(x, weight)
        vector, arguments = (
            self._width(x, weight, y),
            (per_row, width, float(eps), x, weight, Written(y), Written(rstd)),
        )
        return [self._teams("fused", "norm", count, width // vector, vector, *arguments)]

    def norm_backward(
        self, x: View, weight: View, rstd: View, d_y: View, d_x: View, adds_x: bool, d_weight: View, adds_weight: bool
    ) -> Operation:
        count, per_row, width = segments(x, weight)
        run = ceil_div(count, max(64, 4 * self.tuning.busy_groups))
        partial, vector = self.scratch("partial sums", ceil_div(count, run), width), self._width(x, weight, d_y, d_x)
        arguments = count, run, per_row, width, x, weight, rstd, d_y, adds_x, Written(d_x, adds_x), Written(partial)
        return [
            self._teams("fused", "norm_backward", partial.rows, width // vector, vector, *arguments),
            *self.column_sums(partial, d_weight, adds_weight),
        ]

    def cross_entropy(self, logits: View, targets: View, scale: View, losses: View) -> Operation:
        vector = self._width(logits.offset, logits.stride)
        arguments = logits.cols, targets, scale, Written(logits, kept=True), Written(losses)
        return [self._teams("fused", "cross_entropy", logits.rows, logits.cols // vector, vector, *arguments)]

    def _width(self, *aligned: View | int) -> int:
        return vector_width(self.tuning.vector, *aligned)

    def _team(self, vectors: int) -> int:
        return self.tuning.team(vectors)


def _quads(*aligned: View | int) -> int:
    return 4 if vector_width(4, *aligned) == 4 else 1
