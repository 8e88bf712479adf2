"""Many pipelines trained in one group of ranks, since starting a rank costs far more than any of them.

Each rank runs this file, and saves what it saw. `test_engines.py` holds that against one Transformers process.
"""

import os
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from gpu_receipts.optim import AdamWSettings, Batch, ModelSpec, Unsupported
from gpu_receipts.optim.pipeline.deepspeed_engine import DeepSpeedPipeline
from gpu_receipts.optim.pipeline.link import CorruptTransfer, check_link
from gpu_receipts.optim.pipeline.plan import SCHEDULES, Plan
from gpu_receipts.optim.pipeline.stage import PLAIN, compiled_stage_options, tuned_stage_options
from gpu_receipts.optim.pipeline.torch_engine import TorchPipeline
from gpu_receipts.optim.pipeline.tracing.activations import peak_activation_bytes

LAYERS, LENGTH, VOCAB, STEPS, LR = 6, 16, 211, 5, 1e-3
SETTINGS = AdamWSettings(max_grad_norm=0.5)  # every step is clipped


@dataclass(frozen=True)
class Case:
    schedule: str
    engine: str = "torch"
    partition: tuple | None = None
    kernels: bool = False
    tied: bool = True
    packed: bool = False
    checkpoint: bool = False
    precision: str = "fp32"
    compiled: bool = False

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Case, name, value)]
        return "-".join([self.schedule, *changed]).replace(" ", "")


EVERY_SCHEDULE = [*map(Case, SCHEDULES), Case("1f1b", "deepspeed")]
CASES = {
    2: [
        *EVERY_SCHEDULE,
        *(replace(case, kernels=True) for case in EVERY_SCHEDULE),
        Case("1f1b", partition=(6, 0)),
        Case("1f1b", partition=(0, 6), tied=False),
        Case("zero-bubble", partition=(0, 3, 3, 0), kernels=True, tied=False),
        Case("zero-bubble", partition=(1.5, 2, 2.5, 0)),
        Case("1f1b", "deepspeed", partition=(4.5, 1.5), packed=True),
        Case("interleaved", packed=True, checkpoint=True),
        Case("zero-bubble", partition=(1.5, 0.5, 2.5, 1.5), packed=True, checkpoint=True, kernels=True),
        Case("interleaved", partition=(1.5, 1.5, 3, 0), kernels=True, compiled=True),
        Case("zero-bubble", kernels=True, precision="bf16"),
        Case("1f1b", kernels=True, packed=True, precision="bf16"),
    ],
    3: [*EVERY_SCHEDULE, Case("zero-bubble", kernels=True, packed=True)],
}
# Micro-batches of two sequences in the batches whose gradients are compared.
COUNTS = {2: (2, 4, 8), 3: (3, 6)}


