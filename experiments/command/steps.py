"""From a program's events, each with the time it arrived, to steps, and from steps to timed passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from ...receipts.schema import Sample
from .lines import COUNTERS, Event, ProtocolError

MAX_EVENTS = 1_000_000
# Lines that a buffer held back arrive microseconds apart, and no pass worth timing is this short.
LEAST_PASS_SECONDS = 1e-3
# A program's clock may cover the time between its `start` line and that line's arrival.
CLOCK_SLACK_SECONDS = 0.1

Clock = Literal["harness", "program"]


@dataclass
class Step:
    began: float
    ended: float = math.nan
    """Both by the harness's clock."""
    work: float = 0.0
    seconds: float | None = None
    """By the program's."""
    packets: list[float] = field(default_factory=list)


@dataclass
class Tally:
    """What one turn of an arm has reported, over one launch or many."""

    unit: str
    work: float | None = None
    """Of each step, where the program does not say."""
    relaunch: bool = False
    stop_after: int | None = None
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
        self._count, self._latest = 0, at

    def add(self, event: Event, at: float) -> None:
        if not (steps := self._steps_in(event)):
            return
        at = self._latest = max(at, self._latest)  # a bar's line can be handed over after a later one
        self.events += 1
        if self.events > MAX_EVENTS:
            raise ProtocolError(f"is past the limit of {MAX_EVENTS:,} lines to measure; set steps_per_pass")
        amounts = self._increments(event)
        self.counters |= amounts.keys()
        work = amounts.get(self.unit)
        if self.work is not None:
            work = None if event.start or event.packet or self.relaunch else self.work * steps
        ends_a_step = work is not None and not self.relaunch
        if ends_a_step and len(self.steps) == self.stop_after:
            self.full = True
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
        self.losses += event.losses
        self.loss_steps += [event.step] if event.step and event.losses else []
        self.outputs += filter(None, [event.output])
        self._pieces += [] if event.text is None else [event.text]
        if ends_a_step:
            self._close(at)

    def end(self, at: float) -> None:
        """The process has exited."""
        if self.relaunch:
            self._open.work = self.work or self._open.work
            if not self._open.work:
                raise ProtocolError(f"reported no {self.unit}; set work=N for the {self.unit} in one launch")
            self._close(at)
        self._join_pieces()

    def _steps_in(self, event: Event) -> int:
        """How many of the program's steps a line stands for: none, if it is a bar drawn again."""
        if event.step is None:
            if event.in_bar and not self.relaunch:
                raise ProtocolError(
                    "is a progress bar, which is not drawn once for each step; "
                    "set work=N, and put a group (?P<step>...) on its counter"
                )
            return 1
        before, self._count = self._count, event.step
        return event.step - before if event.step >= before else event.step  # a new epoch counts from zero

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


def timing(tally: Tally, warmup: int, passes: int, clock: Clock | None = None) -> Timing:
    """The steps after warm-up, in passes of equal length. Those left over lengthen the warm-up."""
    steps = tally.steps
    if len(steps) < max(warmup + passes, tally.stop_after or 0):
        raise ProtocolError(_too_few(tally, warmup, passes))
    # A gap between the packets of two streams would mean nothing, so each stream is a pass.
    each = 1 if any(step.packets for step in steps[warmup:]) else (len(steps) - warmup) // passes
    timed = steps[-each * passes :]
    stated = sum(step.seconds is not None for step in timed)
    clock = clock or ("program" if stated else "harness")
    observed = sum(step.ended - step.began for step in timed)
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
    return Timing(samples, clock, timed[0].began - tally.launched, len(steps) - len(timed), each, observed)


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


def _too_few(tally: Tally, warmup: int, passes: int) -> str:
    needed = f"{tally.stop_after or warmup + passes} are needed ({warmup} of warm-up, then {passes} passes)"
    if tally.steps:
        once = " For a program that does its work once, set relaunch=true." if len(tally.steps) == 1 else ""
        return f"ended after step {len(tally.steps)}, and {needed}; {{steps}} in argv gives it that number.{once}"
    if other := tally.counters - {"seconds"}:
        return f"counts {min(other)}, and the unit is {tally.unit}; set unit={min(other)}"
    return f'reported no work: expected lines such as {{"{tally.unit}": 512}} on standard output, or a matching pattern'
