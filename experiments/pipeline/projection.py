"""What 2, 4 or 8 devices would give, as a pipeline and with data parallelism, from the costs of the model's parts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from ...optim.errors import Unsupported
from ...optim.native.step import compiling
from ...optim.pipeline.link import Link
from ...optim.pipeline.plan import SCHEDULES, Plan, Schedule, possible_plans, splits_backward
from ...optim.pipeline.planning.balance import FORMULA, data_parallel_seconds
from ...optim.pipeline.planning.costs import Costs, Stopwatch, typical
from ...optim.pipeline.planning.memory import largest_models, replica_bytes
from ...optim.pipeline.planning.tune import Layout, Planner
from ...optim.pipeline.stage import compiled_stage_options
from ...receipts.families.pipeline_details import DATA_PARALLEL
from .placement import Outlook
from .settings import CONTENDERS, PipelineConfig, ProjectionSettings

ASSUMED = Link(12e9, 30e-6)  # PCIe 4.0 x16 without peer-to-peer
MOST_ROUNDS = 12
COMPILABLE = *(schedule for schedule in CONTENDERS if not splits_backward(schedule)), DATA_PARALLEL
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

    def project(self, measured: Link | None, step_seconds: Callable[[], float], compiled: bool) -> dict[str, Any]:
        """`step_seconds` times one more step of the one-device arm. If that is `compiled`, the ranks would be too."""
        config, outlook, devices = self.config, self.outlook, self.config.pipeline.projection.devices
        link, evidence = link_for(config.pipeline.projection, measured)
        sequences, shared = config.workload.batch_size, config.shared_micro_batch
        sizes = {*config.micro_batch_sizes, min(-(-sequences // min(devices)), outlook.micro_batch)}
        sizes |= {size for _, _, size in outlook.layouts}
        rows, costs, timings = self._timed(self.watch, sizes, link, step_seconds)
        inputs = {"link": evidence, "link_bytes_per_s": link.bytes_per_s, "link_latency_s": link.latency_s}
        inputs |= {"link_reduce_bytes_per_s": link.reduce_bytes_per_s, "layers": self.watch.spec.layers, **timings}
        inputs |= {"micro_batches": sequences // shared, "micro_batch": shared, "tokens_per_step": outlook.tokens}
        if compiled:
            watch = replace(self.watch, options=lambda n: compiled_stage_options(self.watch.options(n)), splits=False)
            sizes = {row["micro_batch"] for row in rows if row["schedule"] in COMPILABLE and row.get("balanced", True)}
            sizes |= {size for schedule, _, size in outlook.layouts if schedule in COMPILABLE and size in costs}
            with compiling(watch.options(shared)):
                again, _, inputs["compiled"] = self._timed(watch, sizes, link, step_seconds)
            rows = [row for row in rows if row["schedule"] != DATA_PARALLEL]
            rows += (row | {"compile": True} for row in again if row["schedule"] in COMPILABLE)
        largest = largest_models(self.capacity, ranks := self.watch.ranks, costs[size := min(costs)], self.sharded)
        largest |= {"devices": ranks, "device_bytes": self.capacity, "micro_batch": size}
        return {"evidence": "projected", "formula": FORMULA, "inputs": inputs, "rows": rows, "largest": largest}

    def _timed(
        self, watch: Stopwatch, sizes: set[int], link: Link, step_seconds: Callable[[], float]
    ) -> tuple[list[Row], dict[int, Costs], dict[str, Any]]:
        """The rows that these parts give, their costs, and what the receipt keeps of the timing.

        The machine may be quicker or slower now than it was during the arm's turns. Its step takes turns with the
        parts, and its time now against its time then converts theirs.
        """
        config, outlook = self.config, self.outlook
        rounds, steps = min(config.protocol.passes * config.protocol.rounds, MOST_ROUNDS), []
        costs = watch.costs(sorted(sizes), rounds, lambda: steps.append(step_seconds()))
        slowness = outlook.step_seconds / typical(watch.gather(steps)[0])
        planner = Planner(config.workload.batch_size, costs, link, self.capacity)
        rows = [row for count in config.pipeline.projection.devices for row in self._rows(planner, count)]
        for row in rows:
            row["step_seconds"] *= slowness
            row["tokens_per_s"] = outlook.tokens / row["step_seconds"]
        return rows, costs, {"slowness": slowness, "costs": {str(size): asdict(one) for size, one in costs.items()}}

    def _rows(self, planner: Planner, devices: int) -> Iterator[Row]:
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
            yield row | {"step_seconds": planner.seconds(layout)}
        replicas = {size: self._replicas(planner, devices, size) for size in planner.costs}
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

    def _replicas(self, planner: Planner, devices: int, size: int) -> Row:
        layers, costs = self.watch.spec.layers, planner.costs[size]
        passes = -(-planner.sequences // (devices * size))
        held = replica_bytes(layers, costs, devices if self.sharded else 1)
        row = {"devices": devices, "schedule": DATA_PARALLEL, "micro_batch": size, "memory_bytes": [held] * devices}
        bf16 = self.watch.options(size).low_precision
        seconds = data_parallel_seconds(layers, devices, passes, costs, planner.link, self.sharded, bf16)
        return row | {"step_seconds": seconds}
