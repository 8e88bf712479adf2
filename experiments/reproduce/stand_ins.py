"""`gpu-receipts reproduce ID`: a published claim beside a measurement of our own, on a workload that stands in."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Group

from ...receipts.compare import stated_rate
from ...receipts.schema import Origin, Receipt
from ...receipts.stats import ratio
from ...receipts.table import grid, hardware, line, rate_text, ratio_text, show
from ...receipts.verify import ratio_of_rates, remarks, spelled
from ..config.errors import InputError
from ..families import compose
from ..harness.asking import probe
from ..harness.experiment import succeeded
from ..harness.progress import Progress
from ..machine import drivers

Measure = Callable[..., Receipt]
"""Runs a config and prints its receipt. It takes the options of `run_experiment`."""


@dataclass(frozen=True)
class StandIn:
    """Its configs are `stand-in-FAMILY` and, where the GPUs are lacking, `rehearsal-FAMILY`."""

    api: str
    gpu: str
    """Matches every name that a driver gives the published GPU."""
    arm: str
    baselines: tuple[str, ...]


STAND_INS = {
    "amd-opencl-hybrid": StandIn("OpenCL", "gfx1036|Radeon.* 610M|raphael_mendocino", "hybrid", ("naive",)),
    "omni-native-training": StandIn("CUDA", "RTX 4050 Laptop", "tuned", ("eager",)),
    # The publisher does not say which schedule the baseline had, so both likely ones are shown.
    "pipeline-1f1b": StandIn("CUDA", "RTX 5090$", "1f1b", ("sequential", "gpipe")),
}


def stand_in(claimed: Receipt, overrides: Sequence[str], measure: Measure) -> int:
    """A ratio that is not met is no failure: the workload is not the publisher's."""
    if any(word.lstrip("+~").startswith("experiment=") for word in overrides):
        raise InputError(f"{claimed.id} chooses its own experiment; use `gpu-receipts run` for another")
    plan, needed = STAND_INS[claimed.id], claimed.environment.devices[0].count
    on_cpu = {"device=cpu", "opencl.device=cpu"} & {*overrides}
    gpus = [] if on_cpu else probe(drivers.APIS[plan.api]).gpus
    rehearsal = len(gpus) < needed
    origin = Origin(id=claimed.id, digest=claimed.digest, relation="rehearsal" if rehearsal else "stand-in")
    # An integrated GPU often sits beside a larger one, which `opencl.device=gpu` would choose.
    names = [found[0] for gpu in gpus if plan.api == "OpenCL" and (found := re.search(plan.gpu, gpu.name))]
    chosen = [f"opencl.device={json.dumps(name)}" for name in names[:1]]
    config = compose([f"experiment={origin.relation}-{claimed.family}", *chosen, *overrides])
    if rehearsal:
        wanted = f"{needed} {plan.api} GPU{'s' * (needed > 1)}"
        Progress().say(f"The stand-in needs {wanted}. This is a smaller rehearsal on the CPU.")
    measured = measure(config, origin=origin)
    show("", side_by_side(claimed, measured))
    return 0 if succeeded(measured) else 1


def side_by_side(claimed: Receipt, measured: Receipt) -> Group:
    assert claimed.claim and measured.origin
    plan, claim, kind = STAND_INS[claimed.id], claimed.claim, measured.origin.relation
    target = claim.ratio if claim.of == "throughput" else ratio_of_rates(claimed) or 0.0
    arms = {arm.name: arm for arm in measured.ranked}
    ours, about = arms.get(plan.arm), "about " * claim.approximate

    def rates(*names: str) -> str:
        return ", ".join(f"{rate_text(arms[name].rate)} ({name})" for name in names if name in arms)

    ratios, verdicts = [], []
    for name in plan.baselines:
        if not ours or name not in arms:
            verdicts.append(f"Ratio: not measured, as {name if ours else plan.arm} did not run and pass.")
            continue
        middle, low, high = ratio(ours, arms[name], measured)
        ratios.append(f"{ratio_text(middle, low, high)} over {name}")
        outcome = "met" if low >= target else "not met" if high < target else "undecided, as it is inside the interval"
        verdicts.append(f"Ratio of {spelled(target)}, for {plan.arm} over {name} in this {kind}: {outcome}.")
    theirs, faster = (stated_rate(arm, claimed) for arm in claimed.arms)
    rows = [
        ["hardware", hardware(claimed), hardware(measured)],
        ["workload", "private", f"a {kind}"],
        ["baseline, tokens/s", theirs, rates(*plan.baselines)],
        ["optimized, tokens/s", faster, rates(plan.arm)],
        ["throughput ratio", f"{about}{ratio_text(target)}", ", ".join(ratios)],
    ]
    if claim.of != "throughput":
        gain = ours and ours.projection and ours.projection.speedup
        here = f"{ratio_text(gain)}, projected for {measured.token_budget:,} tokens" if gain else ""
        rows.append([f"{claim.of} ratio", f"{about}{claim.ratio:g}x, {claim.evidence}", here])
    used = {arm.device for arm in measured.arms}
    same = [d.count for d in measured.environment.devices if d.name in used and re.search(plan.gpu, d.name)]
    matches = max(same, default=0) == claimed.environment.devices[0].count
    return Group(
        line(f"{claimed.id}: the claim of {claim.publisher} beside a {kind}", "bold"),
        grid(["", "reported", "measured"], rows),
        line(""),
        line(f"Hardware: {'matches' if matches else 'does not match'}."),
        *map(line, verdicts),
        line(f"A {kind} neither confirms nor refutes the claim, whose model and code are private."),
        *(line(f"Caveat: {caveat}", "dim") for caveat in [*claimed.limits, *remarks(claimed)]),
    )
