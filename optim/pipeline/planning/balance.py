"""A step's time worked out from measured costs, and the partition that makes it shortest."""

import itertools
from collections.abc import Iterator
from functools import cache

from ...data_parallel.buckets import BUCKET_ELEMENTS
from ...data_parallel.optimizer import HEAD_START
from ..link import Link
from ..order import task_order
from ..plan import Plan, splits_backward, stages_per_rank
from ..tracing.timeline import Task, source
from .costs import Cost, Costs

FORMULA = (
    "In a pipeline, each rank runs its tasks in the schedule's order. A task starts when its rank is free and its "
    "input has arrived, and lasts the sum of its stage's measured costs. A transfer takes latency + bytes / link "
    "speed. step = the last task's end + what is left of the tied embedding's exchange + 2 latencies + the slowest "
    "update. In data parallelism, step = a rank's passes + what is left of the gradients' reduction + the update. A "
    "sharded optimizer divides that update among the ranks, and adds what is left of gathering the weights beside the "
    "rest of the update and the next forward pass. In bf16, up to four ranks each update a tied embedding whole, and "
    "exchange its looked-up rows last. A value counts as 2 bytes where the step sends it in bf16, and otherwise as 4."
)
MOVERS = 3  # a layer moves only from one of this many busiest ranks to one of as many idlest


def stage_costs(plan: Plan, costs: Costs) -> list[Cost]:
    stages = [costs.up_to(stop) + costs.up_to(start) * -1 for start, stop in map(plan.span, range(plan.stages))]
    stages[0] += costs.embedding
    stages[-1] += costs.output
    return stages


def step_seconds(plan: Plan, micro_batches: int, costs: Costs, link: Link) -> float:
    """By FORMULA."""
    stages, hop = stage_costs(plan, costs), link.seconds(costs.activation_bytes)
    backward = "inputs" if splits_backward(plan.schedule) else "backward"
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
                    start += hop * link.on_cores  # this rank's core copies one tensor for each that it is sent
                ends[task] = free[rank] = start + getattr(stages[stage], backward if kind == "backward" else kind)
        assert len(ends) > finished, "the schedule's order has a cycle"
    tied = 0.0
    if costs.tied_bytes and owners[-1] != 0:
        tied = link.exposed(link.seconds(costs.tied_bytes), stages[0].backward) + link.seconds(costs.tied_row_bytes)
    update = max(sum(stages[stage].update for stage in plan.stages_of(rank)) for rank in range(plan.ranks))
    return max(free) + tied + 2 * link.latency_s + update


def data_parallel_seconds(
    layers: int, ranks: int, passes: float, costs: Costs, link: Link, sharded: bool, bf16: bool = False
) -> float:
    """By FORMULA, where each rank takes `passes` micro-batches. The embedding's gradient is the last to be ready."""
    whole = costs.whole(layers)
    work = passes * (whole.forward + whole.backward) + 2 * link.latency_s
    if sharded:
        return work + _after_sharded_passes(layers, ranks, passes, costs, link)
    everything, last = (link.reduce_seconds((2 if bf16 else 4) * c.parameters, ranks) for c in (whole, costs.embedding))
    return work + max(link.exposed(everything, whole.backward), last) + whole.update


def _after_sharded_passes(layers: int, ranks: int, passes: float, costs: Costs, link: Link) -> float:
    """What is left of the reduction, the update, and what is left of gathering the weights."""
    whole, table, in_layers = costs.whole(layers), costs.table(ranks), layers * costs.layer.parameters
    head, buckets = whole.parameters - in_layers - costs.embedding.parameters, max(in_layers // BUCKET_ELEMENTS, 1)
    width = 2 if costs.in_bf16 else 4

    def one_way(size: float, messages: float = 1) -> float:
        """Of a reduce-scatter or an all-gather, which are each half of an all-reduce."""
        return messages * link.reduce_seconds(size / messages, ranks) / 2 if size else 0.0

    # No pass goes on beside the embedding's transfers, nor beside those of the bucket next to it.
    embedding = one_way(4 * (costs.embedding.parameters - table.parameters))
    last = (ranks - 1) * link.seconds(costs.tied_row_bytes / 2) if table.parameters else embedding
    gradients = one_way((width if passes == 1 else 4) * in_layers, buckets)
    reduction = one_way(4 * head) + 2 * one_way(2 * table.parameters) + gradients + last
    reduction = max(link.exposed(reduction, whole.backward), gradients / buckets + last)
    weights, beside = one_way(width * in_layers, buckets), layers * costs.layer.forward * (1 - 1 / buckets)
    shards = (whole.update - table.update) / ranks
    everything, first_bucket = embedding + weights + one_way(width * head), embedding + weights / buckets
    # The first weights are whole buckets, with any embedding. They alone travel while the others are updated.
    first = costs.embedding.parameters - table.parameters + in_layers / buckets
    later = table.update + shards * (1 - max(HEAD_START, first / (whole.parameters - table.parameters)))
    ahead = min(later, max(HEAD_START * everything, first_bucket))
    gathering = max(link.exposed(everything, ahead + beside), link.exposed(first_bucket, ahead))
    return reduction + shards + table.update + gathering


def _work(plan: Plan, costs: Costs) -> list[float]:
    """Each rank's seconds for one micro-batch."""
    work = [cost.forward + cost.backward for cost in stage_costs(plan, costs)]
    return [sum(work[stage] for stage in plan.stages_of(rank)) for rank in range(plan.ranks)]


def neighbours(plan: Plan, costs: Costs) -> Iterator[Plan]:
    """The plans in which a stage gives a layer, or half of one, to another. Only the last may end up with none."""
    ranks = sorted(range(plan.ranks), key=_work(plan, costs).__getitem__)
    givers, takers = ([n for rank in few for n in plan.stages_of(rank)] for few in (ranks[-MOVERS:], ranks[:MOVERS]))
    for giver, taker, amount in itertools.product(givers, takers, (1, 0.5) if costs.attention else (1,)):
        left = plan.partition[giver] - amount
        if giver != taker and (left > 0 or (left == 0 and giver == plan.stages - 1)):
            partition = list(plan.partition)
            partition[giver] = left
            partition[taker] += amount
            yield Plan(plan.schedule, tuple(partition))


def balance(plan: Plan, micro_batches: int, costs: Costs, link: Link) -> Plan:
    """Moves layers for as long as that shortens the step, so the result is never worse than `plan`."""

    @cache
    def seconds(plan: Plan) -> float:
        return step_seconds(plan, micro_batches, costs, link)

    # Where two ranks tie for slowest no single move helps, so the search also starts from a greedy fill.
    best = min(plan, filled(plan, costs), key=seconds)
    while seconds(moved := min(neighbours(best, costs), key=seconds, default=best)) < seconds(best):
        best = moved
    return best


def filled(plan: Plan, costs: Costs) -> Plan:
    """Each layer in turn goes to the lighter stage of the rank that has the least work so far."""
    partition = [1] * (plan.stages - 1) + [0]
    if sum(plan.partition) < sum(partition):
        return plan
    for _ in range(round(sum(plan.partition)) - sum(partition)):
        work = _work(Plan(plan.schedule, tuple(partition)), costs)
        partition[min(plan.stages_of(work.index(min(work))), key=partition.__getitem__)] += 1
    return Plan(plan.schedule, tuple(partition))
