"""The order in which a schedule runs each rank's tasks, read from PyTorch's own schedule classes."""

from collections import Counter
from functools import cache
from types import SimpleNamespace
from typing import Any

from torch.distributed import pipelining

from .plan import Plan, Schedule, splits_backward, stages_per_rank
from .tracing.timeline import Kind, Task

CLASSES: dict[Schedule, Any] = {
    "sequential": pipelining.ScheduleGPipe,  # given one micro-batch at a time
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleZBVZeroBubble,
}
KINDS: dict[str, Kind] = {
    "FORWARD": "forward",
    "FULL_BACKWARD": "backward",
    "BACKWARD_INPUT": "backward",
    "BACKWARD_WEIGHT": "weights",
}


@cache
def task_order(schedule: Schedule, ranks: int, micro_batches: int) -> tuple[tuple[Task, ...], ...]:
    """For each rank. Needs no process group: a schedule works its order out from the stages' counts alone."""
    each, repeats = stages_per_rank(schedule), micro_batches if schedule == "sequential" else 1
    stage = SimpleNamespace(num_stages=ranks * each, group_size=ranks, group_rank=0, submod=None)
    actions = CLASSES[schedule](stage if each == 1 else [stage] * each, micro_batches // repeats).pipeline_order
    seen: Counter[tuple[Kind, int]] = Counter()
    orders = []
    for rank in range(ranks):
        order = []
        for action in filter(None, actions[rank] * repeats):
            if kind := KINDS.get(action.computation_type.name):
                order.append((kind, action.stage_index, seen[kind, action.stage_index]))
                seen[kind, action.stage_index] += 1
        orders.append(tuple(order))
    return tuple(orders)


def most_in_flight(plan: Plan, stage: int, micro_batches: int) -> int:
    """How many micro-batches' activations the stage holds at its fullest."""
    frees = "weights" if splits_backward(plan.schedule) else "backward"
    held = most = 0
    for kind, index, _ in task_order(plan.schedule, plan.ranks, micro_batches)[plan.owner(stage)]:
        if index == stage:
            held += (kind == "forward") - (kind == frees)
            most = max(most, held)
    return most
