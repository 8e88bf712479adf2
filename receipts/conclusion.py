"""A measurement in a plain sentence or two: what is fastest, by how much, and whether the training is unchanged."""

from collections.abc import Sequence

from . import ranking, stats
from .convergence import words
from .families import family_of
from .schema import Arm, Receipt
from .table import RATES, fastest_peer, rate_text


def conclusion(receipt: Receipt) -> str:
    if receipt.evidence != "measured":
        claim = receipt.claim and f"{receipt.claim.publisher} claims {receipt.claim.statement}, and "
        return f"{receipt.id}: {claim or ''}the figures are {receipt.evidence}, not measured here."
    if not receipt.complete:
        return f"{receipt.family}: the run stopped before its end, so it has no conclusion."
    if receipt.study:
        return f"{receipt.family}: {words.conclusion(receipt, receipt.study)}{_against_peers(receipt)}"
    refused = [arm.name for arm in receipt.arms if arm.status == "parity_failed"]
    changed = f"; {', '.join(refused)} did not pass the parity check" * bool(refused)
    if len(receipt.ranked) < 2 and (large := [arm.name for arm in receipt.arms if arm.status == "oom"]):
        changed += f"; {', '.join(large)} ran out of memory"
    advice = "".join(f"{first[0].lower()}{first[1:]} Arm by arm, " for first in family_of(receipt).advice(receipt)[:1])
    return f"{receipt.family}: {advice}{_fastest(receipt)}{changed}.{_against_peers(receipt)}"


def of_sweep(jobs: Sequence[Receipt]) -> str:
    rankings = [one for one in ranking.rank(jobs) if one.entries]
    opening = f"{jobs[0].family}, a sweep of {len(jobs):,} job{'s' * (len(jobs) > 1)}"
    if len(rankings) != 1:
        return f"{opening}: they train {len(rankings)} different workloads, and each has a ranking of its own."
    return f"{opening}. {rankings[0].outcome()}"


def of_report(receipts: Sequence[Receipt]) -> list[str]:
    """A sentence on the newest finished measurement or sweep of each family."""
    runs: dict[str, list[Receipt]] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.created, reverse=True):
        if receipt.evidence == "measured" and receipt.complete:
            runs.setdefault(receipt.sweep.id if receipt.sweep else receipt.id, []).append(receipt)
    newest = {jobs[0].family: jobs for jobs in reversed(runs.values())}
    found = [of_sweep(jobs) if len(jobs) > 1 else conclusion(jobs[0]) for jobs in newest.values()]
    if older := len(runs) - len(newest):
        found.append(f"The report also holds {older:,} earlier run{'s' * (older > 1)}.")
    if found or len(receipts) == 1:
        return found or [conclusion(receipts[0])]
    return ["There is no finished measurement here, only published claims or runs that stopped early."]


def _fastest(receipt: Receipt) -> str:
    if not (arms := sorted(receipt.ranked, key=lambda arm: arm.speedup or arm.pace, reverse=True)):
        if checked := [arm.name for arm in receipt.arms if arm.untimed and arm.status == "ok" and arm.parity.passed]:
            return f"the training is unchanged in {', '.join(checked)}; their ranks shared a device, so none was timed"
        return "no arm was both checked and timed, so none is the fastest here"
    best, baseline = arms[0], receipt.baseline
    if len(arms) == 1:
        rate = f"{rate_text(best.rate)} {RATES[receipt.unit]}"
        parity = f", {_parity(best, receipt)}" * (best is not baseline or not receipt.gate)
        return f"only {best.name} has a result here, {rate}{parity}"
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


def _against_peers(receipt: Receipt) -> str:
    """A baseline is plain on purpose, so the gain over it flatters. The gain over a peer does not."""
    arms = sorted(receipt.ranked, key=lambda arm: arm.speedup or arm.pace, reverse=True)
    peer = fastest_peer(receipt)
    if not peer or arms[0].role != "candidate" or not (receipt.baseline and receipt.baseline.ranked):
        return ""
    gain = stats.ratio(arms[0], peer, receipt)
    return f" That is {gain.middle:.2f} times the fastest peer, {peer.name} ({gain.low:.2f} to {gain.high:.2f})."


def _parity(arm: Arm, receipt: Receipt) -> str:
    if arm.unchecked:
        return f"but {arm.name} gave no evidence that its result is unchanged"
    if receipt.lacks_control(arm):
        return "but its control did not run, so only a gross change in the training would have shown"
    if precision := arm.parity.precision:
        return f"and the training is unchanged but for {precision} rounding"
    return "and the output agrees with the baseline's"
