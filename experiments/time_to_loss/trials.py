"""Runs every arm's trials. The arms stay alive and take turns, so that a slow spell of the machine hits all alike."""

import contextlib
import itertools
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from ...receipts import stats
from ...receipts.convergence.figures import aimless, samples, targets, trials_of
from ...receipts.convergence.plan import Order, Plan
from ...receipts.schema import Arm, Sample
from ...receipts.stats.format_2 import paired
from ...receipts.trials import Share, Study, Trial
from ...receipts.units import duration_text
from ..harness.bench import Run
from ..harness.progress import Report
from ..harness.rows import Rows
from ..harness.turns import full
from ..harness.workers import Launch
from ..worker.messages import Result, Room
from .settings import TimeToLossConfig

EVALUATOR = "the evaluator"
TURNS_IN_A_BUDGET = 4


class Workshop(Protocol):
    config: TimeToLossConfig

    def launch(self, run: Run, arm: Arm, report: Report) -> tuple[Launch, Result]: ...

    def initial(self, run: Run, seed: int, report: Report) -> Result: ...

    def evaluate(self, run: Run, request: str, report: Report) -> Result: ...


@dataclass
class Running:
    """A trial under way. The last of its tokens and seconds count up to the next evaluation."""

    order: Order
    losses: list[float | None]
    tokens: list[int] = field(default_factory=lambda: [0, 0])
    seconds: list[float] = field(default_factory=lambda: [0.0, 0.0])
    shares: list[Share] = field(default_factory=list)
    steps: int = 0

    def count(self, turn: int, sample: Sample) -> None:
        share = Share(turn=turn, tokens=sample.tokens or 0, seconds=sample.seconds)
        self.tokens[-1] += share.tokens
        self.seconds[-1] += share.seconds
        if self.shares and (last := self.shares[-1]).turn == turn:
            last.tokens, last.seconds = last.tokens + share.tokens, last.seconds + share.seconds
        else:
            self.shares.append(share)


@dataclass
class Live:
    arm: Arm
    launch: Launch
    room: dict[str, Room]
    running: Running | None = None
    steps: int = 0
    seconds: float = 0.0
    """The steps of this process, and all the time that they took, evaluations included."""


