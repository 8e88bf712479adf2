"""What 2, 4 or 8 devices would give, as a pipeline and with data parallelism, from the costs of the model's parts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...optim.errors import Unsupported
from ...optim.pipeline.link import Link
from ...optim.pipeline.plan import SCHEDULES, Plan, Schedule, possible_plans
from ...optim.pipeline.planning.balance import FORMULA, data_parallel_seconds
from ...optim.pipeline.planning.costs import Stopwatch, typical
from ...optim.pipeline.planning.memory import largest_models, replica_bytes
from ...optim.pipeline.planning.tune import Layout, Planner
from ...receipts.families.pipeline_details import DATA_PARALLEL
from .placement import Outlook
from .settings import CONTENDERS, PipelineConfig, ProjectionSettings

ASSUMED = Link(12e9, 30e-6)  # PCIe 4.0 x16 without peer-to-peer
MOST_ROUNDS = 12
Row = dict[str, Any]


def link_for(stated: ProjectionSettings, measured: Link | None) -> tuple[Link, str]:
    """The link, and how it is known."""
    latency = (measured or ASSUMED).latency_s if stated.link_latency_us is None else stated.link_latency_us * 1e-6
    if stated.link_gb_per_s:
        return Link(stated.link_gb_per_s * 1e9, latency), "stated"
    return replace(measured or ASSUMED, latency_s=latency), "measured" if measured else "assumed"


@dataclass(frozen=True)
class Projector:
    config: PipelineConfig
    outlook: Outlook
    watch: Stopwatch
    sharded: bool
    """Whether data parallelism shards the optimizer's state, as the tuned step does."""
    capacity: int
    """A device's bytes."""

    def project(self, measured: Link | None, step_seconds: Callable[[bool], float], compiled: bool) -> dict[str, Any]:
        """`step_seconds` times one more step of the one-device arm, on all ranks at once or on the first.

        The machine may be quicker or slower now than it was during the arm's turns. That step takes turns with the
        parts, and its time now against its time then converts theirs.

        The parts are never `compiled`. Where that step is, its time on all ranks against the sum of its parts converts
        their passes, for data parallelism and for the schedules that can take compiled blocks.
        """
        config, outlook, devices = self.config, self.outlook, self.config.pipeline.projection.devices
        link, evidence = link_for(config.pipeline.projection, measured)
        sequences, shared = config.workload.batch_size, config.shared_micro_batch
        sizes = {*config.micro_batch_sizes, min(-(-sequences // min(devices)), outlook.micro_batch)}
        sizes |= {size for _, _, size in outlook.layouts}
        rounds, steps = min(config.protocol.passes * config.protocol.rounds, MOST_ROUNDS), []
        costs = self.watch.costs(
            sorted(sizes), rounds, lambda: steps.append((step_seconds(False), compiled and step_seconds(True)))
        )
        of_ranks, share = self.watch.gather(steps), 1.0
        slowness = outlook.step_seconds / typical([alone for alone, _ in of_ranks[0]])
        if compiled:
            whole = costs[size := max(one for one in costs if one <= outlook.micro_batch)].whole(self.watch.spec.layers)
            slowest = typical([max(together for _, together in turn) for turn in zip(*of_ranks, strict=True)])
            share = (slowest - whole.update) / (sequences / size * (whole.forward + whole.backward))
        planner = Planner(sequences, costs, link, self.capacity)
        rows = [row for count in devices for row in self._rows(planner, count, share)]
        for row in rows:
            row["step_seconds"] *= slowness
            row["tokens_per_s"] = outlook.tokens / row["step_seconds"]
        inputs = {"link": evidence, "link_bytes_per_s": link.bytes_per_s, "link_latency_s": link.latency_s}
        inputs |= {"link_reduce_bytes_per_s": link.reduce_bytes_per_s, "slowness": slowness, "compiled_share": share}
        inputs |= {"micro_batches": sequences // shared, "micro_batch": shared, "tokens_per_step": outlook.tokens}
        inputs |= {"layers": self.watch.spec.layers, "costs": {str(size): asdict(one) for size, one in costs.items()}}
        largest = largest_models(self.capacity, ranks := self.watch.ranks, costs[size := min(costs)], self.sharded)
        largest |= {"devices": ranks, "device_bytes": self.capacity, "micro_batch": size}
        return {"evidence": "projected", "formula": FORMULA, "inputs": inputs, "rows": rows, "largest": largest}

    def _rows(self, planner: Planner, devices: int, share: float) -> Iterator[Row]:
        """Each schedule as the plain arms run it and at its best, data parallelism at its best, and whatever ran."""
        ran = self.outlook.layouts if devices == self.config.pipeline.ranks else []
        layouts = dict.fromkeys(self._even(SCHEDULES, devices, [self.config.shared_micro_batch], planner), False)
        if contenders := self._even(CONTENDERS, devices, self.config.micro_batch_sizes, planner):
            best = {layout.plan.schedule: layout for layout in reversed(planner.balanced(contenders))}
            layouts |= {layout: True for layout in best.values() if layout not in layouts}
        for schedule, partition, size in ran:
            if schedule != DATA_PARALLEL and size in planner.costs:
                layouts.setdefault(Layout(Plan(schedule, tuple(partition)), size), False)
        for layout, balanced in layouts.items():
            row: Row = {"devices": devices, "schedule": layout.plan.schedule, "partition": list(layout.plan.partition)}
            row |= {"micro_batch": layout.micro_batch, "balanced": balanced, "memory_bytes": planner.memory(layout)}
            yield row | {"step_seconds": (seconds := planner.seconds(layout))}
            if share != 1 and layout.plan.schedule in ("1f1b", "interleaved"):
                yield row | {"step_seconds": seconds * share, "compile": True}
        replicas = {size: self._replicas(planner, devices, size, share) for size in planner.costs}
        fitting = [size for size, row in replicas.items() if row["memory_bytes"][0] <= self.capacity]
        quickest = min(fitting, key=lambda size: replicas[size]["step_seconds"], default=min(replicas))
        wanted = {quickest, *(size for schedule, _, size in ran if schedule == DATA_PARALLEL)}
        yield from (row for size, row in replicas.items() if size in wanted)

    def _even(self, schedules: tuple[Schedule, ...], devices: int, sizes: list[int], planner: Planner) -> list[Layout]:
        found: list[Layout] = []
        for size in (size for size in sizes if size in planner.costs):
            with contextlib.suppress(Unsupported):
                plans = possible_plans(schedules, devices, self.watch.spec.layers, planner.sequences // size)
                found += (Layout(plan, size) for plan in plans)
        return found

    def _replicas(self, planner: Planner, devices: int, size: int, share: float) -> Row:
        """`share` is what the passes take of their parts' time."""
        layers, costs = self.watch.spec.layers, planner.costs[size]
        passes = -(-planner.sequences // (devices * size))
        held = replica_bytes(layers, costs, devices if self.sharded else 1)
        row = {"devices": devices, "schedule": DATA_PARALLEL, "micro_batch": size, "memory_bytes": [held] * devices}
        bf16 = self.watch.options(size).low_precision
        seconds = data_parallel_seconds(layers, devices, passes, costs, planner.link, self.sharded, bf16)
        whole = costs.whole(layers)
        return row | {"step_seconds": seconds - (1 - share) * passes * (whole.forward + whole.backward)}
