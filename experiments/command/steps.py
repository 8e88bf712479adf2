"""From a program's events, each with the time it arrived, to steps, and from steps to timed passes."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ...receipts.schema import Sample
from .counting import Epochs
from .lines import COUNTERS, Event, ProtocolError, Timed

MAX_EVENTS = 1_000_000
# Lines that a buffer held back arrive microseconds apart, and no pass worth timing is this short.
LEAST_PASS_SECONDS = 1e-3
# A program's clock may cover the time between its `start` line and that line's arrival.
CLOCK_SLACK_SECONDS = 0.1
MAX_LAG = 32  # how many logged steps a program may go past its last, while other ranks catch up

Clock = Literal["harness", "program"]


@dataclass
class Step:
    """What one line of a log ends: `count` of the program's own steps."""

    began: float
    ended: float = math.nan
    """Both by the harness's clock."""
    work: float = 0.0
    seconds: float | None = None
    """By the program's."""
    packets: list[float] = field(default_factory=list)
    count: int = 1
    paused: bool = False
    """Its time holds something other than training."""


@dataclass
class Tally:
    """What one turn of an arm has reported, over one launch or many."""

    unit: str
    work: float | None = None
    """Of each step, where the program does not say."""
    relaunch: bool = False
    stop_after: int | None = None
    expected: str = "a line for each step"
    """What the reader looks for."""
    steps: list[Step] = field(default_factory=list)
    losses: list[float | None] = field(default_factory=list)
    loss_steps: list[int] = field(default_factory=list)
    """Where the log counts its steps, the count at each loss."""
    outputs: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    """One for each step that had any, however many lines it came in."""
    counters: set[str] = field(default_factory=set)
    """Those that the program has used."""
    events: int = 0
    repeats: int = 0
    """Lines whose step had been counted."""
    drawn: bool = False
    """The losses come from a progress bar, which may skip steps."""
    per_step_clock: bool = False
    """The reader knows that the log's times are those of one step."""
    peak_bytes: int = 0
    full: bool = False
    """The program has gone past `stop_after`."""
    launched: float = math.nan
    """When its first process started."""

    def begin(self, at: float) -> None:
        """A process starts."""
        self.launched = self.launched if self.steps else at
        self._open = Step(at)
        self._pieces: list[str] = []
        self._totals: dict[str, float] = {}
        self._reached, self._latest, self._beyond = (0, 0), at, 0
        self._ranks: dict[str | None, Epochs] = defaultdict(Epochs)
        self._loss_at: dict[tuple[int, int], int] = {}
        self._heard: Counter[int] = Counter()  # how many more ranks gave each loss

    @property
    def constant_loss(self) -> bool:
        """As a pipeline's first stage prints, which has none."""
        return len(self.losses) > 1 and len({*self.losses}) == 1 and self.losses[0] is not None

    @property
    def running_clock(self) -> bool:
        """The log's times are totals, so each gain is that of all the steps since the last line."""
        return "seconds" in self._totals

    def add(self, event: Event, at: float) -> None:
        self.events += 1
        if self.events > MAX_EVENTS:
            raise ProtocolError(f"is past the limit of {MAX_EVENTS:,} lines to measure; set steps_per_pass")
        self.peak_bytes = max(self.peak_bytes, event.peak_bytes)
        if event.pause:
            self._open.paused = True
            return
        self._take(self._ranks[event.rank].place(event, at))

    def _take(self, events: Sequence[Timed]) -> None:
        for placed, when in events:
            if steps := self._steps_in(placed):
                self._count(placed, steps, when)
            elif placed.step:
                self._repeat(placed)

    def _count(self, event: Event, steps: int, at: float) -> None:
        at = self._latest = max(at, self._latest)  # a bar's line can be handed over after a later one
        amounts = self._increments(event)
        if event.step_seconds is not None:
            amounts["seconds"], self.per_step_clock = event.step_seconds, True
        self.counters |= amounts.keys()
        work = amounts.get(self.unit)
        if each := self.work or event.step_work:
            work = None if event.start or event.packet or event.aside or self.relaunch else each * steps
        elif event.step is not None:
            raise ProtocolError(f"counts a step, and the log has not said how many {self.unit} one holds; set work=N")
        ends_a_step = work is not None and not self.relaunch
        if self._beyond or (ends_a_step and len(self.steps) == self.stop_after):
            self._beyond += 1
            caught_up = self._heard[len(self.losses) - 1] >= self._heard[0]
            self.full = self.full or caught_up or self._beyond > MAX_LAG
            return
        if event.start:
            if work is not None:
                raise ProtocolError("both starts a step and reports its work; give start a line of its own")
            if not self._open.work:
                self._open = Step(at)  # packets up to here were warm-up
        step = self._open
        step.work += work or 0.0
        if "seconds" in amounts:
            step.seconds = (step.seconds or 0.0) + amounts["seconds"]
        step.packets += [at] * event.packet
        self._note_loss(event)
        self.outputs += filter(None, [event.output])
        self._pieces += [] if event.text is None else [event.text]
        if ends_a_step:
            step.count = steps
            self._close(at)

    def _note_loss(self, event: Event) -> None:
        if event.step and event.losses:
            self._loss_at[event.epoch or 0, event.step] = len(self.losses)
            self.loss_steps.append(event.step)
            self.drawn |= event.in_bar
        self.losses += event.losses

    def _repeat(self, event: Event) -> None:
        """A bar's last drawing has the step's loss. Of ranks, the largest is kept: that does not depend on who was
        first, and a stage with no loss prints 0 or less."""
        self.repeats += 1
        place = event.epoch or 0, event.step or 0
        if (index := self._loss_at.get(place)) is None:
            if place == self._reached and not self._beyond:
                self._note_loss(event)
        elif event.losses and event.in_bar:
            self.losses[index] = event.losses[0]
        elif event.losses:
            old, new = self.losses[index], event.losses[0]
            self.losses[index] = None if old is None or new is None else max(old, new)
            self._heard[index] += 1

    def end(self, at: float) -> None:
        """The process has exited."""
        for source in self._ranks.values():
            self._take(source.end())
        if self.relaunch:
            self._open.work = self.work or self._open.work
            if not self._open.work:
                raise ProtocolError(f"reported no {self.unit}; set work=N for the {self.unit} in one launch")
            self._close(at)
        self._join_pieces()

    def _steps_in(self, event: Event) -> int:
        """How many of the program's steps a line stands for: none, if another line has counted them."""
        if event.step is None:
            if event.in_bar and not self.relaunch:
                raise ProtocolError(
                    "is a progress bar, which is not drawn once for each step; "
                    "set work=N, and put a group (?P<step>...) on its counter"
                )
            if self.work and not self.relaunch and len(self._ranks.keys() - {None}) > 1:
                raise ProtocolError(
                    "is from a second rank; put a group (?P<step>...) on the counter, so it counts once"
                )
            return 1
        (epoch, count), place = self._reached, (event.epoch or 0, event.step)
        if place <= self._reached:
            return 0
        self._reached = place
        if place[0] == epoch:
            return event.step - count
        self._open.paused = True  # the steps that ended the last epoch may not have been logged
        return event.step

    def _increments(self, event: Event) -> dict[str, float]:
        amounts = {name: event.amounts[name] for name in COUNTERS if name in event.amounts}
        for name in COUNTERS:
            if (total := event.amounts.get(f"total_{name}")) is not None and name not in amounts:
                amounts[name] = total - self._totals.get(name, 0.0)
                self._totals[name] = total
                if amounts[name] < 0:
                    raise ProtocolError(f"has a total_{name} below the one before it")
        return amounts

    def _close(self, at: float) -> None:
        self._open.ended = at
        self.steps.append(self._open)
        self._open = Step(at)
        self._join_pieces()

    def _join_pieces(self) -> None:
        if self._pieces:
            self.texts.append(" ".join(self._pieces))
            self._pieces = []


