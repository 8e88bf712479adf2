"""A staged arm's search for its schedule, its partition and its number of micro-batches."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from ...optim.native import support
from ...optim.native.options import StepOptions
from ...optim.native.tuner import FLOPS_WORTH_COMPILING
from ...optim.pipeline.plan import Plan, splits_backward
from ...optim.pipeline.planning.costs import Stopwatch
from ...optim.pipeline.planning.tune import Layout, Planner, seconds_in_turns, trial_seconds, winner
from ...optim.pipeline.staged import StagedTrainer
from ...optim.race import decided
from ..worker.job import Job
from ..worker.meters import Meter, room
from .group import Group
from .settings import PipelineConfig

ROUNDS, DUEL_STEPS = 4, 9
FILL = 0.85  # of a device's memory: the rest is for the driver, the transfers and the error of the estimate
Trials = list[dict[str, Any]]
Make = Callable[[Layout, bool], StagedTrainer]
"""Builds a layout, with compiled blocks or without."""


def capacity(job: Job, meter: Meter, ranks: int) -> int:
    """A device's bytes. Ranks on a CPU have equal shares of the host's."""
    if job.device.type == "cpu":
        return room(meter)["host memory"].total // ranks
    total = room(meter)[meter.device.name].total
    return int(min(total, (job.config.memory_limit_gib or total) * 2**30))


def choose(
    job: Job, group: Group, meter: Meter, options: Callable[[int], StepOptions], make: Make
) -> tuple[Layout, bool, Trials]:
    """The layout, whether its blocks are compiled, and what was tried.

    Whether a search is remembered is rank 0's to say, so that all ranks search or none does.
    """
    config, ranks = job.config, group.seat.ranks
    assert isinstance(config, PipelineConfig)
    sequences, rebalance = config.workload.batch_size, job.arm.partition == "balanced"
    layouts = [Layout(*one) for one in config.layouts(job.arm, job.spec.layers, timed=not group.seat.shared)]
    sizes = sorted({size for _, size in layouts})
    if len(layouts) == 1 and not rebalance:
        return layouts[0], False, []

    def race() -> Trials:
        job.progress("timing each part of the model")
        splits = any(splits_backward(plan.schedule) for plan, _ in layouts)
        watch = Stopwatch(job.spec, job.weights, options, job.batch(0), job.device, ranks, group.gather, splits)
        costs = watch.costs(sizes, ROUNDS)
        planner = Planner(sequences, costs, group.link, FILL * min(group.gather(capacity(job, meter, ranks))))
        known = [one for one in layouts if one.micro_batch in costs]
        listed = group.gather(planner.short_list(known, rebalance))[0]
        trials = []
        for layout, predicted in listed.items():
            (plan, size), worth_timing = layout, len(listed) > 1 and not group.seat.shared
            job.progress(f"trying {plan.schedule}, layers {list(plan.partition)}, {sequences // size} micro-batches")
            tried = trial_seconds(partial(make, layout, False), job.batch(0)) if worth_timing else []
            trials.append(_trial(layout, predicted, tried))
        rival, whole = _best(trials)[0], [one for one in known if not splits_backward(one.plan.schedule)]
        if whole and not group.seat.shared and all(group.gather(_may_compile(job, options(rival.micro_batch)))):
            layout, predicted = next(iter(group.gather(planner.short_list(whole, rebalance))[0].items()))
            if all(group.gather(max(planner.memory(layout)) + max(planner.memory(rival)) <= planner.room)):
                job.progress(f"trying {layout.plan.schedule} with compiled blocks")
                builds = partial(make, layout, True), partial(make, rival, False)
                tried, against = seconds_in_turns(builds, job.batch(0), DUEL_STEPS)
                trials.append(_trial(layout, predicted, tried) | {"compile": True, "rival_seconds": against})
        return trials

    shapes = ",".join(f"{sequences // size}x{size}" for size in sizes)
    key = f"pipeline plan {shapes}x{config.workload.seq_len} ranks={ranks} {job.spec.outline}"
    trials = decided(key, race, lambda stored: group.gather(stored)[0])
    return *_best(trials), trials


def _may_compile(job: Job, options: StepOptions) -> bool:
    """Where oneDNN wins, compiled blocks would lose it. A GPU has kernels of its own."""
    flops = job.spec.flops_per_token(length := job.config.workload.seq_len) * length * (options.micro_batch or 1)
    free = job.arm.kernels and job.arm.engine == "torch" and job.arm.compile is None and "onednn" not in options.kernels
    if not free or job.device.type != "cpu" or flops < FLOPS_WORTH_COMPILING:
        return False
    return support.holds(support.require_compiler, job.device)


def _trial(layout: Layout, predicted: float, tried: list[float]) -> dict[str, Any]:
    plan, size = layout
    trial = {"schedule": plan.schedule, "partition": list(plan.partition), "micro_batch": size}
    return trial | {"predicted_seconds": predicted, "step_seconds": tried}


def _best(trials: Trials) -> tuple[Layout, bool]:
    """A trial with compiled blocks comes last, and took turns with the winner of the others."""
    plain, last = [trial for trial in trials if not trial.get("compile")], trials[-1]
    ratios = [own / other for own, other in zip(last["step_seconds"], last.get("rival_seconds", []), strict=False)]
    compiled = bool(ratios) and statistics.median(ratios) < 1
    best = last if compiled else plain[winner([trial["step_seconds"] for trial in plain])]
    return Layout(Plan(best["schedule"], tuple(best["partition"])), best["micro_batch"]), compiled
