"""What 2, 4 or 8 devices would give, computed from stage times measured on one and from a stated link."""

import contextlib
from dataclasses import asdict
from typing import Any

from ...optim.errors import Unsupported
from ...optim.native.options import StepOptions
from ...optim.pipeline.link import Link
from ...optim.pipeline.plan import SCHEDULES, Plan, possible_plans
from ...optim.pipeline.planning.balance import FORMULA, balance, step_seconds
from ...optim.pipeline.planning.costs import Costs, measure_costs
from ..worker.job import Job
from .settings import PipelineConfig


def project(job: Job, config: PipelineConfig, options: StepOptions, device_name: str) -> dict[str, Any]:
    stated, size = config.pipeline.projection, config.shared_micro_batch
    link = Link(stated.link_gb_per_s * 1e9, stated.link_latency_us * 1e-6)
    count, tokens = config.workload.batch_size // size, config.workload.tokens_per_step
    costs = measure_costs(job.spec, job.weights, options, job.batch(0), job.device, config.pipeline.ranks)
    rows = []
    for devices in stated.devices:
        for plan, balanced in _plans(devices, job.spec.layers, count, costs, link):
            seconds = step_seconds(plan, count, costs, link)
            layout = {"devices": devices, "schedule": plan.schedule, "partition": list(plan.partition)}
            rows.append(layout | {"balanced": balanced, "step_seconds": seconds, "tokens_per_s": tokens / seconds})
    inputs = {"device": device_name, "link_bytes_per_s": link.bytes_per_s, "link_latency_s": link.latency_s}
    inputs |= {"micro_batches": count, "micro_batch": size, "tokens_per_step": tokens, "layers": job.spec.layers}
    return {"evidence": "projected", "formula": FORMULA, "inputs": inputs | asdict(costs), "rows": rows}


def _plans(devices: int, layers: int, count: int, costs: Costs, link: Link) -> list[tuple[Plan, bool]]:
    """Each schedule that can run with its even partition, and with the balanced one where that differs."""
    plans = []
    with contextlib.suppress(Unsupported):
        for even in possible_plans(SCHEDULES, devices, layers, count):
            plans.append((even, False))
            if even.schedule != "sequential" and (best := balance(even, count, costs, link)) != even:
                plans.append((best, True))
    return plans