@dataclass(frozen=True)
class Timing:
    samples: list[Sample]
    clock: Clock
    setup_seconds: float
    warmup_steps: int
    steps_per_pass: int
    harness_seconds: float
    """What the timed steps took by the harness's clock, whoever held the one that counts."""
    paused: int
    """Steps after the warm-up that hold something other than training."""
    paused_left_out: bool


def timing(tally: Tally, warmup: int, passes: int, clock: Clock | None = None) -> Timing:
    """The steps after warm-up, in passes of equal length. Those left over lengthen the warm-up."""
    if cause := too_few(tally, warmup, passes):
        raise ProtocolError(cause)
    steps = tally.steps[warmup:]
    clean = [step for step in steps if not step.paused]
    paused, left_out = len(steps) - len(clean), len(clean) >= passes
    steps = clean if left_out else steps
    # A gap between the packets of two streams would mean nothing, so each stream is a pass.
    each = 1 if any(step.packets for step in steps) else len(steps) // passes
    timed = steps[-each * passes :]
    stated = sum(step.seconds is not None for step in timed)
    observed = sum(step.ended - step.began for step in timed)
    sampled = not (tally.per_step_clock or tally.running_clock) and _of_one_step(timed, observed)
    clock = clock or ("program" if stated and not sampled else "harness")
    if sampled or tally.per_step_clock:
        timed = [replace(step, seconds=step.seconds and step.seconds * step.count) for step in timed]
    if clock == "program":
        if stated < len(timed):
            raise ProtocolError(
                f"gave seconds for {stated} of {len(timed)} timed steps; give all, or set clock=harness"
            )
        claimed, lived = sum(step.seconds or 0.0 for step in timed), timed[-1].ended - tally.launched
        if claimed > 1.01 * lived + CLOCK_SLACK_SECONDS:
            raise ProtocolError(
                f"says that its timed steps took {claimed:.3g} s, but it ran for {lived:.3g} s. "
                "If those are milliseconds or a running total, call them milliseconds or total_seconds"
            )
    samples = [_sample(timed[at : at + each], tally.unit, clock) for at in range(0, len(timed), each)]
    untimed = len(tally.steps) - len(timed) - paused * left_out
    return Timing(samples, clock, timed[0].began - tally.launched, untimed, each, observed, paused, left_out)


