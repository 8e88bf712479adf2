"""Starts each arm's ranks, on this machine or on all that torchrun spans, and agrees with the others on the outcome."""

import contextlib
import hashlib
import json
import time
from collections.abc import Mapping, Sequence

from pydantic import BaseModel

from ...optim.errors import Unsupported
from ...optim.spec import ModelSpec
from ...receipts.derive import derive
from ...receipts.schema import Arm
from ..config.errors import InputError
from ..harness.bench import Run, Turn
from ..harness.progress import Report
from ..harness.training import TrainingBench
from ..machine.drivers import Findings
from ..worker.messages import Result, Task
from . import pulse
from .agents import JOIN_SECONDS, Agents, Lost, TorchrunAgents, launched_together
from .gains import add_gains, check_projections, summary
from .pictures import write_timelines
from .placement import Machine, Seat, environment, require_room, seats, this_machine
from .settings import PipelineConfig

# How long an agent waits for another's outcome, beyond the time limit that the other is under.
GRACE_SECONDS = 30


class Outcome(BaseModel):
    """What one agent saw of a launch. It has no result if it started nothing, or stopped at another's alarm."""

    result: Result | None = None
    pulses: list[pulse.Pulse] = []


class _Alarm(Exception):
    """Another agent's ranks have failed."""


