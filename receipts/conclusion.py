"""A measurement in one plain sentence: what is fastest, by how much, and whether the training is unchanged."""

from collections.abc import Iterable

from . import stats
from .schema import Arm, Receipt
from .table import RATES, rate_text


def conclusion(receipt: Receipt) -> str:
    refused = [arm.name for arm in receipt.arms if arm.status == "parity_failed"]
    changed = f"; {', '.join(refused)} did not pass the parity check" * bool(refused)
    return f"{receipt.family}: {_fastest(receipt)}{changed}."


def of_each_family(receipts: Iterable[Receipt]) -> list[str]:
    """For the newest finished measurement of each."""
    finished = (receipt for receipt in receipts if receipt.evidence == "measured" and receipt.complete)
    newest = {receipt.family: receipt for receipt in sorted(finished, key=lambda receipt: receipt.created)}
    return list(map(conclusion, newest.values()))


def _fastest(receipt: Receipt) -> str:
    if not (arms := sorted(receipt.ranked, key=lambda arm: arm.speedup or arm.rate or 0, reverse=True)):
        return "no arm was both checked and timed, so none is the fastest here"
    best, baseline = arms[0], receipt.baseline
    if len(arms) == 1:
        rate = f"{rate_text(best.rate)} {RATES[receipt.unit]}"
        return f"only {best.name} has a result here, {rate}, {_parity(best, receipt)}"
    against = baseline if baseline and baseline.ranked and baseline is not best else arms[1]
    gain = stats.ratio(best, against, receipt)
    amount = f"{gain.middle:.2f} times the speed of {against.name} ({gain.low:.2f} to {gain.high:.2f})"
    verdict = gain.verdict(stats.resolution(receipt))
    if verdict == "inconclusive":
        return f"the run was too noisy to say what is fastest here; {best.name} had {amount}, {_parity(best, receipt)}"
    if verdict != "faster":
        shown = against if best is baseline else best
        return f"{best.name} and {against.name} are equally fast here, {_parity(shown, receipt)}"
    level = arms[1] is not against and stats.ratio(best, arms[1], receipt).low <= 1
    close = f", with {arms[1].name} too close to tell apart" * level
    return f"{best.name} is the fastest here, at {amount}{close}, {_parity(best, receipt)}"


def _parity(arm: Arm, receipt: Receipt) -> str:
    if arm.unchecked:
        return f"but {arm.name} gave no evidence that its result is unchanged"
    if receipt.lacks_control(arm):
        return "but its control did not run, so only a gross change in the training would have shown"
    if precision := arm.parity.precision:
        return f"and the training is unchanged but for {precision} rounding"
    return "and the output agrees with the baseline's"
