"""Tile shapes: what each needs of a device, the defaults, and the candidates that the tuner tries."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from itertools import product

from ..errors import Unsupported
from .devices import Device, Limits
from .driver.launch import ceil_div, power_of_two_below, round_up


@dataclass(frozen=True)
class Product:
    """[m, k] times [k, n]. `a_t` and `b_t` say that an operand is stored transposed."""

    m: int
    n: int
    k: int
    a_t: bool = False
    b_t: bool = False

    def __str__(self) -> str:
        return f"matmul {'NT'[self.a_t]}{'NT'[self.b_t]} {self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True)
class Heads:
    """The shape of one attention call."""

    sequences: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int

    def __str__(self) -> str:
        return f"attention {self.sequences}x{self.length} {self.heads}/{self.kv_heads}x{self.head_dim}"

    @property
    def flops(self) -> int:
        """Forward and backward, over half of the square."""
        return 6 * self.sequences * self.heads * self.head_dim * self.length**2


@dataclass(frozen=True)
class MatmulTile:
    """A work-group's block of the result, the depth it takes at a time, and a work-item's block in registers."""

    m: int
    n: int
    k: int
    item_m: int
    item_n: int
    parts: int = 0
    """How many groups share each block's sum. 0 means as many as it takes to fill the device."""

    def group_size(self, simd: bool) -> int:
        return 1 if simd else self.m // self.item_m * (self.n // self.item_n)

    def local_bytes(self, simd: bool) -> int:
        return 4 * self.k * (self.n + 8 * self.item_m if simd else 2 * (self.m + self.n + 8))

    def fits(self, tuning: "Tuning") -> bool:
        if min(self.m, self.n, self.k, self.item_m, self.item_n) < 1 or self.parts < 0:
            return False
        if tuning.simd:
            rests = [self.item_m % 2, self.item_n % tuning.vector, self.k % tuning.vector, self.n % self.item_n]
        else:
            rests = [self.item_m % 4, self.item_n % 4, self.k % 4]
            rests += [self.m % (4 * self.item_m), self.n % (8 * self.item_n)]
        return not any(rests) and tuning.allows(self.group_size(tuning.simd), self.local_bytes(tuning.simd))


@dataclass(frozen=True)
class AttentionTile:
    """The rows that a work-group owns, the rows that it streams at a time, and the rows of sums in registers."""

    rows: int
    cols: int
    item_rows: int

    def group_size(self, simd: bool) -> int:
        return 1 if simd else 8 * self.rows // self.item_rows

    def local_bytes(self, simd: bool, head_dim: int) -> int:
        tiles = 2 * (self.rows + self.cols) * (round_up(head_dim, 32) + 4) + self.rows * (self.cols + 4)
        return 0 if simd else 4 * (tiles + max(8 * self.rows, 3 * self.cols))

    def fits(self, tuning: "Tuning", head_dim: int) -> bool:
        if min(self.rows, self.cols, self.item_rows) < 1:
            return False
        if tuning.simd:
            return not (self.rows % tuning.vector or self.cols % self.item_rows)
        # The backward pass keeps two sums of head_dim / 8 floats for each of a work-item's rows.
        whole = not (self.rows % self.item_rows or self.cols % 8) and self.item_rows * head_dim <= max(128, head_dim)
        return whole and tuning.allows(self.group_size(False), self.local_bytes(False, head_dim))


Problem = Product | Heads
Tile = MatmulTile | AttentionTile


