"""Many steps trained in one launch of three ranks. Each runs this file, and `test_step.py` judges what they saved."""

import os
import sys
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import small_model

from gpu_receipts.optim import AdamWSettings, Batch, StepOptions, TrainStep, Unsupported, tuned_step
from gpu_receipts.optim.data_parallel import buckets, exchange
from gpu_receipts.optim.data_parallel import step as parallel
from gpu_receipts.optim.native import support

RANKS, STEPS, LR, VOCAB = 3, 4, 1e-3, 211
SETTINGS = AdamWSettings(max_grad_norm=0.5)  # every step is clipped
GENERAL = StepOptions(optimizer="fused", loss="chunked")
KERNELS = StepOptions("fp32", "compact", "fused", "chunked", kernels=("accumulate", "cpu"))
BF16 = replace(KERNELS, precision="bf16", kernels=("accumulate",))


@dataclass(frozen=True)
class Case:
    options: StepOptions | dict
    """A dictionary holds `tuned_step`'s switches."""
    ranks: int = 2
    kind: str = "llama"
    config: dict = field(default_factory=dict)
    extra: str | None = None
    packed: bool = False
    collectives: bool = False
    """The back end's own, which GPUs use, in place of transfers between pairs."""

    @property
    def precision(self):
        return self.options["precision"] if isinstance(self.options, dict) else self.options.precision


TIED = {"tie_word_embeddings": True}
CASES = {
    "kernels": Case(KERNELS, 3, config=TIED),
    "one rank": Case(KERNELS, 1),
    "collectives": Case(replace(KERNELS, micro_batch=2, checkpoint=True), 3, packed=True, collectives=True),
    "autograd": Case(StepOptions(model="compact"), kind="qwen2"),
    "bf16": Case(BF16, 3),
    "bf16 tied": Case(BF16, 3, config=TIED, packed=True),
    "bf16 tied, by autograd": Case(replace(BF16, kernels=()), kind="gemma3_text", config=TIED, collectives=True),
    "bf16 untied collectives": Case(BF16, collectives=True),
    "bf16 collectives": Case(replace(BF16, micro_batch=1), config=TIED, collectives=True),
    "fp16": Case(replace(BF16, precision="fp16")),
    "general": Case(replace(GENERAL, micro_batch=2), 3, packed=True),
    "general tied": Case(replace(GENERAL, checkpoint=True), config=TIED, extra="buffers"),
    "general copies": Case(replace(GENERAL, precision="bf16", optimizer="flat")),
    "idle weights": Case(StepOptions(), extra="gates"),
    "lora": Case({"precision": "fp32", "compile": False}, 3, extra="lora"),
    "lora collectives": Case({"precision": "bf16", "compile": False}, extra="lora", collectives=True),
    "general lora": Case(GENERAL, extra="lora"),
}
GPU_CASES = {
    "tuned": Case({"precision": "bf16"}, config=TIED),
    "tuned untied": Case({"precision": "bf16"}),
    "tuned fp32": Case({"precision": "fp32", "micro_batch": 2}, 3, packed=True),
    "tuned general": Case({"precision": "bf16", "model": "transformers"}),
    "tuned lora": Case({"precision": "bf16"}, extra="lora"),
}


def model_of(case, seed=0):
    """The `seed` changes only what ranks take from the first: the weights that are trained, and buffers."""
    model = small_model(case.kind, 0 if case.extra == "lora" else seed, head_dim=16, **case.config)
    if case.extra == "lora":
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(seed)
        model = get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    if case.extra == "gates":  # one is never used, and the other only in sequences that open with an id under 40
        model.never, model.sometimes = (torch.nn.Parameter(torch.ones(1, 48)) for _ in range(2))

        def gated(_, inputs, out):
            chosen = (inputs[0][:, :1, None] < 40) & (inputs[0][:, :1, None] > 0)
            return torch.where(chosen, out * model.sometimes, out) if chosen.any() else out

        model.model.embed_tokens.register_forward_hook(gated)
    if case.extra == "buffers":
        model.model.rotary_emb.inv_freq *= 1 + seed
    return model