def batch_of(sequences, seed, packed=False):
    """Rows of very different lengths. The first two predict nothing, so a whole micro-batch has no target."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCAB, (sequences, LENGTH), generator=generator)
    lengths = torch.randint(2, LENGTH + 1, (sequences, 1), generator=generator)
    lengths[:2] = 1
    documents = (torch.rand(ids.shape, generator=generator) < 0.25).cumsum(1) if packed else None
    return Batch.of(ids, attention_mask=torch.arange(LENGTH) < lengths, document_ids=documents)


def training_batches(ranks, packed):
    """The last is a row short of whole micro-batches."""
    return [batch_of(4 * ranks - (step == STEPS - 1), 100 + step, packed) for step in range(STEPS)]


def copies(tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


class Rank:
    def __init__(self, folder, device):
        self.device, self.ranks = device, dist.get_world_size()
        self.models = torch.load(folder / "models.pt")

    def build(self, case, settings=SETTINGS):
        config, weights = self.models[case.tied]
        spec = ModelSpec.from_config(config)
        plan = Plan(case.schedule, case.partition) if case.partition else Plan.even(case.schedule, self.ranks, LAYERS)
        options = PLAIN
        if case.kernels:
            options = tuned_stage_options(spec, self.device, (2, LENGTH), case.precision, case.packed)
        options = replace(options, micro_batch=2, checkpoint=case.checkpoint, precision=case.precision)
        if case.compiled and self.device.type == "cpu":
            torch.compiler.set_stance(force_backend="aot_eager")  # the same graphs, with no C++ to wait for
            options = compiled_stage_options(options)
        engine = DeepSpeedPipeline if case.engine == "deepspeed" else TorchPipeline
        return engine(spec, weights, plan, options, settings, self.device)

    def train(self, case):
        trainer = self.build(case)
        gradients = [copies(trainer.gradients(batch_of(2 * n, n, case.packed))) for n in COUNTS[self.ranks]]
        *batches, last = training_batches(self.ranks, case.packed)
        losses = [float(trainer.step(batch, LR)) for batch in batches]
        dist.barrier()
        spans = trainer.tracer.record(lambda: losses.append(float(trainer.step(last, LR))))
        found = {"gradients": gradients, "losses": losses, "weights": copies(trainer.weights())}
        return found | {"spans": [tuple(span) for span in spans], "plan": vars(trainer.plan)}

    def clip(self, engine, limit):
        """Gradients of norm 3 on the first stage, all in the tied matrix that both ranks hold, and 4 on the last."""
        trainer = self.build(Case("1f1b", engine), AdamWSettings(betas=(0.0, 0.5), max_grad_norm=limit))
        gradients = {name: torch.zeros_like(weight) for name, weight in self.models[True][1].items()}
        gradients["model.embed_tokens.weight"][0, 0], gradients["model.norm.weight"][0] = 3.0, 4.0
        trainer.apply(gradients, LR)
        # With a first beta of zero, Adam's running mean is the clipped gradient itself.
        clipped = [float(mean.max()) for mean, _ in trainer.optimizer.moments().values() if mean.any()]
        return float(trainer.grad_norm), sorted(clipped)

    def activations(self, case):
        trainer = self.build(case)
        stages = list(trainer.stages.values())
        return [peak_activation_bytes(stages, lambda n=n: trainer.step(batch_of(2 * n, 0), 0.0)) for n in (4, 8, 16)]

    def refusals(self):
        spec, weights = ModelSpec.from_config(self.models[True][0]), self.models[True][1]
        even = Plan.even("1f1b", self.ranks, LAYERS)
        rank, embedding = dist.get_rank(), "model.embed_tokens.weight"
        attempts = {
            "batches": lambda: self.build(Case("1f1b", tied=False)).step(batch_of(4, rank), LR),
            "tied batches": lambda: self.build(Case("1f1b")).step(batch_of(4 + 2 * rank, 0), LR),
            "seeds": lambda: TorchPipeline(
                spec, weights | {embedding: weights[embedding] + rank}, even, device=self.device
            ),
            "micro-batches": lambda: self.build(Case("1f1b")).step(batch_of(2, 0), LR),
            "layers": lambda: self.build(Case("1f1b", partition=(1, 1))),
            "deepspeed": lambda: self.build(Case("gpipe", "deepspeed")).step(batch_of(4, 0), LR),
            "compile": lambda: TorchPipeline(
                spec,
                weights,
                Plan.even("zero-bubble", self.ranks, LAYERS),
                replace(PLAIN, compile=True),
                device=self.device,
            ),
        }
        messages = {}
        for name, attempt in attempts.items():
            try:
                attempt()
            except (Unsupported, ValueError) as error:
                messages[name] = str(error)
        return messages

    def corrupted_link(self):
        """Each rank's transfers go out as zeros, as they do on a board with broken peer-to-peer."""
        honest = dist.P2POp
        dist.P2POp = lambda op, tensor, peer: honest(op, tensor * 0 if op is dist.isend else tensor, peer)
        try:
            return check_link(self.device)
        except CorruptTransfer as error:
            return str(error)
        finally:
            dist.P2POp = honest


def main(folder, device):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend, store = "nccl" if device.type == "cuda" else "gloo", dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=300))
    this, found = Rank(folder, device), {"link": vars(check_link(device))}
    for case in CASES[ranks]:
        print(case, flush=True)
        found[str(case)] = this.train(case)
    if ranks == 2:
        for name, limit in (("clip", 1.0), ("no clip", 0.0)):
            found[name] = {engine: this.clip(engine, limit) for engine in ("torch", "deepspeed")}
        found["activations"] = {str(case): this.activations(case) for case in EVERY_SCHEDULE}
        found["refusals"], found["corrupted"] = this.refusals(), this.corrupted_link()
    torch.save(found, folder / f"{rank}.pt")
    store.set(str(rank), "")
    store.wait(list(map(str, range(ranks))))
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.empty(0, device=sys.argv[2]).device)
