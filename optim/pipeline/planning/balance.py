"""A step's time worked out from measured costs, and the partition that makes it shortest."""

import itertools
from collections.abc import Iterator

from ..link import Link
from ..order import task_order
from ..plan import Plan, stages_per_rank
from ..tracing.timeline import Task, source
from .costs import Cost, Costs

FORMULA = (
    "Each rank runs its tasks in the schedule's order. A task starts when its rank is free and its input has arrived, "
    "and lasts the sum of its stage's measured costs. A transfer takes latency + bytes / link speed. "
    "step = the last task's end + the tied embedding's transfer + 2 latencies + the slowest rank's update."
)


def stage_costs(plan: Plan, costs: Costs) -> list[Cost]:
    stages = [costs.layer * layers for layers in plan.partition]
    stages[0] += costs.embedding
    stages[-1] += costs.output
    return stages


def step_seconds(plan: Plan, micro_batches: int, costs: Costs, link: Link) -> float:
    """By FORMULA. It leaves out the engine's own overhead, and whatever ranks take from each other."""
    stages, hop = stage_costs(plan, costs), link.seconds(costs.activation_bytes)
    backward = "inputs" if plan.schedule == "zero-bubble" else "backward"
    # Schedules with one stage to a rank ask for a tensor only when they need it. The others ask ahead.
    ahead = stages_per_rank(plan.schedule) > 1
    owners = [plan.owner(stage) for stage in range(plan.stages)]
    pending = [list(reversed(order)) for order in task_order(plan.schedule, plan.ranks, micro_batches)]
    free = [0.0] * plan.ranks
    ends: dict[Task, float] = {}
    while any(pending):
        finished = len(ends)
        for rank, tasks in enumerate(pending):
            while tasks and ((needed := source(tasks[-1], len(stages))) is None or needed in ends):
                kind, stage, _ = task = tasks.pop()
                start = free[rank]
                if needed and owners[needed[1]] != rank:
                    start = max(start, ends[needed] + hop) if ahead else max(start, ends[needed]) + hop
                ends[task] = free[rank] = start + getattr(stages[stage], backward if kind == "backward" else kind)
        assert len(ends) > finished, "the schedule's order has a cycle"
    tied = link.seconds(costs.tied_bytes) if costs.tied_bytes and owners[-1] != 0 else 0.0
    update = max(sum(stages[stage].update for stage in plan.stages_of(rank)) for rank in range(plan.ranks))
    return max(free) + tied + 2 * link.latency_s + update


def neighbours(plan: Plan) -> Iterator[Plan]:
    """The plans in which one stage has a layer fewer and another has one more. Only the last may end up with none."""
    for giver, taker in itertools.permutations(range(plan.stages), 2):
        if plan.partition[giver] > (giver < plan.stages - 1):
            partition = list(plan.partition)
            partition[giver] -= 1
            partition[taker] += 1
            yield Plan(plan.schedule, tuple(partition))


def balance(plan: Plan, micro_batches: int, costs: Costs, link: Link) -> Plan:
    """Moves one layer at a time for as long as that shortens the step, so the result is never worse than `plan`."""

    def seconds(plan: Plan) -> float:
        return step_seconds(plan, micro_batches, costs, link)

    # Where two ranks tie for slowest no single move helps, so the search also starts from a greedy fill.
    best = min(plan, _filled(plan, costs), key=seconds)
    while seconds(moved := min(neighbours(best), key=seconds, default=best)) < seconds(best):
        best = moved
    return best


def _filled(plan: Plan, costs: Costs) -> Plan:
    """Each layer in turn goes to the lighter stage of the rank that has the least work so far."""
    partition = [1] * (plan.stages - 1) + [0]
    if sum(plan.partition) < sum(partition):
        return plan
    for _ in range(sum(plan.partition) - sum(partition)):
        work = [cost.forward + cost.backward for cost in stage_costs(Plan(plan.schedule, tuple(partition)), costs)]
        idlest = min(map(plan.stages_of, range(plan.ranks)), key=lambda stages: sum(work[stage] for stage in stages))
        partition[min(idlest, key=work.__getitem__)] += 1
    return Plan(plan.schedule, tuple(partition))