def parts_of(step, ranks, packed=False):
    """Each rank's rows differ in number and length. In step 1 the first of several ranks has no target at all."""
    generator, parts = torch.Generator().manual_seed(step), []
    for rank in range(ranks):
        ids = torch.randint(40, VOCAB, (1 + 2 * rank, 16 - 3 * rank), generator=generator)
        if rank == ranks - 1 and step != 2:
            ids[0, 0] = 5
        lengths = torch.randint(2, ids.shape[1] + 1, (len(ids), 1), generator=generator)
        real = torch.arange(ids.shape[1]) < (1 if (step, rank) == (1, 0) and ranks > 1 else lengths)
        documents = (torch.rand(ids.shape, generator=generator) < 0.25).cumsum(1) if packed else None
        parts.append(Batch.of(ids, attention_mask=real.expand_as(ids), document_ids=documents))
    return parts


def whole(step, ranks, packed=False):
    parts = [part.padded_to(len(part.ids), 16) for part in parts_of(step, ranks, packed)]
    positions = torch.cat([part.positions for part in parts]) if packed else None
    counts = sum(part.tokens for part in parts), sum(part.target_count for part in parts)
    return Batch(torch.cat([part.ids for part in parts]), torch.cat([p.targets for p in parts]), positions, *counts)


