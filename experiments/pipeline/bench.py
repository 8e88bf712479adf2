"""Starts each arm's ranks, on this machine or on all that torchrun spans."""

import contextlib
import hashlib
import itertools
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...optim.errors import Unsupported
from ...optim.spec import ModelSpec
from ...receipts import stats
from ...receipts.derive import derive
from ...receipts.families.pipeline import checks_of
from ...receipts.families.pipeline_details import PipelineDetails
from ...receipts.schema import Arm
from ..config.errors import InputError
from ..harness import gpus
from ..harness.bench import Run
from ..harness.progress import Report
from ..harness.session import Session
from ..harness.training import TrainingBench
from ..harness.workers import Launch, Refusal
from ..machine.drivers import Findings
from .agents import JOIN_SECONDS, Agents, Lost, TorchrunAgents, launched_together
from .joint import GRACE_SECONDS, Joint
from .placement import Machine, Outlook, Seat, environment, require_room, seats, this_machine
from .settings import PipelineConfig
from .showing import summary, write_timelines

ALONE = "and one device cannot show what ranks take from each other, so real ones tend to be slower."
LINK_LIMITS = {
    "assumed": f"Projections assume a link of 12 GB/s, as there was no second device to measure it with, {ALONE}",
    "stated": f"Projections take the link as stated, {ALONE}",
}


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
        self._launches = itertools.count(1)

    def prepare(self, run: Run) -> None:
        machine = this_machine(look_for_gpus=self.config.device != "cpu")
        if self.config.device == "auto" and machine.gpus:
            machine.failed = [index for index, gpu in enumerate(gpus.survey().devices) if gpu.defect]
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
        return limits

    def sequences_per_process(self, name: str) -> int:
        ranks = self.config.pipeline.ranks if self.config.arm[name].data_parallel else 1
        return -(-self.config.workload.batch_size // ranks)

    def ranks(self, name: str) -> Sequence[Mapping[str, str]]:
        return [environment(seat) for seat in self._launching]

    def who(self, name: str, index: int) -> str | None:
        """Under torchrun, the processes that start here are not all the ranks."""
        alone = self.config.arm[name].engine == "single" and len(self._launching) == 1
        return None if alone else f"rank {self._mine[index]}"

    def timed(self, name: str) -> bool:
        return not self._seats[0].shared or self.config.arm[name].engine == "single"

    def agreed(self, seconds: float) -> float:
        try:
            return float(self._agents.exchange("seconds", repr(seconds), GRACE_SECONDS)[0])
        except Lost:
            return seconds

    def finish(self, run: Run) -> None:
        for arm in run.receipt.ranked if self.config.pipeline.projection.devices else ():
            if self.config.arm[arm.name].engine == "single" and not self.config.arm[arm.name].factory:
                with run.progress.task(f"{arm.name}, to project it to more devices") as report:
                    self._project(run, arm, report)
        run.receipt.arms = derive(run.receipt).arms
        if self.writes:
            self._show(run)
        with contextlib.suppress(Lost):  # torchrun ends all its processes once one has exited with a failure
            self._agents.exchange("finished", "", GRACE_SECONDS)

    def _project(self, run: Run, arm: Arm, report: Report) -> None:
        """In a launch of its own, now that the arms have given their memory back and their layouts are known."""
        try:
            self._spec()
        except Unsupported as error:
            arm.details["no_projection"] = str(error)
            return
        size = PipelineDetails.of(arm).micro_batch or self.config.workload.batch_size
        tokens = max(round(statistics.fmean((one.tokens or 0) / (one.steps or 1) for one in arm.samples)), 1)
        seconds, layouts = tokens / stats.rate(arm.samples), list(checks_of(arm, run.receipt))
        together = False
        with contextlib.suppress(Unsupported):
            require_room(self.config, self._seats[0])
            together = not self._seats[0].shared and not self.config.pipeline.projection.link_gb_per_s
        for everyone in dict.fromkeys((together, False)):  # one device can still project, where two cannot meet
            outlook = Outlook(micro_batch=size, step_seconds=seconds, tokens=tokens, layouts=layouts, together=everyone)
            launch = self._launch(run, arm.name, size, outlook=outlook)
            with contextlib.closing(
                Session(launch, Arm(name=arm.name, role=arm.role, status="ok"), lambda _: None)
            ) as session:
                session.start(False, report)
                session.finish(report)
            if session.arm.status == "ok":
                arm.details["projection"] = session.arm.details
                if limit := LINK_LIMITS.get(session.arm.details["inputs"]["link"]):  # type: ignore[index,call-overload,arg-type]
                    run.receipt.limits += [limit] * (limit not in run.receipt.limits)
                return
            if everyone:
                run.receipt.warnings.append(f"The link was not measured for {arm.name}: {session.arm.reason}")
        arm.details["no_projection"] = session.arm.reason

    def _show(self, run: Run) -> None:
        for line in summary(run.receipt):
            run.progress.say(line)
        try:
            if paths := write_timelines(run.receipt, run.out):
                run.progress.say(f"Timeline: {paths[-1]}, and beside it a .trace file of each arm for Perfetto")
        except OSError as error:
            run.progress.say(f"The timelines were not written: {error.strerror}")

    def _search(self, run: Run, name: str, report: Report) -> None:
        if self.timed(name):
            super()._search(run, name, report)
        else:
            self._searched[name] = self.config.shared_micro_batch

    def _require(self, name: str, micro_batch: int | None) -> None:
        """Raises Unsupported, before any process starts, for an arm that cannot run."""
        arm = self.config.arm[name]
        if arm.staged:
            sized = arm.model_copy(update={"micro_batch": micro_batch}) if micro_batch else arm
            self.config.layouts(sized, self._spec().layers, self.timed(name))
        elif not arm.takes_any_model:
            self._spec()
        if arm.engine != "single":
            require_room(self.config, self._seats[0])

    def _spec(self) -> ModelSpec:
        """Raises Unsupported for a workload that stages cannot train, and that is therefore not projected either."""
        if self.config.adapter:
            raise Unsupported("stages train every weight, and this workload trains an adapter")
        spec = ModelSpec.from_config(self.description)
        spec.check_length(self.config.workload.seq_len)
        return spec

    def _launch(
        self,
        run: Run,
        name: str | None,
        micro_batch: int | None = None,
        choices: Path | None = None,
        first: bool = False,
        outlook: Outlook | None = None,
    ) -> Launch:
        topic, protocol = f"launch-{next(self._launches)}", self.config.protocol
        if name is None:
            return Joint(super()._launch(run, None), self._agents, topic, protocol.reference_timeout_s)
        try:
            self._require(name, micro_batch)
        except Unsupported as error:
            return Refusal("unsupported", str(error))
        folder, single = run.supervisor.scratch / topic, self.config.arm[name].engine == "single"
        single &= not (outlook and outlook.together)
        folder.mkdir()
        meeting = f"{self._agents.name}/{topic}" if self._agents.count > 1 else ""
        update = {"folder": folder, "meeting": meeting, "explains": first, "outlook": outlook}
        self._launching = [
            self._seats[rank].model_copy(update=update) for rank in self._mine if rank == 0 or not single
        ]
        mine = super()._launch(run, name, micro_batch, choices) if self._launching else None
        return Joint(mine, self._agents, topic, protocol.timeout_s, () if single else self._mine, folder)


def check_arms(config: PipelineConfig) -> Findings:
    from ...optim.pipeline.deepspeed_engine import import_deepspeed

    seat = seats(config, [this_machine(look_for_gpus=config.device != "cpu")])[0]

    def require(name: str) -> None:
        if config.arm[name].engine != "single":
            require_room(config, seat)
        if config.arm[name].engine in ("deepspeed", "zero2"):
            import_deepspeed()

    return Findings.of_arms(config.arms, require)
