"""The fastest step for a device, a model and a batch shape."""

import hashlib
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import torch
from torch import nn

from ..errors import Unsupported
from ..race import caching, decided, quickest, remembered, wall_seconds
from ..sizes import Sizes
from ..spec import ModelSpec
from ..trainer import AdamWSettings
from . import support
from .adapters import Weights, weights_of
from .copying import compact_spec, unwrapped
from .fitting import close_gaps, graph_fits
from .general.network import TransformersNetwork
from .general.probe import trying
from .graph import Graphed, release_memory
from .memory import HEADROOM, Memory, like_tuned, travelling_bytes
from .networks import CompactNetwork, Network
from .offload import OffloadedAdamW
from .options import Precision, StepOptions
from .step import TrainStep, indexed, running
from .tuned import cpu_kernels, softmax_wins, tuned_options

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# A smaller step is about as quick without compiling, whose calls cost as much as its fusions save.
FLOPS_WORTH_COMPILING = 5e8
RACE_ROUNDS, RACE_SECONDS = 7, 4.0
ROOMY, TRUST_KEPT = 2.0, 0.95  # room for twice the estimate needs no trial; one that fails gives up a twentieth
SOURCES = ".py", ".cu", ".cuh"
PLAIN_MARGIN = 1.05  # compiled blocks mostly win, and a short race on a busy machine is off by about this much


def tuned_step(
    model: Any,
    /,
    shape: tuple[int, int],
    settings: AdamWSettings | None = None,
    device: torch.device | str | None = None,
    packed: bool = False,
    group: "ProcessGroup | None" = None,
    **stated: Any,
) -> TrainStep:
    """The `tuned` arm's step for a Transformers model and batches of `shape`, as (sequences, length).

    `stated` switches of `StepOptions` are kept, and one that cannot take effect raises Unsupported. With a
    process `group`, every rank calls this with the shape of its own batches.
    """
    model = unwrapped(model)
    device = indexed(model.device if device is None else device)
    tuner = Tuner(partial(compact_spec, model), weights_of(model), lambda: model, device, shape, packed, stated)
    return tuner.step(TrainStep, settings or AdamWSettings(), group)


