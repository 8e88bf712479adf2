"""The figures of a time-to-loss receipt, from its trials."""

import math
import statistics
from collections import defaultdict

from .. import stats
from ..schema import Arm, Receipt, Sample
from ..stats import seeds
from ..stats.format_2 import BETWEEN_PROCESSES
from ..trials import Convergence, Reach, Study, Trial
from .plan import Plan

RAN = ("ok", "diverged", "not_reached")


def trials_of(arm: Arm | None) -> list[Trial]:
    return arm.convergence.trials if arm and arm.convergence else []


def samples(arm: Arm) -> list[Sample]:
    """One for each turn. A turn is long enough to hold an optimizer's rare slow steps, which a median would miss."""
    turns = defaultdict(list)
    for share in (share for trial in trials_of(arm) for share in trial.shares):
        turns[share.turn].append(share)
    return [
        Sample.model_construct(  # a stranger's sums may be out of bounds, and then match no stored sample
            tokens=sum(one.tokens for one in shares), seconds=math.fsum(one.seconds for one in shares), turn=turn
        )
        for turn, shares in turns.items()
    ]


def targets(study: Study, baseline: Arm | None) -> list[float | None]:
    """A baseline that ends no lower than it began sets none, since every arm would be there before its first step."""
    if study.target_loss:
        return [study.target_loss] * len(study.seeds)
    whole = [trial for trial in trials_of(baseline) if trial.steps == study.steps]
    learnt = {trial.seed: trial.loss for trial in whole if trial.loss < (trial.losses[0] or 0.0)}
    return [learnt.get(seed) for seed in study.seeds]


def aimless(study: Study, baseline: Arm | None) -> bool:
    """Whether the baseline has ended and left a seed with no target, so that no further trial can give a result."""
    if baseline is None or None not in (aims := targets(study, baseline)):
        return False
    return baseline.status != "ok" or Plan(study, trials_of(baseline), aims).due() is None


def derive(receipt: Receipt, study: Study) -> None:
    """Fills in a receipt whose arms are copies, with their speed-ups cleared."""
    receipt.study = study = study.model_copy(update={"targets": targets(study, receipt.baseline)})
    timed = [arm for arm in (receipt.baseline, *receipt.arms) if arm and arm.samples]
    timed.sort(key=lambda arm: arm.status not in RAN)
    for arm in receipt.arms:
        # Every rate is taken against the first arm's in the same turns, so the times agree with the speed-ups.
        rate = stats.rate(timed[0].samples) * stats.throughput(arm, timed[0], receipt).middle if arm.samples else 0.0
        _on_its_own(arm, Plan(study, trials_of(arm), study.targets), rate)
    if not (baseline := receipt.baseline):
        return
    for arm in receipt.arms:
        assert arm.convergence and baseline.convergence
        found, theirs = arm.convergence, baseline.convergence
        if arm is not baseline and found.loss is not None and theirs.loss is not None:
            gaps = [a - b for a, b in zip(_losses(arm, study), _losses(baseline, study), strict=True)]
            found.loss_gap = gap = statistics.fmean(gaps)
            found.loss_gap_interval = [gap - seeds.reach(gaps), gap + seeds.reach(gaps)] if len(gaps) > 1 else None
        if arm.ranked and baseline.ranked:
            assert found.tokens and theirs.tokens
            ratio = stats.Ratio(1.0, 1.0, 1.0) if arm is baseline else stats.ratio(arm, baseline, receipt)
            arm.speedup, arm.speedup_interval = ratio.middle, ratio.interval
            arm.verdict = "baseline" if arm is baseline else stats.verdict(ratio, receipt)
            found.token_saving = theirs.tokens / found.tokens
            found.throughput_gain = ratio.middle / found.token_saving


def _on_its_own(arm: Arm, plan: Plan, rate: float) -> None:
    study = plan.study
    arm.convergence = found = Convergence(trials=trials_of(arm), lr=plan.lr)
    found.search_seconds = math.fsum(trial.seconds[-1] for trial in plan.search.values())
    found.reached = [_reach(plan, seed, rate) for seed in study.seeds]
    losses = _losses(arm, study)
    if len(losses) == len(study.seeds) and math.isfinite(sum(losses)):
        found.loss = statistics.fmean(losses)
    if arm.status not in RAN:
        return
    arm.status, reason = "ok", None
    if (finished := plan.due() is None) and all(found.reached):
        times = [math.log(reach.seconds) for reach in found.reached if reach]
        middle, width = statistics.fmean(times), math.hypot(seeds.reach_of_logs(times), BETWEEN_PROCESSES)
        found.seconds, found.seconds_interval = (
            math.exp(middle),
            stats.Ratio.reaching(math.exp(middle), width, width).interval,
        )
        found.tokens = statistics.geometric_mean(reach.tokens for reach in found.reached if reach)
    elif finished and plan.lr is None:
        arm.status, reason = "diverged", f"it diverged at every learning rate down to {min(plan.search):.3g}"
    elif finished and (count := losses.count(math.inf)):
        arm.status = "diverged"
        reason = f"it diverged in {count} of the seeds, at the best rate of its search, {plan.lr:.3g}"
    elif finished and study.target is not None:
        missed = [seed for seed, reach in zip(study.seeds, found.reached, strict=True) if not reach]
        best = statistics.fmean(min(run.loss for run in plan.runs[seed].values()) for seed in missed)
        wanted = statistics.fmean(plan.targets[seed] or 0.0 for seed in missed)
        arm.status = "not_reached"
        reason = (
            f"in {len(missed)} of {len(study.seeds)} seeds it fell short, at a mean loss of {best:.4f} against a "
            f"target of {wanted:.4f}. Its runs were up to convergence.longest={study.longest:g} times the budget"
        )
    arm.reason = reason and (arm.reason or reason)  # the wording may change between releases


def _losses(arm: Arm, study: Study) -> list[float]:
    """After the whole budget, in the order of the seeds."""
    whole = {trial.seed: trial.loss for trial in trials_of(arm) if trial.steps == study.steps}
    return [whole[seed] for seed in study.seeds if seed in whole]


def _reach(plan: Plan, seed: int, rate: float) -> Reach | None:
    """Between the ends of two whole runs, on a straight line of loss against the logarithm of tokens."""
    (hit, miss), target = plan.bracket(seed), plan.targets[seed]
    if hit is None or target is None or not rate or not plan.settled(seed):
        return None
    miss = miss or hit
    back = (target - hit.loss) / (miss.loss - hit.loss) if miss is not hit else 0.0
    tokens = hit.tokens[-1] * (miss.tokens[-1] / hit.tokens[-1]) ** back
    return Reach.model_construct(steps=hit.steps, tokens=tokens, seconds=tokens / rate)


def shown_trial(arm: Arm, study: Study) -> Trial | None:
    """The curve that stands for an arm: with the first seed, its run that reached the target, or else its longest.

    An arm that did not get that far has the last run of its search.
    """
    plan = Plan(study, trials_of(arm), study.targets or [None] * len(study.seeds))
    runs = plan.runs[study.seeds[0]]
    return plan.bracket(study.seeds[0])[0] or (runs[max(runs)] if runs else next(reversed(trials_of(arm)), None))
