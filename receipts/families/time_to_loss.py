"""Receipts of the time to a target loss."""

import math
from collections.abc import Iterator
from typing import Any

from ..convergence.figures import aimless, samples, targets, trials_of
from ..convergence.plan import Plan, as_planned
from ..schema import Receipt
from ..trials import Study
from .base import Family
from .native import NativeDetails


class TimeToLossDetails(NativeDetails):
    source_sha256: str | None = None
    """Of the file that holds the user's factory or optimizer."""


class TimeToLoss(Family):
    details = TimeToLossDetails

    def workload(self, receipt: Receipt) -> dict[str, Any]:
        """Times may be ranked only where the target is the same, so the arm that sets it belongs to the workload."""
        study, baseline = receipt.study, receipt.baseline
        own = baseline and receipt.setting("arm", baseline.name)
        target = (study and study.target_loss) or {"baseline": own}
        return super().workload(receipt) | {"target": target, "held_out": study and study.held_out.sha256}

    def title(self, receipt: Receipt) -> list[str]:
        budget = [f"a budget of {receipt.token_budget:,} tokens"] if receipt.token_budget else []
        return super().title(receipt) + budget

    def problems(self, receipt: Receipt) -> Iterator[str]:
        if not (study := receipt.study):
            if any(arm.status == "ok" for arm in receipt.arms):
                yield "study: the receipt does not say what its arms were to reach"
            return
        yield from _against_config(receipt, study)
        rows, length = (receipt.setting("workload", key) for key in ("batch_size", "seq_len"))
        size = rows * length if isinstance(rows, int) and isinstance(length, int) else 0
        starts, aims = dict[int, float | None](), targets(study, receipt.baseline)
        finished = receipt.complete and not aimless(study, receipt.baseline)
        for arm in receipt.arms:
            trials, where = trials_of(arm), f"arms.{arm.name}"
            if arm.samples != samples(arm):
                yield f"{where}.samples: they are not the tokens and seconds of its trials"
            if (count := len(as_planned(study, trials, aims))) < len(trials):
                yield f"{where}.convergence.trials.{count}: it is not the trial that the method asks for"
            for at, trial in enumerate(trials):
                whole = trial.losses[-1] is not None and not (receipt.data and receipt.data.padding)
                if not trial.steps * size * whole <= trial.tokens[-1] <= trial.steps * size:
                    yield f"{where}.convergence.trials.{at}: {trial.steps} steps do not hold {trial.tokens[-1]} tokens"
                tokens, seconds = sum(one.tokens for one in trial.shares), sum(one.seconds for one in trial.shares)
                if tokens != trial.tokens[-1] or not math.isclose(seconds, trial.seconds[-1], abs_tol=1e-6):
                    yield f"{where}.convergence.trials.{at}.shares: they do not add up to its curve"
            if finished and arm.status == "ok" and Plan(study, trials, aims).due():
                yield f"{where}.convergence.trials: the run is complete, and a trial is missing"
            # Another process of the evaluator may add up the same losses in another order.
            for trial in trials:
                if abs((starts.setdefault(trial.seed, trial.losses[0]) or 0.0) - (trial.losses[0] or 0.0)) > 1e-3:
                    yield f"{where}.convergence.trials: the runs of seed {trial.seed} do not start from one loss"
                    break


def _against_config(receipt: Receipt, study: Study) -> Iterator[str]:
    stated = {
        ("workload", "total_steps"): study.steps,
        ("workload", "lr"): study.lr,
        ("workload", "seed"): study.search_seed,
        ("convergence", "seeds"): len(study.seeds),
        ("convergence", "longest"): study.longest,
        ("convergence", "target_loss"): study.target_loss,
    }
    for key, value in stated.items():
        if receipt.setting(*key) != value:
            yield f"study: it has {value} for {'.'.join(key)}, and the config has {receipt.setting(*key)}"
    if study.seeds != [study.search_seed + 1 + at for at in range(len(study.seeds))]:
        yield "study.seeds: expected those that follow the seed of the search"