class Trials:
    def __init__(self, rows: Rows, bench: Workshop, study: Study) -> None:
        self.rows, self.bench, self.study = rows, bench, study
        self.live: dict[str, Live] = {}
        self.waiting = list(rows.order)
        """Arms that have no worker yet. The baseline is the first, so none of the others waits for it in vain."""
        self._baseline = next((arm for arm in rows.arms.values() if arm.role == "baseline"), None)
        self._resumed = {name for name, arm in rows.arms.items() if trials_of(arm)}
        self._alone: set[str] = set()
        self._shuffler = random.Random(0)
        self._turn = max((sample.turn or 0 for arm in rows.arms.values() for sample in arm.samples), default=-1)
        self._taken = Counter[str]()
        """The steps of each arm in this turn."""
        self._turn_steps = math.ceil(study.steps / TURNS_IN_A_BUDGET)

    def run(self) -> None:
        """Arms that do not fit in memory together run in groups, one after another."""
        while self.waiting and not self._aimless:
            with contextlib.ExitStack() as stack:
                stack.callback(self._end)
                self._start_group()
                with self.rows.run.progress.task("training") as report:
                    while not self._aimless and (due := self._due()):
                        status, names = self._status(), {live.arm.name for live in due}
                        if names != self._taken.keys() or max(self._taken.values()) >= self._turn_steps:
                            self._turn, self._taken = self._turn + 1, Counter(dict.fromkeys(names, 0))
                        for live in (live for live in due if live.arm.name in self.live):
                            self._advance(live, lambda phase: report(status))  # noqa: B023
        if not self._aimless:
            self._close()

    def _close(self) -> None:
        """Where two arms shared no turn, the first arm trains once more, to show how the machine has changed."""
        rows = self.rows
        arms = [arm for arm in map(rows.arms.__getitem__, rows.order) if arm.status == "ok" and self._plan(arm.name).lr]
        before = arms[0].closing_samples if arms else []
        for arm in rows.arms.values():
            arm.closing_samples = []
        if not (apart := [(a.name, b.name) for a, b in itertools.combinations(arms, 2) if not paired(a, b)]):
            return
        self._apart(rows.timing.reason or "{} and {} did not train at the same time".format(*apart[0]))
        arm, passes = arms[0], []
        order = Order(self.study.search_seed, self._plan(arm.name).lr or 0.0, self.study.steps)
        with rows.run.progress.task(f"{arm.name} again, to expose drift") as report:
            launch, result = self.bench.launch(rows.run, arm, report)
            with contextlib.closing(launch):
                if result.status == "ok":
                    result = launch.ask("begin {} {} {}".format(*order), report)
                while result.status == "ok" and result.steps < self._turn_steps:
                    passes.append((result := launch.ask(f"train {self._turn_steps}", report)).sample)
        if result.status == "ok":
            timed = [one for one in passes if one]
            new = Sample(tokens=sum(one.tokens or 0 for one in timed), seconds=sum(one.seconds for one in timed))
            # Trials that an earlier process timed apart may have met a machine that differed more.
            own = stats.rate(arm.samples)
            arm.closing_samples = [max([new, *before], key=lambda one: abs(math.log(one.rate / own)))]
        else:
            rows.run.receipt.warnings.append(f"{arm.name} lost its closing run, so intervals are wide: {result.reason}")

    @property
    def _aimless(self) -> bool:
        return aimless(self.study, self._baseline)

    def _plan(self, name: str) -> Plan:
        return Plan(self.study, trials_of(self.rows.arms[name]), targets(self.study, self._baseline))

    def _start_group(self) -> None:
        rows = self.rows
        while self.waiting and not (self._aimless or (self.live and self._alone & {self.waiting[0], *self.live})):
            arm = rows.arms[name := self.waiting.pop(0)]
            if not self._plan(name).steps_left():
                continue
            label = f"[{rows.order.index(name) + 1}/{len(rows.order)}] {name}"
            with rows.run.progress.task(label) as report:
                launch, result = self.bench.launch(rows.run, arm, report)
            self.live[name] = live = Live(arm, launch, result.room)
            if self._holds(live, result) and (built := result.arm):
                if not trials_of(arm):  # after a resumption these stay those of the first process
                    arm.device, arm.features, arm.setup_seconds = built.device, built.features, built.setup_seconds
                    arm.details, arm.choices = built.details | arm.details, built.choices
                arm.device_memory_bytes = built.device_memory_bytes
                arm.peak_memory_bytes = max(arm.peak_memory_bytes or 0, built.peak_memory_bytes or 0) or None
                if self.waiting and (memory := full([one.room for one in self.live.values()])):
                    self._apart(f"the arms do not fit in {memory} together")
                    break
        rows.save()

    def _due(self) -> list[Live]:
        """The arms that train next, shuffled. All finish with one seed before any begins the next."""
        orders = {
            name: live.running.order if live.running else self._plan(name).due() for name, live in self.live.items()
        }
        seed = min((order.seed for order in orders.values() if order), default=None)
        due = [self.live[name] for name, order in orders.items() if order and order.seed == seed]
        self._shuffler.shuffle(due)
        return due

    def _advance(self, live: Live, report: Report) -> None:
        """One pass of an arm, and an evaluation if that is due."""
        run, start = self.rows.run, time.monotonic()
        report("")
        if not (running := live.running or self._begin(live, report)):
            return
        points = self.bench.config.convergence.points
        marks = (math.ceil(running.order.steps * point / points) for point in range(1, points + 1))
        until = next(mark for mark in marks if mark > running.steps)
        if not self._holds(live, result := live.launch.ask(f"train {until}", report)) or not (sample := result.sample):
            return
        running.count(self._turn, sample)
        self._taken[live.arm.name] += result.steps - running.steps
        live.steps, running.steps = live.steps + result.steps - running.steps, result.steps
        live.arm.peak_memory_bytes = max(live.arm.peak_memory_bytes or 0, result.peak_memory_bytes or 0) or None
        if running.steps == until:
            if not self._holds(live, result := self.bench.evaluate(run, "latest", report), EVALUATOR):
                return
            running.losses.append(result.loss)
            if result.loss is None or until == running.order.steps:
                self._finish(live, running)
            else:
                running.tokens.append(running.tokens[-1])
                running.seconds.append(running.seconds[-1])
        live.seconds += time.monotonic() - start

    def _begin(self, live: Live, report: Report) -> Running | None:
        order = self._plan(live.arm.name).due()
        assert order
        start = self.bench.initial(self.rows.run, order.seed, report)
        if self._holds(live, start, EVALUATOR) and self._holds(
            live, live.launch.ask("begin {} {} {}".format(*order), report)
        ):
            live.running = Running(order, [start.loss])
        return live.running

    def _finish(self, live: Live, running: Running) -> None:
        arm, order, seconds = live.arm, running.order, [round(value, 9) for value in running.seconds]
        trial = Trial(
            **order._asdict(), tokens=running.tokens, seconds=seconds, losses=running.losses, shares=running.shares
        )
        trials_of(arm).append(trial)
        arm.samples, live.running = samples(arm), None
        self.rows.timing.seconds += seconds[-1]
        self.rows.save()
        stage = "search" if order.seed == self.study.search_seed else f"seed {order.seed}"
        outcome = f"loss {trial.loss:.4f}" if math.isfinite(trial.loss) else "diverged"
        said = f"{arm.name}, {stage}, lr {order.lr:.3g}, {order.steps:,} steps: {outcome}"
        self.rows.run.progress.say(f"{said}; {self._time_left()}")

    def _holds(self, live: Live, result: Result, who: str | None = None) -> bool:
        """After a failure the arm keeps its finished trials. One that was crowded out tries again on its own."""
        if result.status == "ok":
            return True
        arm = self.live.pop(live.arm.name).arm
        live.launch.close()
        if result.crowded and self.live:
            self._alone.add(arm.name)
            self._apart(f"{who or arm.name} ran out of memory beside the other arms")
            if arm.role == "baseline":  # the others would have no target
                self.waiting[:0] = [arm.name, *self.live]
                self._end()
            else:
                self.waiting.append(arm.name)
        else:
            arm.status, arm.reason = "failed" if who or result.status == "bad_input" else result.status, result.reason
            if arm.status == "oom" and arm.name in self._resumed:
                arm.reason = f"{arm.reason}. It keeps the step of its earlier trials; --fresh fits one to what is free"
            self.rows.run.progress.say(f"{arm.name}: {arm.status}")
            self.rows.save()
        return False

    def _apart(self, reason: str) -> None:
        self.rows.timing.order, self.rows.timing.reason = "processes", reason

    def _end(self) -> None:
        while self.live:
            self.live.popitem()[1].launch.close()

    def _status(self) -> str:
        done = sum(len(trials_of(arm)) for arm in self.rows.arms.values())
        return f"{done} trial{'s' * (done != 1)} done; {self._time_left()}"

    def _time_left(self) -> str:
        """An arm that has yet to take a step is taken to be as fast as the slowest that has."""
        paces = {name: live.seconds / live.steps for name, live in self.live.items() if live.steps and live.seconds}
        if not paces:
            return "time left unknown"
        done = {name: live.running.steps for name, live in self.live.items() if live.running}
        left = sum(
            max(self._plan(name).steps_left() - done.get(name, 0), 0) * paces.get(name, max(paces.values()))
            for name in [*self.live, *self.waiting]
        )
        return f"about {duration_text(left)} left (projected)"