@dataclass
class Tuner:
    """Takes the compact model where it covers this one, and otherwise as much of the general path as that allows."""

    spec: Callable[[], ModelSpec]
    """Raises Unsupported where the compact model does not cover this one."""
    weights: Weights
    model: Callable[[], Any]
    """Called only for the general path, since importing Transformers takes seconds."""
    device: torch.device
    shape: tuple[int, int]
    packed: bool
    stated: Mapping[str, Any]
    padded: bool = False
    """Documents come in rows of their own, whose shape changes from step to step. A graph would be captured again and
    cuDNN would plan again for each, so they get no graph, and the attention kernel of packed rows."""
    left_out: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._state(**{"graph": False} if self.padded else {})
        self.packed = self.packed and not self.padded
        self._tight, self._trusted = False, 1.0
        """Whether the step is expected to fit, but narrowly; and the share of the GPU's room to plan with."""
        self.precision: Precision = self.stated.get("precision") or support.default_precision(self.device)

    def step(self, kind: type[TrainStep], settings: AdamWSettings, group: "ProcessGroup | None" = None) -> TrainStep:
        make = kind.within(group)
        if group is not None:  # it shards the optimizer's state, so offloading is no way to fit
            self.stated = {"offload": False, **self.stated}
        support.require_precision(self.precision, self.device)
        path, asked = cache_path(self.device), (self.stated, self.shape)
        with running(StepOptions("tf32" if self.precision == "tf32" else "fp32"), self.device), caching(path):
            while True:
                network = self._network()
                if self._tight:
                    release_memory()  # or the optimizer's state would keep the races' large blocks alive
                step = make(network, network.options, settings, self.device)
                dispensable = network.options.offload and "graph" not in self.stated  # sooner than a further saving
                doubtful = (self._tight or dispensable) and not group and isinstance(network, CompactNetwork)
                if not (doubtful and network.options.graph) or self._graph_fits(network):
                    break
                if dispensable:
                    step.options = network.options = replace(network.options, graph=False)
                    self.left_out["graph"] = "the GPU has no room for it"
                    break
                del network, step
                (self.stated, self.shape), self._trusted = asked, self._trusted * TRUST_KEPT
        step.cache, step.left_out = path, self.left_out
        if isinstance(step.optimizer, OffloadedAdamW):
            step.optimizer.zero_grad()  # the trial's
            if step.optimizer.no_kernel:
                step.left_out["kernel for the host's cores"] = step.optimizer.no_kernel
        if isinstance(network, TransformersNetwork) and (reason := network.without_attention()):
            step.left_out["attention of ours"] = reason
        return step

    def _graph_fits(self, network: Network) -> bool:
        key = f"graph fits {self.shape} {' '.join(network.options.features())}, at {self._trusted:.1%}"

        def trial() -> bool:
            summing = network.options.offload and network.options.micro_batch  # a later pass then makes wider gradients
            run = network.passes(self.shape, self.packed, self.device, 2 if summing else 1)
            return graph_fits(run, self.device, travelling_bytes(network.options))

        return remembered(key, trial)

    def _state(self, **switches: Any) -> None:
        """Settle these as if the user had."""
        self.stated = {**self.stated, **switches}
        self.shape = min(self.stated.get("micro_batch") or self.shape[0], self.shape[0]), self.shape[1]
        if self.stated.get("offload"):
            self.stated = {"optimizer": "fused", **self.stated}
            self.left_out["flat optimizer"] = "the optimizer's state is offloaded"

    def _fit(self, spec: ModelSpec | None, model: Any) -> None:
        """Take what the GPU's memory calls for. `spec` is for the compact model; `model` is one that stays loaded."""
        if self.device.type != "cuda":
            return
        options = like_tuned(self.precision, spec is not None, support.holds(support.require_triton, self.device))
        stated, held = self.stated, 0
        if model is None:
            assert spec
            memory = Memory(Sizes.of_spec(spec), self.shape)
        else:
            memory = Memory(Sizes.of_model(model), self.shape, nf4=_in_four_bits(model))
            held = sum(weight.nbytes for weight in model.parameters() if weight.device == self.device)
            stated = stated if spec or model.supports_gradient_checkpointing else {"checkpoint": False, **stated}
        room = support.room_on(self.device) + held
        if spec and held and self._trusted == 1 and ROOMY * memory.peak(options) > room:
            close_gaps(model, spec, support.dtype_of(self.precision), self.device)
            room = support.room_on(self.device) + held
        # A later round has other gaps between its tensors, and must still build the step that was checked.
        key = f"bytes free for {self.shape} and {memory.sizes.parameters} parameters, at {self._trusted:.1%}"
        room = remembered(key, lambda: room * self._trusted)
        peak = memory.peak(memory.fitted(options, room, stated))
        self._tight = HEADROOM * peak <= room < ROOMY * peak
        self._state(**memory.savings(options, room, stated))

    def _network(self) -> Network:
        stated = self.stated
        if stated.get("model") == "transformers":
            return self._general()
        try:
            spec = self.spec()
            spec.check_length(self.shape[1])
        except (Unsupported, ValueError) as error:
            ours = stated.get("model") or stated.get("kernels") or stated.get("residual", "fp32") != "fp32"
            if ours or self.precision == "fp8":
                raise
            self.left_out["kernels"] = str(error)
            return self._general()
        return self._compact(spec)

    def _compact(self, spec: ModelSpec) -> Network:
        self._fit(spec, self.weights if isinstance(self.weights, nn.Module) else None)

        def built(compile: bool) -> Network:
            best = tuned_options(spec, self.device, self.shape, self.precision, self.packed or self.padded)
            if compile:
                best = replace(best, compile=True, kernels=(), residual="fp32")
            elif self.device.type == "cpu" and self.precision == "fp32":
                best = replace(best, kernels=(*best.kernels, *cpu_kernels(spec, self.shape)))
            elif "norm" in best.kernels and isinstance(self.weights, nn.Module):
                # An adapter's gradients are too small for a second stream, where they only hold up the large products.
                best = replace(best, kernels=(*(one for one in best.kernels if one != "overlap"), "adapter"))
            support.require(options := self._with_stated(best), self.device)
            return CompactNetwork(spec, self.weights, options, self.device)

        flops = spec.flops_per_token(self.shape[1]) * self.shape[0] * self.shape[1]
        settled = self.stated.keys() & {"compile", "kernels"} or self.padded or flops < FLOPS_WORTH_COMPILING
        if self.device.type == "cuda" or settled or _in_four_bits(self.weights):  # nor can it compile bitsandbytes
            return built(bool(self.stated.get("compile")))
        return self._raced(f"{spec.outline} spec={zlib.crc32(repr(spec).encode()):08x}", built)

    def _general(self) -> Network:
        self._fit(None, model := self.model())
        options = self._with_stated(StepOptions(self.precision, optimizer="fused"))
        network, cuda = TransformersNetwork(model, options, self.device), self.device.type == "cuda"
        if self.packed:
            network.require_packing()
        in_triton = cuda and support.holds(support.require_triton, self.device)
        if self._add(network, "fused loss", loss="fused" if in_triton else "chunked") and in_triton:
            sizes = self.shape[0] * self.shape[1], network.head.layer.in_features, network.head.layer.out_features
            if self.precision == "bf16" and network.head.takes_epilogue and softmax_wins(*sizes, self.device):
                self._add(network, "fused loss", loss="epilogue")
        if cuda:
            self._add(network, "flat optimizer", optimizer="flat")
            self._add(network, "compile", compile=True)
            if options.offload and "graph" not in self.stated:  # memory is short, and a graph never frees its gradients
                self.left_out["graph"] = "the optimizer's state is offloaded"
            else:
                self._add(network, "graph", graph=True)
            return network
        self.left_out["flat optimizer or graph"] = "they need a CUDA GPU"

        def built(compile: bool) -> Network:
            twin = copy(network)  # of the same model
            twin.take(replace(network.options, compile=compile))
            return twin

        return network if "compile" in self.stated else self._raced(network.outline, built)

    def _with_stated(self, best: StepOptions) -> StepOptions:
        try:
            return replace(best, **self.stated)
        except ValueError as error:
            raise Unsupported(f"here tuned has {', '.join(best.features())}, and {error}") from None

    def _add(self, network: TransformersNetwork, name: str, **switch: Any) -> bool:
        """Whether the general path took this switch, which is left to the user where they stated it."""
        before = network.options
        if switch.keys() & self.stated.keys():
            return False
        try:
            network.take(replace(before, **switch))
            if switch.keys() & {"compile", "graph"}:
                self._rehearse(network)
        except (Unsupported, ValueError) as error:
            network.take(before)
            self.left_out[name] = str(error)
            return False
        return True

    def _rehearse(self, network: Network) -> float:
        """The seconds of a forward and a backward pass that change nothing. Raises Unsupported where they fail."""
        run, graph = network.passes(self.shape, self.packed, self.device), network.options.graph
        with (
            running(network.options, self.device),
            trying(network.module, "a CUDA graph" if graph else "torch.compile"),
        ):
            if graph:
                run = partial(Graphed(), run)
                run()
            return wall_seconds(run, lambda: None)

    def _raced(self, outline: str, built: Callable[[bool], Network]) -> Network:
        """On a CPU, with compiled blocks or without, whichever is quicker."""
        built = cache(built)

        def race() -> bool:
            def seconds(compile: bool) -> float:
                return self._rehearse(built(compile)) * (1 if compile else PLAIN_MARGIN)

            def enough(times: dict[bool, list[float]]) -> bool:
                """The usual result needs only two rounds, of which the first warms the plain blocks up."""
                as_usual = len(times[True]) > 1 and min(times[True]) <= min(times[False])
                return as_usual or time.perf_counter() > start + RACE_SECONDS

            with built(True).abridged():  # where it leaves anything out, the two share one model
                self._rehearse(built(True))
                start = time.perf_counter()
                return quickest((True, False), seconds, RACE_ROUNDS, enough=enough)

        stated = " ".join(f"{name}={value}" for name, value in {**self.stated, "precision": self.precision}.items())
        try:
            if decided(f"compiled blocks win {self.shape} {'packed ' * self.packed}{stated} {outline}", race):
                return built(True)
            self.left_out["compile"] = "it was not quicker"
        except Unsupported as error:
            self.left_out["compile"] = str(error)
        return built(False)


def _in_four_bits(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(hasattr(weight, "quant_state") for weight in model.parameters())


def cache_path(device: torch.device) -> Path:
    """Another device, number of threads, library version or source of this package each start a new file."""
    if device.type == "cuda":
        facts = [torch.cuda.get_device_name(device), str(torch.backends.cudnn.version())]
    else:
        facts = [str(sorted(torch.cpu.get_capabilities().items())), str(torch.get_num_threads())]
    for package in ("torch", "transformers", "triton", "flash-attn-4", "nvidia-cuda-nvrtc"):
        with suppress(metadata.PackageNotFoundError):
            facts.append(metadata.version(package))
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.*")) if path.suffix in SOURCES]
    digest = hashlib.sha256(repr((facts, sources)).encode()).hexdigest()
    return platformdirs.user_cache_path("gpu-receipts") / "native" / f"{digest[:20]}.choices"
