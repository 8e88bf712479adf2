"""Which way to use several devices, and where the rest of their ideal speed went."""

from collections.abc import Iterator
from dataclasses import dataclass

from .. import stats
from ..schema import Arm, Receipt
from .pipeline_details import DATA_PARALLEL, PipelineDetails, Scaling, compiled

ONE, REPLICAS, PIPELINE = "one device", "data parallelism", "a pipeline"
CLOSE = 1.1  # a projection cannot tell two ways apart that are within this ratio
NO_OVERLAP = "sequential"  # a rung of the ablation, which nobody would train with
OUT_OF_MEMORY = "ran out of memory"
FAILURES = {"oom": OUT_OF_MEMORY, "failed": "failed", "parity_failed": "failed parity"}


@dataclass(frozen=True)
class Way:
    """The quickest arm of one way to train, or failing that the quickest projected row."""

    name: str
    gain: float
    """Over one device."""
    memory: int | None
    """On its fullest device."""
    arm: Arm | None = None
    interval: tuple[float, ...] = ()
    plainer: bool = False
    """Its arm lacks the optimizations that one device has."""

    def __str__(self) -> str:
        within = f", {self.interval[0]:.2f} to {self.interval[1]:.2f}" if self.interval else ""
        within += ", less optimized" * self.plainer
        return f"{self.gain:.2f}x ({self.arm.name + within if self.arm else 'projected'})"


def way_of(arm: Arm) -> str | None:
    facts = PipelineDetails.of(arm)
    return PIPELINE if facts.schedule else ONE if facts.engine == "single" else REPLICAS if facts.ranks else None


def _arms(receipt: Receipt, way: str) -> list[Arm]:
    """The ranked ones, from the quickest down."""
    arms = [arm for arm in receipt.ranked if way_of(arm) == way]
    return sorted(arms, key=lambda arm: arm.speedup or arm.rate or 0, reverse=True)


def _overlaps(arm: Arm) -> bool:
    return PipelineDetails.of(arm).schedule != NO_OVERLAP


def _tuning(arm: Arm, receipt: Receipt) -> int:
    """Plain, compiled, or with the kernels. What that gains is not a second device's doing."""
    return 2 if receipt.setting("arm", arm.name, "kernels") else int(compiled(arm))


def _failures(receipt: Receipt, *ways: str) -> dict[str, str]:
    """What became of each arm that was tried in vain. Such an arm has no details, so its settings give its way."""
    found = {}
    for arm in receipt.arms:
        engine = receipt.setting("arm", arm.name, "engine") or "torch"
        way = PIPELINE if engine in ("torch", "deepspeed") else ONE if engine == "single" else REPLICAS
        if way in ways and (failure := FAILURES.get("oom" if arm.spilled else arm.status)):
            found[arm.name] = failure
    return found


def _failures_text(receipt: Receipt, *ways: str) -> str:
    failures = _failures(receipt, *ways)
    names = {what: [name for name in failures if failures[name] == what] for what in failures.values()}
    return "".join(f"; {', '.join(names[what])} {what}" for what in names)


def advice(receipt: Receipt) -> list[str]:
    """The first sentence says what to do. There is none without one device to hold the others against."""
    if not (singles := _arms(receipt, ONE)):
        return _without_one_device(receipt)
    single, tuning = singles[0], max(_tuning(arm, receipt) for arm in singles)
    facts, devices = PipelineDetails.of(single), receipt.setting("pipeline", "ranks")
    ways = sorted(_ways(receipt, single, tuning), key=lambda way: way.gain, reverse=True)
    failures = _failures_text(receipt, ONE, REPLICAS, PIPELINE)
    unlike = ", ".join(arm.name for arm in receipt.ranked if way_of(arm) and _tuning(arm, receipt) > tuning)
    if not ways:
        if unlike:
            return [f"Run single-tuned for advice, as no arm on one device was as optimized as {unlike}{failures}."]
        tried = bool(_failures(receipt, REPLICAS, PIPELINE))
        return [f"Stay with one device, as no way to use {devices} has a result{failures}."] * tried
    alone, best = Way(ONE, 1.0, single.peak_memory_bytes, single), ways[0]
    where = f"one {single.device or 'device'}" + " rank" * bool(facts.threads)
    gives = f"against {single.name} on {where}, " + " and ".join(f"{way.name} gives {way}" for way in ways)
    if best.gain <= 1:
        choice = "Use one device"
    elif not _ahead(best, alone, receipt):
        choice = f"Stay with one device, as {devices} are not clearly faster"
    elif len(ways) > 1 and not _ahead(best, ways[1], receipt):
        choice = f"Use {devices} devices, either way"
    else:
        choice = f"Use {best.name} on {devices} devices"
    found = [f"{choice}: {gives}{failures}."]
    # On a CPU a peak is the whole process's, with its libraries, and an estimate is of tensors alone.
    comparable = [way for way in (alone, *ways) if way.memory and (way.arm or not facts.threads)]
    held = [f"{_gib(way.memory or 0)} with {way.name}" + " (estimated)" * (not way.arm) for way in comparable]
    found += [f"The fullest device holds {', '.join(held)}."] * bool(held)
    found += _sizes(facts.projection, bool(receipt.setting("arm", single.name, "checkpoint")))
    return found + [f"That leaves out {unlike}, as no arm on one device was as optimized."] * bool(unlike)


