"""The bench that the training families share: data and a reference first, then a worker for each turn."""

import contextlib
import json
import pickle
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...optim.errors import Unsupported
from ...optim.spec import ModelSpec
from ...receipts.schema import Arm, Data
from ..config.errors import InputError
from ..config.settings import TrainingConfig
from ..worker.messages import Order, Result, Task, beside
from ..workload import data, models
from .bench import Bench, Run, Turn
from .processes import Command, Ending
from .progress import Report


class TrainingBench(Bench):
    """Runs each arm as one process. A family overrides `ranks` for more, and `limits` to add its own."""

    runner: str
    """`module:function`, which builds an arm in its worker."""

    def __init__(self, config: TrainingConfig[Any]) -> None:
        self.config, workload = config, config.workload
        self.description = models.describe(config.model, workload.seq_len)
        vocab, tokenizer = self.description["vocab_size"], config.model.source or "bytes"
        self.stream = data.load(config.data, config.tokens_to_read, vocab, workload.seed, tokenizer)
        if workload.documents == "isolated" and self.stream.source in ("npy", "bin") and config.data.end_id is None:
            raise InputError("workload.documents=isolated needs data.end_id, the id that ends a document in this file")
        self._orders = 0
        self._no_reference: Result | None = None
        self._searched: dict[str, int] = {}

    def ranks(self, name: str) -> Sequence[Mapping[str, str]]:
        """Extra environment variables for each of the arm's processes. Raise Unsupported to start none."""
        return [{}]

    def who(self, name: str, index: int) -> str | None:
        """What a message calls one of the arm's processes, where it has several."""
        return None

    def sequences_per_process(self, name: str) -> int:
        """The largest micro-batch that the arm can take. A search tries its divisors."""
        return self.config.workload.batch_size

    def limits(self) -> list[str]:
        steps = self.config.protocol.parity_steps
        limits = [f"Parity covers the first {steps} steps. It does not show that a long run converges alike."]
        if self.config.protocol.rounds == 1:
            limits.append("Each arm ran in one process; protocol.rounds=3 measures the spread between processes.")
        if not self.config.model.pretrained:
            limits.append("The weights are random. Low precision can differ more on trained weights.")
        if self.config.model.source:
            limits.append("Any dropout in the model's config was turned off.")
        if self.stream.source == "builtin":
            limits.append("The data is a synthetic stream, not text.")
        return limits

    def write_inputs(self, folder: Path) -> None:
        """What a `Job` reads, less the weights, which the reference adds."""
        np.save(folder / "ids.npy", self.stream.ids)
        np.save(folder / "ends.npy", self.stream.ends)
        (folder / "model.json").write_text(json.dumps(self.description), encoding="utf-8")

    def prepare(self, run: Run) -> None:
        receipt, stream = run.receipt, self.stream
        self.write_inputs(run.supervisor.scratch)
        receipt.data = Data(source=stream.source, sha256=stream.sha256, tokens=len(stream.ids), whole=stream.whole)
        receipt.token_budget = round(self.config.token_budget) if self.config.token_budget else None
        receipt.limits += self.limits()
        with run.progress.task("fp32 reference") as report:
            result = self._launch(run, "reference", "reference", report)
        if result.status == "bad_input":
            raise InputError(result.reason)
        if result.model is None:
            self._no_reference = result
            return
        receipt.reference, receipt.model = result.reference, result.model
        if self.device:  # an arm that runs out of memory does not get to name it
            self._note(run, result)
        # With isolated documents the work of attention depends on the data.
        if self.config.workload.documents == "concatenated":
            with contextlib.suppress(Unsupported):
                spec = ModelSpec.from_config(self.description)
                spec.check_length(self.config.workload.seq_len)
                receipt.model.flops_per_token = spec.flops_per_token(self.config.workload.seq_len)

    def measure(self, run: Run, turn: Turn, report: Report) -> Arm:
        name, settings, trials = turn.name, self.config.arm[turn.name], None
        if self._no_reference:
            return self._row(name, "failed", f"the reference did not run: {self._no_reference.reason}")
        if settings.micro_batch == "search" and turn.first:
            trials = self._search(run, name, report)
        result = self._launch(run, "check_and_time" if turn.first else "time", name, report, self._searched.get(name))
        self._note(run, result)
        if result.arm is None:
            smaller = (
                result.status == "oom" and settings.micro_batch != "search" and self.config.workload.batch_size > 1
            )
            hint = f". Try ++arm.{name}.micro_batch=search" if smaller else ""
            arm = self._row(name, result.status, f"{result.reason}{hint}")
        else:
            arm = result.arm
        if trials:
            arm.details["micro_batch_search"] = trials
        if arm.peak_flops and run.receipt.model and not run.receipt.model.flops_per_token:
            arm.utilization_reason = "the FLOPs of this model or of packed documents are not counted"
        return arm

    def _row(self, name: str, status: Any, reason: str) -> Arm:
        status = "failed" if status == "bad_input" else status
        return Arm(name=name, role=self.config.arm[name].role, status=status, reason=reason)

    def _search(self, run: Run, name: str, report: Report) -> dict[str, Any]:
        """Short timings in fresh processes, from the whole batch down, until a size is slower than a larger one."""
        batch_size, best = self.sequences_per_process(name), 0.0
        trials: dict[str, Any] = {}
        for size in (size for size in range(batch_size, 0, -1) if batch_size % size == 0):
            labelled = lambda phase: report(f"trying micro-batch {size}: {phase}")  # noqa: B023, E731
            result = self._launch(run, "time", name, labelled, size, passes=3)
            rate = result.arm.tokens_per_s if result.arm else None
            trials[str(size)] = rate or result.status
            if best and (rate or 0.0) <= best:
                break
            self._searched[name], best = size, rate or 0.0
            if not rate and result.status != "oom":
                break
        return trials

    def _note(self, run: Run, result: Result) -> None:
        receipt, tokens = run.receipt, len(self.stream.ids)
        for device in result.devices:
            same = [d for d in receipt.environment.devices if (d.name, d.api) == (device.name, device.api)]
            if same:
                same[0].count = max(same[0].count, device.count)
            else:
                receipt.environment.devices.append(device)
        receipt.environment.drivers |= result.drivers
        if receipt.data and not receipt.data.cycled and result.steps * self.config.workload.tokens_per_step > tokens:
            receipt.data.cycled = True
            if self.stream.whole:
                receipt.limits.append(f"The data holds only {tokens:,} tokens, too few for the run, so it was cycled.")
            else:
                receipt.limits.append(f"Fast arms went round the {tokens:,} tokens that were read (data.max_tokens).")

    def _launch(
        self, run: Run, task: Task, name: str, report: Report, micro_batch: int | None = None, passes: int | None = None
    ) -> Result:
        try:
            ranks = [{}] if task == "reference" else self.ranks(name)
        except Unsupported as error:
            return Result(status="unsupported", reason=str(error))
        protocol, arms = self.config.protocol, dict(self.config.arm)
        if micro_batch:
            arms[name] = arms[name].model_copy(update={"micro_batch": micro_batch})
        shortened = protocol.model_copy(update={"passes": passes or protocol.passes})
        config = self.config.model_copy(update={"arm": arms, "protocol": shortened})
        self._orders += 1
        path = run.supervisor.scratch / f"{self._orders}.order"
        path.write_bytes(pickle.dumps(Order(task, config, name, run.supervisor.scratch, self.runner)))
        # -P keeps the user's folder off the module path, where their `optim` or `random.py` would shadow ours.
        argv = [sys.executable, "-P", "-m", "gpu_receipts.experiments.worker", str(path)]
        commands = [Command([*argv, str(rank)], beside(path, rank, "log"), env) for rank, env in enumerate(ranks)]
        limit = "reference_timeout_s" if task == "reference" else "timeout_s"
        ending = run.supervisor.run(commands, getattr(protocol, limit), lambda: report(_phase(path, 0)))
        result = _outcome(
            path,
            [self.who(name, index) for index in range(len(ranks))],
            ending,
            f"protocol.{limit}={getattr(protocol, limit):g}",
        )
        if result.status == "failed":
            self._keep_logs(run, name, commands)
        return result

    def _keep_logs(self, run: Run, name: str, commands: list[Command]) -> None:
        """Logs are not scrubbed, so they stay beside the receipt and out of it."""
        with contextlib.suppress(OSError):
            (folder := run.out / "logs").mkdir(parents=True, exist_ok=True)
            for command in commands:
                kept = folder / f"{run.receipt.id}-{re.sub(r'[^A-Za-z0-9-]', '_', name)[:60]}-{command.log.name}"
                shutil.copyfile(command.log, kept)
                run.progress.say(f"Log of {name}: {kept}")


def _phase(order: Path, rank: int) -> str:
    path = beside(order, rank, "phase")
    return (path.exists() and path.read_text(encoding="utf-8")) or "starting"


def _outcome(order: Path, names: list[str | None], ending: Ending | None, limit: str) -> Result:
    """Rank 0's result, or that of the rank that failed first."""

    def who(rank: int) -> str:
        return names[rank] or "the worker"

    if ending is not None and ending.index is None:
        phases = "; ".join(f"{who(rank)} was at: {_phase(order, rank)}" for rank in range(len(names)))
        return Result(status="failed", reason=f"timed out at {limit}; {phases}", timed_out=True)
    rank = ending.index or 0 if ending else 0
    if not (path := beside(order, rank, "result")).exists():
        reason = f"{who(rank)} {ending or 'exited with no result'} at: {_phase(order, rank)}"
        return Result(status="oom" if ending and ending.out_of_memory else "failed", reason=reason)
    result = Result.model_validate_json(path.read_bytes())
    if names[rank] and result.status in ("failed", "oom"):
        result.reason = f"{names[rank]}: {result.reason}"
    return result
