"""Which way to use several devices, and where the rest of their ideal speed went."""

from collections.abc import Iterator
from dataclasses import dataclass

from .. import stats
from ..schema import Arm, Receipt
from .pipeline_details import DATA_PARALLEL, PipelineDetails, Scaling

ONE, REPLICAS, PIPELINE = "one device", "data parallelism", "a pipeline"
CLOSE = 1.1  # a projection cannot tell two ways apart that are within this ratio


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

    def __str__(self) -> str:
        within = f", {self.interval[0]:.2f} to {self.interval[1]:.2f}" if self.interval else ""
        return f"{self.gain:.2f}x ({self.arm.name + within if self.arm else 'projected'})"


def way_of(arm: Arm) -> str | None:
    facts = PipelineDetails.of(arm)
    return PIPELINE if facts.schedule else ONE if facts.engine == "single" else REPLICAS if facts.ranks else None


def _quickest(receipt: Receipt, way: str) -> Arm | None:
    arms = [arm for arm in receipt.ranked if way_of(arm) == way]
    return max(arms, key=lambda arm: arm.speedup or arm.rate or 0, default=None)


def advice(receipt: Receipt) -> list[str]:
    """The first sentence says what to do. There is none without one device to hold the others against."""
    if not (single := _quickest(receipt, ONE)):
        return _without_one_device(receipt)
    scaling, devices = PipelineDetails.of(single).projection, receipt.setting("pipeline", "ranks")
    ways = sorted(_ways(receipt, single, scaling, devices), key=lambda way: way.gain, reverse=True)
    if not ways:
        return []
    alone, best = Way(ONE, 1.0, single.peak_memory_bytes, single), ways[0]
    where = f"one {single.device or 'device'}" + " rank" * bool(PipelineDetails.of(single).threads)
    gives = f"against {single.name} on {where}, " + " and ".join(f"{way.name} gives {way}" for way in ways)
    if best.gain <= 1:
        choice = "Use one device"
    elif not _ahead(best, alone, receipt):
        choice = f"Stay with one device, as {devices} are not clearly faster"
    elif len(ways) > 1 and not _ahead(best, ways[1], receipt):
        choice = f"Use {devices} devices, either way"
    else:
        choice = f"Use {best.name} on {devices} devices"
    found = [f"{choice}: {gives}."]
    held = [
        f"{_gib(way.memory)} with {way.name}" + " (estimated)" * (not way.arm) for way in (alone, *ways) if way.memory
    ]
    found += [f"The fullest device holds {', '.join(held)}."] * bool(held)
    return found + list(_sizes(scaling))


def _ways(receipt: Receipt, single: Arm, scaling: Scaling | None, devices: object) -> Iterator[Way]:
    room = scaling.largest.device_bytes if scaling and scaling.largest else float("inf")
    rows = [row for row in scaling.rows if row.devices == devices] if scaling else []
    for name in (REPLICAS, PIPELINE):
        projected = [
            Way(name, row.speedup, max(row.memory_bytes, default=None))
            for row in rows
            if row.speedup and (row.schedule == DATA_PARALLEL) == (name == REPLICAS)
            if max(row.memory_bytes, default=0) <= room
        ]
        if arm := _quickest(receipt, name):
            gain = stats.ratio(arm, single, receipt)
            yield Way(name, gain.middle, arm.peak_memory_bytes, arm, tuple(gain.interval))
        elif projected:
            yield max(projected, key=lambda way: way.gain)


def _ahead(way: Way, other: Way, receipt: Receipt) -> bool:
    if way.arm and other.arm:
        return stats.ratio(way.arm, other.arm, receipt).low > 1
    return way.gain > CLOSE * other.gain


def _without_one_device(receipt: Receipt) -> list[str]:
    singles = [arm for arm in receipt.arms if receipt.setting("arm", arm.name, "engine") == "single"]
    if not singles or any(arm.status != "oom" for arm in singles):
        return []
    if not (found := [(way, arm) for way in (REPLICAS, PIPELINE) if (arm := _quickest(receipt, way))]):
        return []
    way, arm = max(found, key=lambda pair: pair[1].rate or 0)
    held = f", with {_gib(arm.peak_memory_bytes)} on the fullest" if arm.peak_memory_bytes else ""
    return [f"Use {way}: one device ran out of memory, and {arm.name} is the fastest on several{held}."]


def _sizes(scaling: Scaling | None) -> Iterator[str]:
    if scaling and (largest := scaling.largest):
        replicas, one, staged = map(_parameters, (largest.data_parallel, largest.single, largest.pipeline))
        only = f"From {replicas} to {staged} parameters only a pipeline fits"
        if largest.pipeline <= largest.data_parallel:
            only = f"Data parallelism fits up to {replicas} parameters, and a pipeline up to {staged}"
        yield (
            f"{only}; one device fits up to {one}. That is estimated for deeper models of this width, with "
            f"micro-batches of {largest.micro_batch}, on {largest.devices} devices of {_gib(largest.device_bytes)}."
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
