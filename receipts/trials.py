"""What a time-to-loss receipt stores: whole training runs with their held-out loss, and the figures that follow."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from .records import Count, Positive, Record, Seconds, Sha256, Value

MAX_SEEDS, MAX_POINTS, MAX_TRIALS, MAX_LONGEST = 32, 100, 2048, 16
# Noise alone can leave a run that learns nothing a little above where it began.
DIVERGED = 1.1

Steps = Annotated[int, Field(ge=1, le=2**63)]
Loss = Annotated[float, Field(ge=0, le=1e40)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


class Share(Record):
    """A trial's passes in one turn, added up. A turn is a stretch in which the same arms alternated pass by pass."""

    turn: Count
    tokens: Steps
    seconds: Positive


class Trial(Record):
    """One training run, from initial weights to the end of a schedule of its own. Three lists are its curve."""

    seed: Count
    lr: Positive
    """The peak of the schedule."""
    steps: Steps
    """The length of the schedule."""
    tokens: Annotated[list[Count], Field(min_length=2, max_length=MAX_POINTS + 1)]
    seconds: list[Seconds]
    """Of training alone: the clock stops for each evaluation."""
    losses: list[Loss | None]
    """On the held-out documents. Null means not finite, and ends the run."""
    shares: Annotated[list[Share], Field(min_length=1)]
    """The same tokens and seconds, by turn."""

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        if not len(self.tokens) == len(self.seconds) == len(self.losses):
            raise ValueError("tokens, seconds and losses must be equally long")
        for values in (self.tokens, self.seconds):
            if values[0] or values[1] < 1e-9 or values != sorted(values):
                raise ValueError("tokens and seconds must start at 0, and rise")
        if None in self.losses[:-1]:
            raise ValueError("a run ends where its loss is not finite")
        return self

    @property
    def loss(self) -> float:
        """At its end, and infinite for a run that diverged."""
        first, last = self.losses[0] or 0.0, self.losses[-1]
        return float("inf") if last is None or last > DIVERGED * first else last


class Reach(Record):
    """What one seed took to reach its target."""

    steps: Steps
    """Of the shortest run that ended at or below the target."""
    tokens: Positive
    """Between that run and the next shorter one, which ended above it."""
    seconds: Positive
    """Those tokens at the arm's rate over the whole run."""


class Convergence(Record):
    """An arm's trials. All else here is derived from them."""

    trials: Annotated[list[Trial], Field(max_length=MAX_TRIALS)] = []
    lr: Positive | None = None
    """The best in the search, once that is over."""
    search_seconds: Seconds = 0.0
    reached: list[Reach | None] = []
    """For each seed."""
    seconds: Positive | None = None
    """To the target: the geometric mean over the seeds, if all reached it."""
    seconds_interval: Interval | None = None
    tokens: Positive | None = None
    throughput_gain: float | None = None
    token_saving: float | None = None
    """The arm's `speedup` is the product of these two."""
    loss: Value | None = None
    """After the whole budget: the mean over the seeds."""
    loss_gap: Value | None = None
    """That loss less the baseline's."""
    loss_gap_interval: Interval | None = None


class HeldOut(Record):
    documents: Count
    targets: Count
    sha256: Sha256


class Study(Record):
    """What the trials of all arms have in common."""

    steps: Steps
    """In the budget."""
    lr: Positive
    """Where the search begins."""
    search_seed: Count
    seeds: Annotated[list[Count], Field(min_length=1, max_length=MAX_SEEDS)]
    longest: Annotated[float, Field(ge=1, le=MAX_LONGEST)]
    """No run takes more than this many times the budget."""
    target_loss: Positive | None
    """As the user stated it."""
    held_out: HeldOut
    source_sha256: Sha256 | None = None
    """Of this package's code that runs the trials."""
    targets: list[Loss | None] = []
    """For each seed, the stated loss or else the baseline's after the budget. It is derived."""

    @property
    def target(self) -> float | None:
        """The mean over the seeds, once each has one."""
        known = [target for target in self.targets if target is not None]
        return sum(known) / len(known) if len(known) == len(self.seeds) else None
