"""Choose a schedule, a partition and a micro-batch: measured costs make a short list, and real steps decide."""

import gc
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from ...batch import Batch
from ...race import wall_seconds
from ..link import Link
from ..plan import Plan
from ..staged import StagedTrainer
from .balance import balance, filled, neighbours, step_seconds
from .costs import Costs
from .memory import pipeline_bytes

MARGIN = 0.10  # a layout predicted further behind the best than this share gets no trial
MOST_TRIALS, TRIAL_STEPS = 3, 5
BALANCED_SIZES = 2  # of each schedule; a rough partition is enough to rule the other micro-batches out
# A few steps cannot tell plans apart that are closer than this share.
TIE = 0.03


class Layout(NamedTuple):
    plan: Plan
    micro_batch: int
    """Its sequences."""


class Planner(NamedTuple):
    sequences: int
    """In a step."""
    costs: Mapping[int, Costs]
    """For each size of micro-batch."""
    link: Link
    room: float = float("inf")
    """The bytes that a rank may hold."""

    def seconds(self, layout: Layout) -> float:
        plan, size = layout
        return step_seconds(plan, self.sequences // size, self.costs[size], self.link)

    def memory(self, layout: Layout) -> list[int]:
        plan, size = layout
        return pipeline_bytes(plan, self.sequences // size, self.costs[size])

    def fitting(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Best first. The estimate may be wrong, so if none seems to fit, the leanest is left to try."""
        fits = [layout for layout in layouts if max(self.memory(layout)) <= self.room]
        return sorted(fits, key=self.seconds) or [min(layouts, key=lambda layout: max(self.memory(layout)))]

    def balanced(self, layouts: Sequence[Layout]) -> list[Layout]:
        """Each schedule's most promising micro-batches at their best partitions, best first."""
        found = []
        for schedule in dict.fromkeys(plan.schedule for plan, _ in layouts):
            evens = {size: plan for plan, size in layouts if plan.schedule == schedule}
            rough = [Layout(filled(plan, self.costs[size]), size) for size, plan in evens.items()]
            for _, size in self.fitting(rough)[:BALANCED_SIZES]:
                best = balance(evens[size], self.sequences // size, self.costs[size], self.link)
                found += self.fitting([Layout(best, size), Layout(evens[size], size)])[:1]
        return self.fitting(found)

    def short_list(self, layouts: Sequence[Layout], rebalance: bool = True) -> dict[Layout, float]:
        """Those worth a trial, with their predicted seconds, best first. A lone one gets a second partition."""
        ranked = self.balanced(layouts) if rebalance else self.fitting(layouts)
        if rebalance and len(ranked) == 1:
            plan, size = ranked[0]
            ranked = self.fitting([*ranked, *(Layout(other, size) for other in neighbours(plan, self.costs[size]))])[:2]
        limit = (1 + MARGIN) * self.seconds(ranked[0])
        return {layout: seconds for layout in ranked[:MOST_TRIALS] if (seconds := self.seconds(layout)) <= limit}


def winner(trials: Sequence[Sequence[float]]) -> int:
    """The index of the best predicted plan that its trial's steps do not rule out.

    On a noisy machine a few steps say less than the prediction. So a plan is out only if even its quickest step is
    behind another plan's median.
    """
    if not all(trials):
        return 0
    best = min(map(statistics.median, trials))
    return next(index for index, seconds in enumerate(trials) if min(seconds) <= (1 + TIE) * best)


def trial_seconds(build: Callable[[], StagedTrainer], batch: Batch) -> list[float]:
    """A few steps, each on its slowest rank, so that every rank has the same figures."""
    return seconds_in_turns([build], batch, TRIAL_STEPS)[0]


def seconds_in_turns(builds: Sequence[Callable[[], StagedTrainer]], batch: Batch, steps: int) -> list[list[float]]:
    """`trial_seconds` for trainers that are alive together and take turns."""
    trainers = [build() for build in builds]
    seconds = [
        [wall_seconds(partial(one.step, batch, 0.0), one.synchronize) for one in trainers] for _ in range(1 + steps)
    ]
    slowest = torch.tensor(seconds[1:], device=trainers[0].device)  # the first warms up, and brings the ranks into step
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    del trainers
    gc.collect()  # an engine is full of cycles, and the next trial needs its memory
    return slowest.T.tolist()
