"""Builds a pipeline arm inside each of its workers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ...optim.native import support
from ...optim.native.options import Precision, StepOptions
from ...optim.native.step import TrainStep
from ...optim.pipeline.deepspeed_engine import DeepSpeedPipeline, import_deepspeed
from ...optim.pipeline.planning.costs import Stopwatch
from ...optim.pipeline.planning.tune import Layout
from ...optim.pipeline.stage import PLAIN, compiled_stage_options, tuned_stage_options
from ...optim.pipeline.staged import StagedTrainer
from ...optim.pipeline.torch_engine import TorchPipeline
from ...optim.race import wall_seconds
from ...optim.trainer import Trainer
from ..worker.job import Job, Subject
from ..worker.meters import meter_for
from .data_parallel import Shares, build_data_parallel, tuned
from .explain import explain, explain_shares
from .group import Group, RankMeter, take_seat
from .placement import Seat
from .projection import Projector
from .search import capacity, choose
from .settings import PipelineArm, PipelineConfig
from .watch import Watch, Watched

Facts = dict[str, Any]


def build(job: Job) -> Subject:
    job, seat = take_seat(job)
    config, arm = _settings(job)
    options = step_options(job)
    facts: Facts = {"engine": arm.engine, "micro_batch": options.micro_batch}
    if seat.cores:
        facts["threads"] = len(seat.cores)
    if arm.engine == "single":
        return _single(job, seat, options, facts)
    if arm.engine in ("deepspeed", "zero2"):
        import_deepspeed()
    watch = Watch(seat.rank, seat.folder, config.pipeline.stall_timeout_s, job.device)
    trainer: Trainer
    with watch.call():
        group = Group(job, seat, watch, config.pipeline.link_timeout_s)
        meter = RankMeter(job.device, group)
        if arm.data_parallel:
            trainer, features = build_data_parallel(job, options)
        else:
            engine = DeepSpeedPipeline if arm.engine == "deepspeed" else TorchPipeline
            sized = _stage_options(job)

            def make(layout: Layout, compiled: bool) -> StagedTrainer:
                own = compiled_stage_options(sized(layout.micro_batch)) if compiled else sized(layout.micro_batch)
                return engine(job.spec, job.weights, layout.plan, own, job.adamw, job.device)

            (plan, size), compiled, trials = choose(job, group, meter, sized, make)
            trainer = make(Layout(plan, size), compiled)
            options = trainer.options
            facts |= {"micro_batch": size} | ({"search": trials} if trials and not seat.shared else {})
            features = [f"schedule={plan.schedule}", f"partition={list(plan.partition)}".replace(" ", "")]
            features += options.features()
    facts |= {"backend": group.backend, "ranks": seat.ranks, "machines": seat.machines, "shared_device": seat.shared}
    if not seat.shared:
        facts["link"] = {"evidence": "measured", **vars(group.link)}

    def details() -> Facts:
        with watch.call():
            if seat.explains and isinstance(trainer, StagedTrainer):
                return facts | explain(job, trainer, group, meter)
            if seat.explains and isinstance(trainer, Shares):
                return facts | explain_shares(job, trainer, group)
        return facts

    return Subject(Watched(trainer, watch), options.precision, meter, features, details=details, gather=group.gather)


def step_options(job: Job) -> StepOptions:
    """Every arm has the same precision. Without `kernels`, all have the same model, loss and optimizer too."""
    config, arm = _settings(job)
    size = config.micro_batch_of(arm)
    precision: Precision
    if config.pipeline.precision == "auto":
        precision = "bf16" if job.device.type == "cuda" and support.default_precision(job.device) == "bf16" else "fp32"
    else:
        precision = config.pipeline.precision
    options = replace(PLAIN, precision=precision)
    if arm.kernels and arm.staged:  # a whole model's step tunes itself
        packed = config.workload.documents == "isolated"
        options = tuned_stage_options(job.spec, job.device, (size, config.workload.seq_len), precision, packed)
    graph = arm.graph if arm.staged and arm.graph is not None else options.graph
    return replace(options, micro_batch=size, graph=graph, checkpoint=bool(arm.checkpoint))


def _stage_options(job: Job) -> Callable[[int], StepOptions]:
    """Those of a stage with this arm's switches, for each size of micro-batch."""

    @cache
    def sized(size: int) -> StepOptions:
        return step_options(replace(job, arm=job.arm.model_copy(update={"engine": "torch", "micro_batch": size})))

    return sized


def _settings(job: Job) -> tuple[PipelineConfig, PipelineArm]:
    assert isinstance(job.config, PipelineConfig)
    return job.config, job.arm


def _single(job: Job, seat: Seat, options: StepOptions, facts: Facts) -> Subject:
    config, arm = _settings(job)
    if (options.micro_batch or 0) >= config.workload.batch_size:  # only a step of one pass keeps gradients in bf16
        options = replace(options, micro_batch=None)
    if arm.kernels:
        step = tuned(job, options)
    else:
        step = TrainStep.from_weights(job.spec, job.weights, options, job.adamw, job.device)
    meter = meter_for(job.device)
    if not (outlook := seat.outlook):
        features = step.options.features() + step.omissions()
        return Subject(step, options.precision, meter, features, details=lambda: facts)
    group = None
    call: Callable[[], AbstractContextManager[None]] = nullcontext
    if outlook.together:
        watch = Watch(seat.rank, seat.folder, config.pipeline.stall_timeout_s, job.device)
        with watch.call():
            group, call = Group(job, seat, watch, config.pipeline.link_timeout_s), watch.call
    batch, gather = job.batch(0), group.gather if group else lambda value: [value]

    def step_seconds() -> float:
        """On the first rank alone, as in the arm's own turns."""
        gather(None)
        return wall_seconds(partial(step.step, batch, 0.0), step.synchronize) if seat.rank == 0 else 0.0

    def projection() -> Facts:
        job.progress("timing each part of the model")
        parts = Stopwatch(job.spec, job.weights, _stage_options(job), batch, job.device, seat.ranks, gather)
        projector = Projector(config, outlook, parts, bool(arm.kernels), capacity(job, meter, seat.ranks))
        with call():
            return projector.project(group.link if group else None, step_seconds, step.options.compile)

    return Subject(step, options.precision, meter, details=projection)
