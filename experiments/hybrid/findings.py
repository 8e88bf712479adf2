"""What the arms of an OpenCL experiment show together, beyond their speed-ups over the baseline."""

from collections.abc import Mapping
from typing import Any

from ...receipts import stats
from ...receipts.derive import derive, ranked
from ...receipts.schema import Receipt
from ...receipts.table import ratio_text


def add_gains_over_resident(receipt: Receipt, rungs: Mapping[str, str | None]) -> None:
    """`rungs` has the arms that use the device. Those above `resident` get their gain over it, if both are ranked."""
    usable = {arm.name for arm in derive(receipt).arms if ranked(arm)}
    arms = [arm for arm in receipt.arms if arm.name in usable and arm.name in rungs]
    resident = next((arm for arm in arms if rungs[arm.name] == "resident"), None)
    if resident is None:
        return
    gains = []
    for arm in arms:
        if rungs[arm.name] not in ("naive", "resident"):
            speedup = stats.rate(arm.samples) / stats.rate(resident.samples)
            low, high = stats.interval(arm, resident, receipt.baseline)
            arm.details["over_resident"] = {"speedup": speedup, "interval": [low, high]}
            gains.append(f"{arm.name} {ratio_text(speedup, [low, high])}")
    if gains:
        receipt.limits.append(
            f"A first port is easy to beat. Over {resident.name}, which keeps its data on the device: "
            f"{', '.join(gains)}."
        )


def warn_of_refusals(receipt: Receipt) -> None:
    """A hybrid that had to do without the device, or without sharing, says so where the table is printed."""
    for arm in receipt.arms:
        details: dict[str, Any] = arm.details
        for refusal in details.get("refused", []):
            receipt.warnings.append(f"{arm.name}: {details['verdict']}. A trial ran out of memory: {refusal}")
