"""How much of a device's memory a step takes, and what to give up so that it fits. Imports no torch.

docs/fine-tuning.md says how well the estimate holds.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ..sizes import Sizes
from .options import Precision, StepOptions

# The bytes that a token leaves for the backward pass: for each of `Sizes.widths`, and for each logit. They were fitted
# to the peaks of the 135m and 1b presets on an H100, and in fp32 on a CPU.
KEPT = {
    "plain fp32": (5.0, 12.0),
    "plain bf16": (3.1, 11.0),
    "compact fp32": (4.2, 12.0),
    "compact bf16": (2.5, 11.0),
    "compiled": (1.8, 3.0),
    "liger": (2.3, 0.0),
    "unsloth": (1.5, 0.0),
    "kernels": (1.5, 0.0),
    "lean kernels": (1.25, 0.0),
}
ROOMY_CHUNK_BYTES = 5 * 2**29  # the most that our fused loss takes, on a card of 80 GB
LOGIT_CHUNK_BYTES = 2**28
OFFLOAD_PIECE, OFFLOAD_STREAMS = 2**22, 3  # one stream copies up while another computes and a third copies down
PARKING_LAYERS = 3  # whose inputs are on the device, or on their way, where offloading keeps those on the host
NF4_BYTES = 0.516  # a weight's four bits, and its share of the scales
CONTEXT_BYTES = 0.4 * 2**30  # of a GPU's memory, which its driver takes for each process
SAVINGS = "micro_batch", "checkpoint", "kept_layers", "offload"
# Each pass reads every weight however few its rows are, which takes as long as the arithmetic of this many tokens.
PASS_TOKENS, NF4_PASS_TOKENS, OFFLOAD_PASS_TOKENS = 150, 300, 5000
HEADROOM = 1.1  # for the estimate's error, and for the gaps between the allocator's blocks


def like_tuned(precision: Precision, compact: bool = True, triton: bool = True) -> StepOptions:
    """Options that take as much memory as those that `tuned` finds by its races."""
    if not compact:
        return StepOptions(precision, optimizer="fused", loss="chunked", compile=triton)
    if not triton or precision == "fp16":
        return StepOptions(precision, "compact", "fused", "chunked", kernels=("accumulate",))
    options = StepOptions(precision, "compact", "fused", "fused", kernels=("accumulate", "norm", "swiglu"))
    return replace(options, kernels=(*options.kernels, "lean")) if precision == "bf16" else options


def travelling_bytes(options: StepOptions) -> int:
    """What an offloaded update has on the device at once."""
    return options.offload * 16 * OFFLOAD_PIECE * OFFLOAD_STREAMS


@dataclass(frozen=True)
class Memory:
    sizes: Sizes
    shape: tuple[int, int]
    on_gpu: bool = True
    capped: bool = True
    """The loss then takes small chunks."""
    nf4: bool = False

    def activations(self, options: StepOptions, way: str | None = None) -> float:
        """`way` is a key of KEPT, for code that the options do not describe."""
        sizes, length, chunked = self.sizes, self.shape[1], options.loss != "full"
        per_width, per_logit = KEPT[way or _way(options)]
        token, tokens = per_width * sizes.widths, self._tokens(options)
        if self.on_gpu and _width(options) == 4 and options.model != "compact":
            token += 4 * sizes.layers * sizes.grouped_heads * length  # for grouped heads, every score is stored
        if options.checkpoint:
            kept = min(options.kept_layers, sizes.layers)
            near = 0 if way == "unsloth" else PARKING_LAYERS if _parks(options) else sizes.layers
            inputs = self._input_width(options) * sizes.hidden * min(sizes.layers - kept, near)
            token = inputs + (max(kept, 1) + 1) * token / sizes.layers
        if not chunked:
            return tokens * (token + per_logit * sizes.vocab)
        roomy = 0 if self.capped else 2 * min(tokens, 8192) * sizes.vocab
        return tokens * token + self.on_gpu * max(LOGIT_CHUNK_BYTES, min(roomy, ROOMY_CHUNK_BYTES))

    def on_host(self, options: StepOptions) -> int:
        """What `offload` keeps there."""
        parked = (_parks(options) and options.checkpoint) * (self.sizes.layers - options.kept_layers)
        inputs = parked * self._input_width(options) * self._tokens(options) * self.sizes.hidden
        return options.offload * (16 if self._masters_leave(options) else 8) * self.sizes.trained + inputs

    def peak(self, options: StepOptions, way: str | None = None) -> float:
        sizes, width, activations = self.sizes, _width(options), self.activations(options, way)
        hidden = min(sizes.trained, sizes.projections)
        frozen = sizes.adapter * (width * sizes.embeddings + (NF4_BYTES if self.nf4 else width) * sizes.projections)
        pieces = travelling_bytes(options)
        if self._masters_leave(options):  # the gradients of the ends stay, and those of about one layer
            return width * sizes.trained + 4 * (sizes.embeddings + hidden / sizes.layers) + pieces + activations
        spared = {"bf16-state": 4 * sizes.trained, "muon": 4 * hidden, "adamw-8bit": 6 * hidden}.get(options.update, 0)
        # Weights and two moments, the bf16 copy, and gradients where they outlast a backward pass.
        several = (options.micro_batch or self.shape[0]) < self.shape[0]
        lasting = several or options.optimizer == "flat" or "accumulate" in options.kernels
        during = (12 + 2 * (width == 2) + 4 * (options.precision == "fp8") + 4 * lasting) * sizes.trained + activations
        updating = (20 if options.optimizer == "plain" else 16) * sizes.trained
        return frozen + pieces - spared - options.offload * 8 * sizes.trained + max(during, updating)

    def savings(self, options: StepOptions, room: float, stated: Mapping[str, Any]) -> dict[str, Any]:
        """The switches of `fitted`, less the `stated` ones."""
        best = self.fitted(options, room, stated)
        return {name: value for name in SAVINGS if (value := getattr(best, name)) and name not in stated}

    def fitted(self, options: StepOptions, room: float, stated: Mapping[str, Any]) -> StepOptions:
        """With the switches that make the step fit and slow it the least, or else the leanest."""
        choices = list(self._choices(replace(options, update=stated.get("update", "adamw")), stated))
        fitting = [choice for choice in choices if HEADROOM * self.peak(choice) <= room]
        return min(fitting, key=self._cost) if fitting else min(choices, key=self.peak, default=options)

    def _choices(self, options: StepOptions, stated: Mapping[str, Any]) -> Iterator[StepOptions]:
        """Whoever states `checkpoint` wants the memory, so it then takes in every layer."""
        batch, partly = self.shape[0], options.model == "compact" and "checkpoint" not in stated
        free: dict[str, Sequence[Any]] = {
            "micro_batch": [None, *(rows for rows in range(batch - 1, 0, -1) if batch % rows == 0)],
            "checkpoint": (False, True),
            "kept_layers": range(self.sizes.layers if partly else 1),
            "offload": (False, True),
        }
        for values in product(*([stated[name]] if name in stated else free[name] for name in SAVINGS)):
            with suppress(ValueError):  # switches that do not go together
                yield replace(options, **dict(zip(SAVINGS, values, strict=True)))

    def _cost(self, options: StepOptions) -> tuple[bool, float]:
        """Offloading comes last. Then the time that is added, as a share of the step's arithmetic."""
        (batch, length), sizes = self.shape, self.sizes
        recomputed = options.checkpoint * (1 - options.kept_layers / sizes.layers)
        reading = NF4_PASS_TOKENS if self.nf4 else PASS_TOKENS
        pass_tokens = OFFLOAD_PASS_TOKENS if self._masters_leave(options) else reading
        forward = 1 / 2 if sizes.adapter else 1 / 3  # a frozen weight has no gradient's product
        return options.offload, recomputed * forward + pass_tokens / ((options.micro_batch or batch) * length)

    def _tokens(self, options: StepOptions) -> int:
        """In one pass."""
        return min(options.micro_batch or self.shape[0], self.shape[0]) * self.shape[1]

    def _input_width(self, options: StepOptions) -> int:
        """Bytes for each value that enters a layer: the compact model's stream and branch, or a base's stream."""
        width = _width(options)
        return 4 + width if options.model == "compact" else width if self.sizes.adapter else 4

    def _masters_leave(self, options: StepOptions) -> bool:
        return _parks(options) and not self.sizes.adapter


def _parks(options: StepOptions) -> bool:
    """Whether the inputs of recomputed layers wait on the host."""
    return options.offload and options.model == "compact"


def _width(options: StepOptions) -> int:
    return 2 if options.precision in ("fp16", "bf16", "fp8") else 4


def _way(options: StepOptions) -> str:
    compact = options.model == "compact"
    if _width(options) == 4:
        return "compact fp32" if compact or options.compile else "plain fp32"
    if "norm" in options.kernels:
        return "lean kernels" if "lean" in options.kernels else "kernels"
    return "compiled" if options.compile else "compact bf16" if compact else "plain bf16"