def _of_one_step(steps: Sequence[Step], observed: float) -> bool:
    """A line for every Nth step states the time of one step or of all N. Which is nearer to what the harness saw?"""
    as_stated = sum(step.seconds or 0.0 for step in steps)
    multiplied = sum((step.seconds or 0.0) * step.count for step in steps)
    return multiplied > as_stated and as_stated * multiplied < observed**2


def _sample(steps: Sequence[Step], unit: str, clock: Clock) -> Sample:
    work = sum(step.work for step in steps)
    seconds = sum(step.ended - step.began if clock == "harness" else step.seconds or 0.0 for step in steps)
    if not 1e-9 <= work <= 1e18:
        raise ProtocolError(f"reported {work:g} {unit} for a whole pass")
    if clock == "harness" and seconds < LEAST_PASS_SECONDS:
        raise ProtocolError(
            f"wrote the lines of a whole pass within {LEAST_PASS_SECONDS * 1000:g} ms, which cannot be timed. "
            "Flush each line as its work ends, do more work, or report seconds"
        )
    if seconds < 1e-9:
        raise ProtocolError("reported 0 seconds for a whole pass; print more digits, or set clock=harness")
    packets = [round(at - steps[0].began, 6) for at in steps[0].packets]
    if unit == "tokens":
        return Sample(tokens=round(work), seconds=seconds, packets=packets)
    return Sample(audio_seconds=work, seconds=seconds, packets=packets)


def too_few(tally: Tally, warmup: int, passes: int) -> str | None:
    if len(tally.steps) >= max(warmup + passes, tally.stop_after or 0):
        return None
    needed = f"{tally.stop_after or warmup + passes} are needed ({warmup} of warm-up, then {passes} passes)"
    if (count := sum(step.count for step in tally.steps)) > len(tally.steps):
        return f"logged {len(tally.steps)} of its {count} steps, and {needed}; log more often, or train for longer"
    if tally.steps:
        once = " For a program that does its work once, set relaunch=true." if len(tally.steps) == 1 else ""
        return f"ended after step {len(tally.steps)}, and {needed}; {{steps}} in argv gives it that number.{once}"
    if other := tally.counters - {"seconds"}:
        return f"counts {min(other)}, and the unit is {tally.unit}; set unit={min(other)}"
    return f"reported no work: expected {tally.expected.replace('UNIT', tally.unit)}"