@dataclass(frozen=True)
class Tuning:
    """How kernels are shaped for one device. Tiles are listed best first; the first that fits is used."""

    name: str
    simd: bool
    """CPU kernels, where a work-item is a thread with vector registers; otherwise GPU kernels, with local memory."""
    vector: int
    limits: Limits
    busy_groups: int
    """How many work-groups keep the device busy."""
    logit_bytes: int
    """The most logits that the chunked loss holds at once."""
    matmuls: tuple[MatmulTile, ...]
    attentions: tuple[AttentionTile, ...]
    tuned: Mapping[Problem, Tile] = field(default_factory=dict)
    """The tuner's choices."""

    def allows(self, group_size: int, local_bytes: int) -> bool:
        return group_size <= self.limits.work_group and local_bytes <= self.limits.local_bytes

    def fits(self, problem: Problem, tile: Tile) -> bool:
        if isinstance(problem, Product):
            return isinstance(tile, MatmulTile) and tile.fits(self)
        return isinstance(tile, AttentionTile) and tile.fits(self, problem.head_dim)

    def matmul(self, problem: Product) -> MatmulTile:
        """The tile for this product, with its `parts` settled."""
        tile = self._tuned(problem) or self._default_matmul(problem)
        assert isinstance(tile, MatmulTile)
        if self.simd and not tile.parts:  # shorter blocks are free, where parts cost a pass over the result
            wanted = ceil_div(self.busy_groups, ceil_div(problem.n, tile.n))
            tile = replace(tile, m=min(tile.m, round_up(ceil_div(problem.m, wanted), 16 * tile.item_m)))
        parts = tile.parts or min(self.busy_groups // _blocks(problem, tile), problem.k // (512 if self.simd else 128))
        return replace(tile, parts=parts if tile.parts or parts > 2 else 1)  # two do not repay the extra launch

    def attention(self, problem: Heads) -> AttentionTile:
        tile = self._tuned(problem) or self._fitting(problem, self.attentions)[0]
        assert isinstance(tile, AttentionTile)
        return tile

    def candidates(self, problem: Problem) -> list[Tile]:
        """What the tuner may try: the default, then the others from the nearest to the farthest."""
        default: Tile = self.matmul(problem) if isinstance(problem, Product) else self.attention(problem)
        others = [tile for tile in dict.fromkeys(self._space(problem)) if tile != default and self.fits(problem, tile)]
        return [default, *self.nearest_first(others, default)]

    @staticmethod
    def nearest_first(tiles: list[Tile], centre: Tile) -> list[Tile]:
        def distance(tile: Tile) -> float:
            return sum(abs(math.log(a / b)) for a, b in zip(astuple(tile), astuple(centre), strict=True))

        return sorted(tiles, key=distance)

    def team(self, vectors: int) -> int:
        """How many work-items share a row of so many vectors."""
        wanted = 32 if vectors <= 256 else 256
        return 1 if self.simd else min(wanted, power_of_two_below(self.limits.work_group))

    def _tuned(self, problem: Problem) -> Tile | None:
        """A shared step or a short batch has fewer tokens than were tuned for, so a problem's near twin serves too."""
        if problem in self.tuned:
            return self.tuned[problem]
        for known, tile in self.tuned.items():
            if type(known) is type(problem) and known.flops / 8 <= problem.flops <= known.flops:
                differing = [name for name, value in vars(known).items() if value != getattr(problem, name)]
                if differing in (["m"], ["k"], ["sequences"], ["length"]):
                    return replace(tile, parts=0) if isinstance(tile, MatmulTile) else tile
        return None

    def _default_matmul(self, problem: Product) -> MatmulTile:
        tiles = [tile for tile in self._fitting(problem, self.matmuls) if isinstance(tile, MatmulTile)]
        if self.simd:
            return tiles[0]
        # The largest tile that is not mostly padding and still fills the device, if need be by cutting a deep sum. A
        # tile that takes most of the registers leaves no other group to hide its stores, so it needs a deep sum too.
        for tile in tiles:
            groups = _blocks(problem, tile) * max(1, problem.k // 256)
            deep = tile.item_m * tile.item_n <= 64 or problem.k >= 512
            if deep and 8 * groups >= 7 * self.busy_groups and 2 * problem.m > tile.m and 2 * problem.n > tile.n:
                return tile
        return min(tiles, key=lambda tile: tile.m * tile.n)

    def _fitting(self, problem: Problem, tiles: tuple[Tile, ...]) -> list[Tile]:
        if fitting := [tile for tile in tiles if self.fits(problem, tile)]:
            return fitting
        raise Unsupported(
            f"no tile for {problem} fits work-groups of {self.limits.work_group} "
            f"with {self.limits.local_bytes:,} bytes of local memory"
        )

    def _space(self, problem: Problem) -> list[Tile]:
        v = self.vector
        if isinstance(problem, Heads):
            sizes = ((v, 2 * v, 3 * v), (32, 64, 128), (4, 8)) if self.simd else ((16, 32, 64), (16, 32, 64), (1, 2, 4))
            return [AttentionTile(*shape) for shape in product(*sizes)]
        if self.simd:
            items = [(4, 2 * v), (4, 3 * v), (4, 4 * v), (6, 2 * v), (8, 2 * v), (8, 3 * v), (12, 2 * v)]
            blocks = product((self.matmuls[0].m,), (128, 256, 512), (128, 256, 512))
        else:
            items = [(4, 4), (8, 4), (8, 8), (8, 16), (16, 8)]
            blocks = product((32, 64, 128, 256), (64, 128), (8, 16, 32))
        shapes = [MatmulTile(m, round_up(n, item[1]), k, *item) for (m, n, k), item in product(blocks, items)]
        settled = [replace(self, tuned={problem: t}).matmul(problem) for t in shapes if t.fits(self)]
        return [
            replace(t, parts=p)
            for t in settled
            for p in (t.parts, ceil_div(t.parts, 2), 2 * t.parts if t.parts > 1 else 1)
        ]


def _blocks(problem: Product, tile: MatmulTile) -> int:
    return ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n)


def tile_set_for(device: Device) -> str:
    name = f"{device.name} {device.platform}".lower()
    if device.kind == "cpu" and "rusticl" not in name:  # Mesa's llvmpipe imitates a GPU
        return "cpu"
    if any(part in name for part in ("gfx1036", "gfx1037", "raphael", "mendocino", "610m")):
        return "gfx1036"
    return "nvidia" if "nvidia" in name else "gpu"


def default_tuning(device: Device, name: str | None = None) -> Tuning:
    """`name` is `cpu`, `gpu`, `nvidia` or `gfx1036`; by default it follows from the device. Any runs on any device."""
    name, limits, units = name or tile_set_for(device), device.limits, device.compute_units
    if "rusticl" in device.platform.lower():  # Mesa 22.3 was seen to count each local array twice
        limits = replace(limits, local_bytes=limits.local_bytes // 2)
    matmuls: tuple[MatmulTile, ...]
    small = MatmulTile(64, 64, 16, 4, 4), MatmulTile(32, 64, 16, 4, 4), MatmulTile(32, 32, 8, 4, 4)
    narrow = AttentionTile(32, 32, 2), AttentionTile(16, 32, 2), AttentionTile(16, 16, 1), AttentionTile(8, 8, 1)
    if name == "gpu":  # under 128 registers, which most GPUs have
        matmuls = MatmulTile(128, 128, 8, 8, 8), MatmulTile(128, 64, 16, 8, 4), *small
        return Tuning(name, False, 4, limits, 2 * units, 256 * 2**20, matmuls, narrow)
    if name == "nvidia":  # from a search on an H100
        large = MatmulTile(128, 128, 16, 16, 8), MatmulTile(64, 128, 16, 8, 8)
        matmuls = *large, MatmulTile(32, 64, 32, 4, 4), MatmulTile(32, 32, 32, 4, 4), small[-1]
        return Tuning(name, False, 4, limits, 2 * units, 256 * 2**20, matmuls, (AttentionTile(16, 64, 2), *narrow))
    if name == "gfx1036":
        # Two compute units, which drivers report as one. Memory is slow and shared, so tiles are large, and each
        # leaves registers and local memory for several groups at once.
        matmuls = MatmulTile(128, 128, 8, 8, 8), *small
        attentions = AttentionTile(64, 32, 2), narrow[0], AttentionTile(32, 16, 1), *narrow[1:]
        return Tuning(name, False, 4, limits, 8, 128 * 2**20, matmuls, attentions)
    if name == "cpu":
        # Sums take half of the 32 vector registers of AVX-512 and of Arm, whose vectors hold 4. AVX2 has 16, and
        # half of those would leave its multipliers waiting, so a product's sums take 12.
        vector = min(max(power_of_two_below(device.vector_width), 4), 16)
        m, item_m, rows = (1056, 6, 4) if vector == 8 else (512, 8, 8)
        matmuls = tuple(MatmulTile(m, n, k, item_m, 2 * vector) for n, k in ((256, 256), (64, 128), (32, 64)))
        busy = 1 if units == 1 else 2 * units
        return Tuning(name, True, vector, limits, busy, 32 * 2**20, matmuls, (AttentionTile(2 * vector, 64, rows),))
    raise ValueError(f"expected the tile set cpu, gpu, nvidia or gfx1036, found {name}")
