"""The training step that the benchmark times, for use in your own loop as well."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..batch import Batch, MicroBatch
from ..errors import Unsupported
from ..race import caching
from ..spec import ModelSpec
from ..trainer import AdamWSettings, TorchTrainer
from . import support
from .adapters import Weights, weights_of
from .copying import check_shapes, compact_spec, unwrapped
from .general.network import TransformersNetwork
from .graph import Graphed, leaves_room, release_memory
from .networks import CompactNetwork, Network
from .optimizer import Moments, Optimizer
from .options import StepOptions
from .scaling import LossScale
from .updates import update_for
from .winner import Winner, read_winner

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

LENGTH_STEP = 64  # a shape that has to grow does so by this much, so that it soon holds every batch
KEPT_ON_ANY_PATH = "precision", "checkpoint", "micro_batch", "update", "offload"
COMPILED_VARIANTS = 256  # torch's limit of 8 is spent on four shapes


class TrainStep(TorchTrainer):
    """Forward, backward, clipping and AdamW on one device. Build it with one of the `from_` methods.

    Given a process `group`, those build a `DataParallelStep`.

    Batches may differ in shape. A compiled or graphed step pads one that fits into the shape in use, so a short last
    batch costs no compile and trains exactly as it would unpadded.
    """

    one_pass = True
    """Whether a batch is one forward and backward pass, unless the options state a micro-batch."""

    def __init__(self, network: Network, options: StepOptions, settings: AdamWSettings, device: torch.device) -> None:
        self.network, self.options, self.device = network, options, device
        self.steps = 0
        self.left_out: dict[str, str] = {}
        """The optimizations that `tuned_step` did not take, each with the reason."""
        self.lr: float | None = None
        """After `from_receipt`, the peak learning rate that the arm ran with. `step` takes its rate as an argument."""
        self.cache: Path | None = None
        """Where the choices that the first steps make by timing are kept for later processes."""
        self.optimizer = self._optimizer_for(settings)
        self._inputs = torch.empty(0, 0, 0, dtype=torch.int64, device=device)  # ids, targets, perhaps positions
        self._scale = torch.zeros((), device=device)
        self._graphed: Graphed | None = None
        self._recorded: list[Tensor | None] = []  # where a graph that ends before the update leaves the gradients
        self._most_tokens = 0
        self._targets: int | Tensor = 1
        self._loss_scale = LossScale() if options.precision == "fp16" else None

    @classmethod
    def from_receipt(
        cls,
        model: Any,
        receipt: str | Path,
        arm: str | None = None,
        settings: AdamWSettings | None = None,
        device: torch.device | str | None = None,
        group: "ProcessGroup | None" = None,
    ) -> "TrainStep":
        """The step that won in a native or time-to-loss receipt, or the named arm's, for a Transformers model.

        `settings` defaults to the receipt's optimizer, and `device` to the current GPU if the arm ran on one.
        """
        winner = read_winner(receipt, arm)
        step = cls._of_winner(unwrapped(model), winner, settings, device, group)
        step.lr = winner.lr
        return step

    @classmethod
    def _of_winner(
        cls,
        model: Any,
        winner: Winner,
        settings: AdamWSettings | None,
        device: torch.device | str | None,
        group: "ProcessGroup | None",
    ) -> "TrainStep":
        if device is None and winner.on_gpu and model.device.type == "cpu" and torch.cuda.is_available():
            device = "cuda"
        options, settings = winner.options, settings or winner.settings
        if options.model != "compact":
            return cls.from_transformers(model, options, settings, device, group)
        try:
            spec = compact_spec(model)
        except Unsupported as error:
            if options.precision == "fp8":
                raise
            from .tuner import tuned_step  # which builds on this class

            warnings.warn(f"{error}; taking the general path, which the receipt did not measure", stacklevel=3)
            kept: dict[str, Any] = {name: getattr(options, name) for name in KEPT_ON_ANY_PATH}
            return tuned_step(model, winner.shape, settings, device, group=group, model="transformers", **kept)
        device = model.device if device is None else device
        return cls.from_weights(spec, weights_of(model), options, settings, device, group)

    @classmethod
    def from_transformers(
        cls,
        model: Any,
        options: StepOptions | None = None,
        settings: AdamWSettings | None = None,
        device: torch.device | str | None = None,
        group: "ProcessGroup | None" = None,
    ) -> "TrainStep":
        """With `model=transformers` the model is trained in place; the compact model takes a copy of its weights."""
        model = unwrapped(model)
        options, device = options or StepOptions(), indexed(model.device if device is None else device)
        if options.model == "compact":
            return cls.from_weights(compact_spec(model), weights_of(model), options, settings, device, group)
        support.require(options, device)
        with _current(device):
            network = TransformersNetwork(model, options, device)
            return cls.within(group)(network, options, settings or AdamWSettings(), device)

    @classmethod
    def from_weights(
        cls,
        spec: ModelSpec,
        weights: Weights,
        options: StepOptions,
        settings: AdamWSettings | None = None,
        device: torch.device | str = "cpu",
        group: "ProcessGroup | None" = None,
    ) -> "TrainStep":
        """The compact model, from weights under Transformers' names. Does not import Transformers."""
        if options.model != "compact":
            raise ValueError("from_weights builds the compact model: pass options with model='compact'")
        device = indexed(device)
        support.require(options, device)
        with _current(device):
            network = CompactNetwork(spec, weights, options, device)
            return cls.within(group)(network, options, settings or AdamWSettings(), device)

    @classmethod
    def within(cls, group: "ProcessGroup | None") -> "StepMaker":
        """What builds a step from its network, alone or in a process group."""
        if group is None:
            return cls
        if cls is not TrainStep:
            raise TypeError(f"a process group goes with TrainStep itself, and {cls.__name__}'s methods would not run")
        from ..data_parallel.step import DataParallelStep  # which builds on this class

        return partial(DataParallelStep, group=group)

    def step(self, batch: Batch, lr: float) -> Tensor:
        with self._context():
            self._upload(batch)
            self.optimizer.set_lr(lr)
            loss = self._replayed() if self.options.graph else self._train()
        self.steps += 1
        return loss

    @property
    def grad_norm(self) -> Tensor:
        """The last step's norm before clipping, on the device. NaN where nothing is clipped."""
        return self.optimizer.last_norm.clone()

    def omissions(self) -> list[str]:
        """`left_out`, as a receipt lists it among the features."""
        return [f"no {name} ({reason})" for name, reason in self.left_out.items()]

    def make_room(self) -> None:
        """For work outside the graph, such as evaluation. A graph that has to go is captured again later."""
        if self._graphed and not leaves_room(self.device):
            self._graphed.forget()
            self._recorded = []
            release_memory()

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        self.make_room()
        with self._context():
            self._upload(batch)
            self._whole_gradients()
        gradients = self.network.named(lambda parameter: None if parameter.grad is None else parameter.grad.float())
        self.optimizer.zero_grad()
        return gradients

    def apply(self, gradients: Mapping[str, Tensor], lr: float) -> None:
        self.make_room()
        self.optimizer.load_gradients(self.network.named, gradients)
        with self._context():
            self.optimizer.set_lr(lr)
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1

    def weights(self) -> dict[str, Tensor]:
        return self.network.named()

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        self.load_state_dict({"weights": weights, "steps": 0})

    def copy_to(self, model: Any) -> Any:
        """Hand the trained weights back to a Transformers model, where they become fp32: bf16 rounds a short run away.

        A model that was trained in place has them already.
        """
        weights = self.weights()
        check_shapes(dict(unwrapped(model).named_parameters()), weights, "this step")
        if unwrapped(model) is not self.network.module:
            trained = self._trained().keys()
            for name, parameter in (
                unwrapped(model).float() if trained == weights.keys() else unwrapped(model)
            ).named_parameters():
                if name in trained:
                    parameter.data = parameter.data.float().copy_(weights[name])
        return model

    def moments(self) -> dict[str, dict[str, Tensor]]:
        """The optimizer's part of `state_dict`."""
        return {part: _on_the_cpu(views) for part, views in self._named(self.optimizer.moments()).items()}

    def lagging(self) -> dict[str, int]:
        """The number of updates of each weight that had no gradient in some steps. AdamW's correction goes by it."""
        counts = {p: count for p, count in self.optimizer.counts().items() if count != self.steps}
        return {name: counts[p] for name, p in self.network.module.named_parameters() if p in counts}

    def state_dict(self, frozen: bool = True) -> dict[str, Any]:
        """A copy on the CPU, under Transformers' names. A step with other options can load it."""
        weights = _on_the_cpu(self.weights() if frozen else self._trained())
        state: dict[str, Any] = {"weights": weights, **self.moments(), "steps": self.steps}
        if lagging := self.lagging():
            state["lagging"] = lagging
        if self.options.update == "muon":
            state["update"] = "muon"
        if self.options.model == "transformers":  # it may have dropout
            state["random"] = {self.device.type: self._generator().get_state()}
        if self._loss_scale:
            state["loss_scale"] = asdict(self._loss_scale)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Checks every name and shape first, so a state that does not fit changes nothing."""
        if "steps" not in state:
            raise ValueError("expected what a step's state_dict() gives; for a model's own weights, call reset()")
        if state["steps"] and (state.get("update") == "muon") != (self.options.update == "muon"):
            raise ValueError(
                f"the state has the moments of update={state.get('update', 'adamw')}, and this step has "
                f"update={self.options.update}; to take the weights alone, call reset(state['weights'])"
            )
        held = self.optimizer.moments() if state["steps"] else {}
        moments = self._named(held) if held else {}
        trained, given = self._trained(), state.get("weights", {})
        weights = {name: view for name, view in self.weights().items() if name in trained or name in given}
        for part, views in {"weights": weights, **moments}.items():
            check_shapes(views, state.get(part, {}), f"the state's {part}")
        for name, view in weights.items():
            view.copy_(state["weights"][name])
        self.steps = state["steps"]
        self.optimizer.restart(self.steps)
        lagging = state.get("lagging", {})
        self.optimizer.recount({p: lagging[n] for n, p in self.network.module.named_parameters() if n in lagging})
        for part, views in moments.items():
            for name, view in views.items():
                view.copy_(state[part][name])
        if held:
            self.optimizer.keep(held)
        self._loss_scale = self._loss_scale and LossScale(**state.get("loss_scale", {}))
        if (random := state.get("random", {}).get(self.device.type)) is not None:
            self._generator().set_state(random.cpu())

    def _optimizer_for(self, settings: AdamWSettings) -> Optimizer:
        return update_for(self.network.module, self.options, settings, self.network.copies, self.one_pass)

    def _trained(self) -> dict[str, Tensor]:
        return self.network.named(lambda parameter: parameter.detach() if parameter.requires_grad else None)

    def _generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.device.index] if self._inputs.is_cuda else torch.default_generator

    def _named(self, moments: Moments) -> dict[str, dict[str, Tensor]]:
        means, squares = ({p: pair[index] for p, pair in moments.items()} for index in range(2))
        return {"exp_avg": self.network.named(means.get), "exp_avg_sq": self.network.named(squares.get)}

    def _upload(self, batch: Batch) -> None:
        if not isinstance(batch, Batch):
            raise TypeError(f"expected a Batch, found {type(batch).__name__}; make one with Batch.of(input_ids)")
        batch.check_ids(self.network.vocab)
        sequences, length = batch.ids.shape
        if self.options.graph or self.options.compile:
            grown = self._shape_for(sequences, length)
            if grown == (sequences, length) or self.network.pads_to(grown[1]):
                sequences, length = grown
        if self.options.precision == "fp8":  # its products take whole groups of 16 tokens
            length += -length % 16
        inputs = batch.padded_to(sequences, length).upload(self.device, self._inputs)
        if inputs is not self._inputs and self._graphed:
            self._graphed.forget()
        self._inputs = inputs
        self._weigh(batch)

    def _weigh(self, batch: Batch) -> None:
        self._targets = max(batch.target_count, 1)
        self._scale.fill_(1 / self._targets)

    def _shape_for(self, sequences: int, length: int) -> tuple[int, int]:
        """The shape in use, grown to hold this one, unless that would double the largest batch's size."""
        _, rows, columns = self._inputs.shape
        self._most_tokens = max(self._most_tokens, sequences * length)
        if max(sequences, rows) * max(length, columns) > 2 * self._most_tokens:
            return sequences, length
        if length > columns > 0:
            length += -length % LENGTH_STEP
        return max(sequences, rows), max(length, columns)

    def _micro_batches(self) -> Sequence[Tensor]:
        return self._inputs.split(self.options.micro_batch or self._inputs.shape[1], dim=1)

    def _whole_gradients(self) -> None:
        self._backward()

    def _backward(self) -> Tensor:
        if self._loss_scale:
            return self._loss_scale.backward(self._passes, self._targets, self.optimizer)
        return self._passes()

    def _passes(self, weight: float | None = None) -> Tensor:
        if weight:
            self._scale.fill_(weight)
        self.optimizer.zero_grad()
        losses = [self.network.backward(*MicroBatch.of(part, self._scale)) for part in self._micro_batches()]
        return sum(losses[1:], losses[0])

    def _train(self) -> Tensor:
        loss = self._backward()
        self._update()
        return loss

    def _update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _replayed(self) -> Tensor:
        """`_train` as a CUDA graph, which ends before the update where it cannot hold that."""
        self._graphed = self._graphed or Graphed()
        if self.optimizer.capturable:
            return self._graphed(self._train)
        if not self._graphed.captured:  # here, since memory that is freed during a capture is of no use to it
            self._recorded = []
        holders = self.optimizer.gradient_holders()

        def backward() -> Tensor:
            loss = self._backward()
            self._recorded = [holder.grad for holder in holders]
            return loss

        loss = self._graphed(backward)
        for holder, gradient in zip(holders, self._recorded, strict=True):
            holder.grad = gradient
        self._update()
        return loss

    @contextmanager
    def _context(self) -> Iterator[None]:
        with running(self.options, self.device), caching(self.cache):
            yield


StepMaker = Callable[[Network, StepOptions, AdamWSettings, torch.device], TrainStep]


@contextmanager
def running(options: StepOptions, device: torch.device) -> Iterator[None]:
    """The process-wide settings that a step with these options runs under."""
    with _tf32(options.precision == "tf32"), _current(device), compiling(options):
        yield


def compiling(options: StepOptions) -> Any:
    return torch._dynamo.config.patch(recompile_limit=COMPILED_VARIANTS) if options.compile else nullcontext()


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """A setting of the whole process, so it is put back, in both of the ways that torch has to state it."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    each, overall = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):  # where only the per-back-end setting was used
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, each, strict=True):
            backend.fp32_precision = precision


def _on_the_cpu(views: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: view.to("cpu", copy=True) for name, view in views.items()}


def indexed(device: torch.device | str) -> torch.device:
    return torch.empty(0, device=device).device


def _current(device: torch.device) -> Any:
    """Triton, streams and graphs all work on the current CUDA device."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