def copies(tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


class Late(exchange.Exchange):
    """The back end's collectives, but gathered values land only once they are waited for, as on a slow link."""

    def all_gather(self, buffer):
        super().all_gather(landed := buffer.clone())()
        if buffer.is_floating_point():
            buffer.data.fill_(torch.nan)
        return lambda: buffer.data.copy_(landed)


class Rank:
    def __init__(self, device):
        self.device = device
        # The smaller groups leave out rank 0, so a rank's number in them is not its number in the world.
        self.groups = {size: dist.new_group([*range(RANKS - size, RANKS)]) for size in range(1, RANKS + 1)}

    def within(self, ranks):
        return dist.get_rank() >= RANKS - ranks

    def build(self, case, settings=SETTINGS):
        group = self.groups[case.ranks]
        parallel.exchange_for = (lambda g, _: Late(g)) if case.collectives else exchange.exchange_for
        model = model_of(case, seed=group.rank())
        if isinstance(case.options, dict):
            return model, tuned_step(model, (3, 16), settings, self.device, case.packed, group, **case.options)
        return model, TrainStep.from_transformers(model, case.options, settings, self.device, group)

    def train(self, case):
        model, step = self.build(case)
        own = [parts_of(number, case.ranks, case.packed)[self.groups[case.ranks].rank()] for number in range(STEPS)]
        found = {"gradients": copies(step.gradients(own[0])), "losses": [step.step(b, LR) for b in own]}
        found["losses"] = [*map(float, found["losses"])]  # only now, so that on a GPU the host runs ahead
        found["weights"] = copies(dict(step.copy_to(model).named_parameters()))
        found["hooks"] = any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
        held = sum(mean.numel() for mean, _ in step.optimizer.own_moments().values())
        return found | {"norm": float(step.grad_norm), "moments held": held, "features": step.features()}

    def resumed(self, options, folder, config):
        """Two steps on three ranks, then one on two. `test_step.py` takes the last alone."""
        step = self.build(Case(options, 3, config=config, collectives=config == TIED))[1]
        for number in range(2):
            step.step(whole(number, 3).share(dist.get_rank(), 3), LR)
        torch.save(step.state_dict(), path := folder / f"state-{dist.get_rank()}.pt")
        if self.within(2):
            step = self.build(Case(GENERAL, config=config))[1]
            step.load_state_dict(torch.load(path))
            step.step(whole(2, 3).share(dist.get_rank() - 1, 2), LR)
            return step.state_dict()
        return None

    def resumed_idle(self):
        """The state after four steps, taken straight and with a new step after the third, in which a weight is idle."""
        straight, resumed = (self.build(CASES["idle weights"])[1] for _ in range(2))
        for number in range(3):
            straight.step(parts_of(number, 2)[dist.get_rank() - 1], LR)
        resumed.load_state_dict(straight.state_dict())
        for step in (straight, resumed):
            step.step(parts_of(3, 2)[dist.get_rank() - 1], LR)
        return straight.state_dict(), resumed.state_dict()

    def with_dropout(self):
        """The losses of one step, of the same step after its state is loaded again, and of that without the load."""
        step = self.build(Case(GENERAL, config={"attention_dropout": 0.5}))[1]
        state, batch = step.state_dict(), parts_of(0, 2)[1]
        first = float(step.step(batch, 0.0))
        step.load_state_dict(state)
        return first, float(step.step(batch, 0.0)), float(step.step(batch, 0.0))

    def sent_early(self, options):
        """How many buckets had left when the backward pass reached the embedding, and how many there are."""
        step, seen = self.build(Case(options))[1], []
        reduction, module = step._reduction, step.network.module
        table = module.embedding.weight if options.model == "compact" else module.get_input_embeddings().weight
        table.register_hook(lambda _: seen.append(len(reduction._under_way)))
        step.step(parts_of(0, 2)[0], LR)
        return seen[0], len(reduction._buckets)

    def awaited_late(self):
        """How many buckets of new weights the first block of a second step had waited for, and how many there are."""
        step, seen = self.build(Case(BF16, config=TIED, collectives=True))[1], []
        step.step(parts_of(0, 2)[0], LR)
        step.network.module.blocks[0].register_forward_hook(lambda *_: seen.append(step._gathering._arrived))
        step.step(parts_of(0, 2)[0], LR)
        return seen[0], len(step.optimizer.sharded)

    def given_other_values(self):
        """The tied embedding, after each rank was handed weights, moments and gradients of its own."""
        step = self.build(Case(BF16, config=TIED))[1]
        step.step(batch := parts_of(0, 2)[0], LR)
        state, factor = step.state_dict(), 1 + self.groups[2].rank()
        for part in ("weights", "exp_avg", "exp_avg_sq"):
            state[part] = {name: factor * values for name, values in state[part].items()}
        step.load_state_dict(state)
        step.apply(state["weights"], LR)
        step.step(batch, LR)
        return copies(step.weights())

    def refusals(self):
        second, group = self.groups[2].rank() == 1, self.groups[2]
        other_base, other_codes = model_of(Case(GENERAL)), model_of(Case(GENERAL))
        other_base.lm_head.requires_grad_(False).weight[-1, -1] += second
        other_codes.codes = torch.nn.Parameter(torch.full((9,), int(second), dtype=torch.uint8), requires_grad=False)
        state = self.build(Case(KERNELS))[1].state_dict()
        attempts = {
            "shape": lambda: self.build(Case(KERNELS, config={"intermediate_size": 80 + 16 * second})),
            "settings": lambda: self.build(Case(KERNELS), AdamWSettings(eps=1e-8 + second)),
            "base": lambda: TrainStep.from_transformers(other_base, device=self.device, group=group),
            "codes": lambda: TrainStep.from_transformers(other_codes, device=self.device, group=group),
            "state": lambda: self.build(Case(KERNELS))[1].load_state_dict(state | {"steps": 1 + second}),
            "update": lambda: self.build(Case(replace(KERNELS, update="muon"))),
            "group": lambda: TrainStep.from_transformers(other_base, group=2),
        }
        messages = {}
        for name, attempt in attempts.items():
            try:
                attempt()
            except (Unsupported, ValueError, TypeError) as error:
                messages[name] = str(error)
        return messages


def main(folder, device):
    rank, store = int(os.environ["RANK"]), dist.FileStore(str(folder / "store"), RANKS)
    backend, patience = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=300)
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS, timeout=patience)
    buckets.BUCKET_ELEMENTS = 5000
    if device.type == "cpu":  # a group's flat optimizer runs no Triton kernel, so a CPU can check its bf16 copies
        support.require_triton = lambda device: None
    this, found = Rank(device), {}
    for name, case in (GPU_CASES if device.type == "cuda" else CASES).items():
        print(name, flush=True)
        if this.within(case.ranks):
            found[name] = this.train(case)
    if device.type == "cpu":
        found |= {f"resumed {o.precision} {c}": this.resumed(o, folder, c) for o in (KERNELS, BF16) for c in ({}, TIED)}
        if this.within(2):
            found |= {"dropout": this.with_dropout(), "refusals": this.refusals(), "late": this.awaited_late()}
            found |= {"other values": this.given_other_values(), "resumed idle": this.resumed_idle()}
            found["early"] = [this.sent_early(options) for options in (replace(KERNELS, kernels=()), GENERAL)]
    torch.save(found, folder / f"{rank}.pt")
    store.set(str(rank), "")
    store.wait(list(map(str, range(RANKS))))
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), torch.empty(0, device=sys.argv[2]).device)
