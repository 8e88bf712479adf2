"""Choose a schedule and a partition: measured costs make a short list, and real steps decide."""

import gc
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from ...batch import Batch
from ...race import wall_seconds
from ..link import Link
from ..plan import Plan
from ..staged import StagedTrainer
from .balance import balance, neighbours, step_seconds
from .costs import Costs

# A plan predicted further behind the best than this share gets no trial. Predictions run short, but for all alike.
MARGIN = 0.10
TRIAL_STEPS = 5
# A few steps cannot tell plans apart that are closer than this share.
TIE = 0.03


def short_list(
    plans: Sequence[Plan], micro_batches: int, costs: Costs, link: Link, rebalance: bool = True
) -> dict[Plan, float]:
    """The plans worth a trial, with their predicted seconds, best first. A lone schedule gets two partitions."""

    def seconds(plan: Plan) -> float:
        return step_seconds(plan, micro_batches, costs, link)

    if rebalance:
        plans = [balance(plan, micro_batches, costs, link) for plan in plans]
        if len(plans) == 1:
            plans = [plans[0], *sorted(neighbours(plans[0]), key=seconds)[:1]]
    ranked = sorted(plans, key=seconds)
    return {plan: seconds(plan) for plan in ranked if seconds(plan) <= (1 + MARGIN) * seconds(ranked[0])}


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
    trainer, seconds = build(), []
    for _ in range(1 + TRIAL_STEPS):
        seconds.append(wall_seconds(partial(trainer.step, batch, 0.0), trainer.synchronize))
    slowest = torch.tensor(seconds[1:], device=trainer.device)  # the first is warm-up, and brings the ranks into step
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    del trainer
    gc.collect()  # an engine is full of cycles, and the next trial needs its memory
    return slowest.tolist()
