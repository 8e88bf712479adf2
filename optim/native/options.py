"""The switches of a training step. Imports no torch, so a config can be checked before any device is touched."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

Precision = Literal["fp32", "tf32", "fp16", "bf16", "fp8"]
ModelKind = Literal["transformers", "compact"]
OptimizerKind = Literal["plain", "fused", "flat"]
Update = Literal["adamw", "adamw-8bit", "bf16-state", "muon"]
LossKind = Literal["full", "chunked", "fused", "epilogue"]
Residual = Literal["fp32", "mixed", "bf16"]
Kernel = Literal[
    "norm", "rope", "attention", "flash4", "swiglu", "epilogue", "lean", "adapter",
    "accumulate", "overlap", "cpu", "onednn",
]  # fmt: skip


@dataclass(frozen=True)
class StepOptions:
    """The defaults are plain Transformers in fp32. docs/native.md describes each switch."""

    precision: Precision = "fp32"
    model: ModelKind = "transformers"
    optimizer: OptimizerKind = "plain"
    loss: LossKind = "full"
    residual: Residual = "fp32"
    kernels: tuple[Kernel, ...] = ()
    compile: bool = False
    graph: bool = False
    checkpoint: bool = False
    micro_batch: int | None = None
    """Sequences in one forward and backward pass. None is the whole batch."""
    update: Update = "adamw"
    """Any other rule changes what the model learns, so the time to a target loss judges it, and parity cannot."""
    offload: bool = False
    kept_layers: int = 0
    """How many layers `checkpoint` passes over. They keep their activations."""

    def __post_init__(self) -> None:
        for name, values, kind in (
            ("precision", [self.precision], Precision),
            ("model", [self.model], ModelKind),
            ("optimizer", [self.optimizer], OptimizerKind),
            ("update", [self.update], Update),
            ("loss", [self.loss], LossKind),
            ("residual", [self.residual], Residual),
            ("kernels", self.kernels, Kernel),
        ):
            if unknown := [value for value in values if value not in get_args(kind)]:
                raise ValueError(f"{name}: expected one of {', '.join(get_args(kind))}, found {unknown[0]!r}")
        ours = self.kernels or self.residual != "fp32"
        kernels, fp16 = set(self.kernels), self.precision == "fp16"
        for_cpu = kernels & {"cpu", "onednn"}
        direct = "accumulate" in kernels and self.loss != "full"
        recomputes = self.checkpoint and self.model == "compact"
        for broken, message in (
            (ours and self.model != "compact", "kernels and residual need model=compact"),
            (self.compile and kernels, "kernels replace compiled blocks: choose kernels or compile"),
            (self.graph and self.optimizer == "plain", "graph needs optimizer=fused or flat"),
            (self.residual != "fp32" and not self.low_precision, "residual needs precision=bf16 or fp8"),
            (self.residual == "mixed" and "norm" not in kernels, "residual=mixed needs the norm kernel"),
            ("epilogue" in kernels and "swiglu" not in kernels, "the epilogue kernel needs the swiglu kernel"),
            ("flash4" in kernels and "attention" not in kernels, "flash4 needs the attention kernel"),
            ("flash4" in kernels and not self.low_precision, "flash4 needs precision=bf16 or fp8"),
            ("lean" in kernels and "swiglu" not in kernels, "lean needs the swiglu kernel"),
            ("epilogue" in kernels and self.precision == "fp8", "the epilogue kernel does not run in fp8"),
            ("lean" in kernels and self.precision == "fp8", "lean does not run in fp8"),
            (self.loss == "epilogue" and self.precision == "fp8", "loss=epilogue does not run in fp8"),
            (kernels & {"swiglu", "overlap"} and "accumulate" not in kernels, "swiglu and overlap need accumulate"),
            ("adapter" in kernels and "accumulate" not in kernels, "the adapter kernel needs accumulate"),
            (for_cpu and kernels - for_cpu != {"accumulate"}, "the cpu and onednn kernels go with accumulate alone"),
            (for_cpu and self.precision != "fp32", "the cpu and onednn kernels need precision=fp32"),
            (self.precision == "fp8" and "accumulate" not in kernels, "precision=fp8 needs the accumulate kernel"),
            (fp16 and (kernels - {"accumulate"} or self.loss == "epilogue"), "fp16 takes no kernel but accumulate"),
            (fp16 and (self.graph or self.optimizer == "flat"), "fp16 takes no graph and no flat optimizer"),
            (self.offload and self.optimizer == "flat", "offload takes no flat optimizer"),
            (
                self.offload and (self.update != "adamw" or fp16 or self.precision == "fp8"),
                "offload is for AdamW, in fp32, tf32 or bf16",
            ),
            (
                self.offload and self.model == "compact" and not direct,
                "offload of the compact model needs the accumulate kernel and a loss in chunks",
            ),
            (self.kept_layers < 0, "kept_layers must be at least 0"),
            (self.kept_layers and not recomputes, "kept_layers needs checkpoint and model=compact"),
            (self.micro_batch is not None and self.micro_batch < 1, "micro_batch must be at least 1"),
        ):
            if broken:
                raise ValueError(message)

    @property
    def low_precision(self) -> bool:
        """Whether activations are bf16."""
        return self.precision in ("bf16", "fp8")

    def features(self) -> list[str]:
        """What differs from the defaults, spelled as overrides."""
        changed = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) != f.default}
        if self.kernels:
            changed["kernels"] = f"[{','.join(self.kernels)}]"
        return [f"{name}={str(value).lower()}" for name, value in changed.items()]

    @classmethod
    def from_features(cls, features: Iterable[str]) -> "StepOptions":
        """The inverse of `features`. Passes over `no SWITCH (reason)`, which names what `tuned` left out."""
        values: dict[str, Any] = {}
        for feature in features:
            match feature.partition("="):
                case "precision" | "model" | "optimizer" | "loss" | "residual" | "update" as name, _, word:
                    values[name] = word
                case "compile" | "graph" | "checkpoint" | "offload" as name, _, "true":
                    values[name] = True
                case "kernels", _, words:
                    values["kernels"] = tuple(words.strip("[]").split(","))
                case "micro_batch" | "kept_layers" as name, _, digits if digits.isdecimal():
                    values[name] = int(digits)
                case name, _, _ if name.startswith("no "):
                    pass
                case _:
                    raise ValueError(f"{feature[:80]!r} is not a switch of the training step")
        return cls(**values)