def _ways(receipt: Receipt, single: Arm, tuning: int) -> Iterator[Way]:
    """Measured, where an arm has one device's `tuning`. Otherwise projected, or at least what a plainer arm gives."""
    scaling, devices = PipelineDetails.of(single).projection, receipt.setting("pipeline", "ranks")
    room = scaling.largest.device_bytes if scaling and scaling.largest else float("inf")
    rows = [row for row in scaling.rows if row.devices == devices and row.schedule != NO_OVERLAP] if scaling else []
    for name in (REPLICAS, PIPELINE):
        arms = [arm for arm in _arms(receipt, name) if _overlaps(arm) and _tuning(arm, receipt) <= tuning]
        found = []
        for arm in arms[:1]:
            gain, plainer = stats.ratio(arm, single, receipt), _tuning(arm, receipt) < _tuning(single, receipt)
            found.append(Way(name, gain.middle, arm.peak_memory_bytes, arm, tuple(gain.interval), plainer))
        measured = any(_tuning(arm, receipt) >= _tuning(single, receipt) for arm in arms)
        if not measured and not _failures(receipt, name):  # a projection knows nothing of what went wrong
            found += [
                Way(name, row.speedup, max(row.memory_bytes, default=None))
                for row in rows
                if row.speedup and (row.schedule == DATA_PARALLEL) == (name == REPLICAS)
                if max(row.memory_bytes, default=0) <= room
            ]
        if found:
            yield max(found, key=lambda way: way.gain)


def _ahead(way: Way, other: Way, receipt: Receipt) -> bool:
    if way.arm and other.arm:
        return stats.ratio(way.arm, other.arm, receipt).low > 1
    return way.gain > CLOSE * other.gain


def _without_one_device(receipt: Receipt) -> list[str]:
    found = [(way, arm) for way in (REPLICAS, PIPELINE) for arm in _arms(receipt, way)]
    if not found or {*_failures(receipt, ONE).values()} != {OUT_OF_MEMORY}:
        return []
    way, arm = max(found, key=lambda pair: (_overlaps(pair[1]), pair[1].rate or 0))
    held = f", with {_gib(arm.peak_memory_bytes)} on the fullest" if arm.peak_memory_bytes else ""
    which = f"{arm.name} {'is the fastest' if _overlaps(arm) else 'fits'} on several{held}"
    return [f"Use {way}: one device ran out of memory, and {which}{_failures_text(receipt, REPLICAS, PIPELINE)}."]


def _sizes(scaling: Scaling | None, recomputes: bool) -> Iterator[str]:
    if scaling and (largest := scaling.largest):
        replicas, one, staged = map(_parameters, (largest.data_parallel, largest.single, largest.pipeline))
        only = f"From {replicas} to {staged} parameters only a pipeline fits"
        if largest.pipeline <= largest.data_parallel:
            only = f"Data parallelism fits up to {replicas} parameters, and a pipeline up to {staged}"
        yield (
            f"{only}; one device fits up to {one}. That is estimated for deeper models of this width, with "
            f"micro-batches of {largest.micro_batch}, on {largest.devices} devices of {_gib(largest.device_bytes)}, "
            f"and without {'' if recomputes else 'recomputation, '}offloading or sharded weights, which fit more."
        )


def _parameters(count: int) -> str:
    return f"{count / 1e9:,.1f} billion" if count >= 1e9 else f"{count / 1e6:,.0f} million"


def _gib(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def losses(arm: Arm, receipt: Receipt) -> dict[str, float]:
    """The shares of all ranks' time in the traced step that did not go into speed, by cause.

    The waits are those of the busiest rank, since the others' would end if it had less to do. Slower work is what the
    ranks' busy time exceeds one device's step by, and needs a one-device arm with the same kernels.
    """
    facts = PipelineDetails.of(arm)
    if not (timeline := facts.timeline) or not timeline.events:
        return {}
    busy: dict[int, float] = {}
    waits: dict[int, float] = {}
    for rank, kind, _, _, start, end in timeline.events:
        share = (end - start) / timeline.seconds
        busy[rank] = busy.get(rank, 0.0) + share * (kind != "transfer")
        waits[rank] = waits.get(rank, 0.0) + share * (kind == "transfer")
    busiest, mean = max(busy, key=busy.__getitem__), sum(busy.values()) / len(busy)
    found = {"filling and draining" if facts.schedule else "waiting": 1 - busy[busiest] - waits[busiest]}
    found |= {"uneven ranks": busy[busiest] - mean, "transfers": waits[busiest]}
    if arm.ranked and (single := _alike(arm, receipt)):
        found["slower work"] = mean - stats.ratio(arm, single, receipt).middle / len(busy)
    return found


def _alike(arm: Arm, receipt: Receipt) -> Arm | None:
    def switches(arm: Arm) -> list[bool]:
        return [bool(receipt.setting("arm", arm.name, key)) for key in ("kernels", "checkpoint")]

    return next((one for one in receipt.ranked if way_of(one) == ONE and switches(one) == switches(arm)), None)


def losses_text(arm: Arm, receipt: Receipt) -> str:
    found = sorted(losses(arm, receipt).items(), key=lambda cause: cause[1], reverse=True)
    causes = [f"{share:.0%} to {cause}" for cause, share in found if share >= 0.005]
    quicker = [f"; quicker work wins {-share:.0%} back" for _, share in found if share <= -0.005]
    return f"of the ideal it loses {', '.join(causes)}{''.join(quicker)}" if causes else ""