class PipelineBench(TrainingBench):
    config: PipelineConfig
    runner = "gpu_receipts.experiments.pipeline.runner:build"

    def __init__(self, config: PipelineConfig) -> None:
        super().__init__(config)
        layers = self.description.get("num_hidden_layers")
        for name, arm in config.arm.items():
            if isinstance(arm.partition, list) and sum(arm.partition) != layers:
                raise InputError(f"arm.{name}.partition holds {sum(arm.partition)} layers, and the model has {layers}")
        self._agents = TorchrunAgents() if launched_together() else Agents()
        ranks, count = config.pipeline.ranks, self._agents.count
        if ranks % count:
            raise InputError(f"pipeline.ranks is {ranks}, which torchrun's {count} processes cannot share equally")
        self.device = "cpu" if config.device == "cpu" else None
        self.writes = self._agents.index == 0
        self._mine = range(self._agents.index * ranks // count, (self._agents.index + 1) * ranks // count)
        self._seats: list[Seat] = []
        self._launching: list[Seat] = []
        self._launches = 0

    def prepare(self, run: Run) -> None:
        machine = this_machine(look_for_gpus=self.config.device != "cpu")
        same = json.dumps([self.config.stored(), self.description, self.stream.sha256], sort_keys=True)
        try:
            machines = self._agents.exchange("machine", machine.model_dump_json(), JOIN_SECONDS)
            digests = self._agents.exchange("input", hashlib.sha256(same.encode()).hexdigest(), JOIN_SECONDS)
        except Lost as error:
            raise InputError(str(error)) from None
        if len(set(digests)) > 1:
            other = next(agent for agent, digest in enumerate(digests) if digest != digests[0])
            raise InputError(f"torchrun process {other} has another config, model or data than process 0")
        self._seats = seats(self.config, [Machine.model_validate_json(text) for text in machines])
        super().prepare(run)

    def limits(self) -> list[str]:
        seat, limits = self._seats[0], super().limits()
        if seat.shared and self.config.pipeline.share_device:
            what = "CPU cores" if seat.gpu is None else "a GPU"
            limits.append(f"The ranks shared {what}. That shows that they train alike, and nothing about speed.")
        elif seat.gpu is None:
            limits.append("The ranks ran on CPU cores over gloo. That rehearses a pipeline, and says nothing of GPUs.")
        if self.config.pipeline.projection.devices and any(a.engine == "single" for a in self.config.arm.values()):
            limits.append("Projections assume the stated link, and that every stage fits its device's memory.")
            limits.append("Projections take every task at its median time, so real ranks tend to be slower.")
        return limits

    def sequences_per_process(self, name: str) -> int:
        ranks = self.config.pipeline.ranks if self.config.arm[name].engine == "ddp" else 1
        return -(-self.config.workload.batch_size // ranks)

    def ranks(self, name: str) -> Sequence[Mapping[str, str]]:
        return [environment(seat) for seat in self._launching]

    def who(self, name: str, index: int) -> str | None:
        """Under torchrun, the processes that start here are not all the ranks."""
        return (
            None
            if name not in self.config.arm or self.config.arm[name].engine == "single"
            else f"rank {self._mine[index]}"
        )

    def measure(self, run: Run, turn: Turn, report: Report) -> Arm:
        if not self._untimed(turn.name):
            return super().measure(run, turn, report)
        arm = super().measure(run, turn, report) if turn.first else self._row(turn.name, "ok", "")
        nothing = dict.fromkeys(("tokens_per_s", "energy_joules", "peak_flops", "utilization_reason"))
        return arm.model_copy(update={**nothing, "samples": [], "untimed": arm.status == "ok"})

    def finish(self, run: Run) -> None:
        run.receipt.arms = derive(run.receipt).arms  # which marks an arm that spilled, and so unranks it
        add_gains(run.receipt, self.config.arm)
        check_projections(run.receipt, self.config.arm)
        if self.writes:
            self._show(run)
        with contextlib.suppress(Lost):  # torchrun ends all its processes once one has exited with a failure
            self._agents.exchange("finished", "", GRACE_SECONDS)

    def _show(self, run: Run) -> None:
        for line in summary(run.receipt):
            run.progress.say(line)
        try:
            if paths := write_timelines(run.receipt, run.out):
                run.progress.say(f"Timeline: {paths[-1]}, and beside it a .trace file of each arm for Perfetto")
        except OSError as error:
            run.progress.say(f"The timelines were not written: {error.strerror}")

    def _untimed(self, name: str) -> bool:
        return self._seats[0].shared and self.config.arm[name].engine != "single"

    def _search(self, run: Run, name: str, report: Report) -> dict[str, object]:
        if self._untimed(name):
            self._searched[name] = self.config.shared_micro_batch
            return {}
        return super()._search(run, name, report)

    def _require(self, name: str, micro_batch: int | None) -> None:
        """Raises Unsupported, before any process starts, for an arm that cannot run."""
        arm, spec = self.config.arm[name], ModelSpec.from_config(self.description)
        spec.check_length(self.config.workload.seq_len)
        if arm.staged:
            self.config.plans(arm, spec.layers, micro_batch or self.config.micro_batch_of(arm))
        if arm.engine != "single":
            require_room(self.config, self._seats[0])

    def _launch(
        self, run: Run, task: Task, name: str, report: Report, micro_batch: int | None = None, passes: int | None = None
    ) -> Result:
        self._launches += 1
        topic, protocol = f"launch-{self._launches}", self.config.protocol
        if task == "reference":
            outcome = Outcome(result=super()._launch(run, task, name, report))
            return self._agreed(topic, outcome, protocol.reference_timeout_s)
        try:
            self._require(name, micro_batch)
        except Unsupported as error:
            return Result(status="unsupported", reason=str(error))
        folder, single = run.supervisor.scratch / topic, self.config.arm[name].engine == "single"
        folder.mkdir()
        meeting = f"{self._agents.name}/{topic}" if self._agents.count > 1 else ""
        update = {"folder": folder, "meeting": meeting, "explains": task == "check_and_time"}
        self._launching = [
            self._seats[rank].model_copy(update=update) for rank in self._mine if rank == 0 or not single
        ]
        outcome, start, asked = Outcome(), time.monotonic(), 0.0

        def listening(phase: str) -> None:
            nonlocal asked
            report(phase)
            if time.monotonic() - asked > pulse.INTERVAL_SECONDS:
                asked = time.monotonic()
                if self._agents.alarmed(topic):
                    raise _Alarm

        if self._launching:
            with contextlib.suppress(_Alarm):
                passes = 1 if self._untimed(name) else passes
                outcome.result = super()._launch(run, task, name, listening, micro_batch, passes)
            if outcome.result and outcome.result.status != "ok":
                self._agents.raise_alarm(topic)
            if not single:
                outcome.pulses = [pulse.read(folder, rank) for rank in self._mine]
        return self._agreed(topic, outcome, max(protocol.timeout_s - (time.monotonic() - start), 0))

    def _agreed(self, topic: str, mine: Outcome, remaining_s: float) -> Result:
        """The same result on every agent: the first failure, with its cause if the ranks hung, or else rank 0's."""
        try:
            texts = self._agents.exchange(topic, mine.model_dump_json(), remaining_s + GRACE_SECONDS)
        except Lost as error:
            return Result(status="failed", reason=str(error))
        outcomes = [Outcome.model_validate_json(text) for text in texts]
        results = [outcome.result for outcome in outcomes if outcome.result]
        if not results:
            return Result(status="failed", reason="torchrun's store did not answer")
        result = next((result for result in results if result.status != "ok"), results[0])
        pulses = [found for outcome in outcomes for found in outcome.pulses]
        if result.status == "failed" and (result.timed_out or any(found.gave_up for found in pulses)):
            cause = pulse.diagnose(pulses)
            result.reason = f"{cause}; {result.reason}" if cause and result.timed_out else cause or result.reason
        result.devices = [device for each in results for device in each.devices]  # machines may differ
        return result


def check_arms(config: PipelineConfig) -> Findings:
    from ...optim.pipeline.deepspeed_engine import import_deepspeed

    seat = seats(config, [this_machine(look_for_gpus=True)])[0]

    def require(name: str) -> None:
        if config.arm[name].engine != "single":
            require_room(config, seat)
        if config.arm[name].engine == "deepspeed":
            import_deepspeed()

    return Findings.of_arms(config.arms, require)
