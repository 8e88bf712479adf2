"""The charts of a time-to-loss receipt."""

import math
from collections.abc import Iterator, Mapping

from ..convergence.figures import shown_trial, trials_of
from ..convergence.words import time_text
from ..schema import Receipt
from ..table import speedup_text
from ..trials import Study
from .charts import Bar, Bars, Chart, Key, Lines, Series

TARGET: Key = ("target of the first seed", "ink", True)


def times(receipt: Receipt, keys: Mapping[str, Key]) -> Chart:
    rows = []
    for arm in receipt.arms:
        found = arm.convergence
        assert found
        tie = arm.verdict if arm.verdict in ("no difference", "inconclusive") else None
        words = [time_text(found.seconds), speedup_text(arm), tie, arm.role == "peer" and "peer"]
        label = " · ".join(word for word in words if word) or "no result"
        rows.append(
            Bar(arm.name, found.seconds, label, "measured", keys[arm.name][1], found.seconds_interval or (), arm.role)
        )
    return Bars("Seconds to the target", "measured", rows, "A whisker is the interval over seeds.", wide=True)


def curves(receipt: Receipt, study: Study, keys: Mapping[str, Key]) -> Iterator[Chart]:
    """The loss before training is left out, as it would squeeze the rest into a corner."""
    shown = [(keys[arm.name], trial) for arm in receipt.arms if (trial := shown_trial(arm, study))]
    caption = "With the first seed, each arm's run that reached the target, or else its longest."
    caption += " Each seed has its own target, and the result gives their mean." * (not study.target_loss)
    for axis in ("tokens", "seconds"):
        series = []
        for key, trial in shown:
            points = [(x, y) for x, y in zip(getattr(trial, axis), trial.losses, strict=True) if y is not None]
            series.append(Series(key, points[1:] or points))
        if series and study.targets and (target := study.targets[0]) is not None:
            end = max(one.points[-1][0] for one in series)
            series.append(Series(TARGET, [(0, target), (end, target)], marker=""))
        yield Lines(f"Held-out loss by {axis}", "measured", series, caption, axis, from_zero=False)


def search(receipt: Receipt, study: Study, keys: Mapping[str, Key]) -> Chart:
    tried = {
        arm.name: {t.lr: t.loss for t in trials_of(arm) if t.seed == study.search_seed and math.isfinite(t.loss)}
        for arm in receipt.arms
    }
    rates = sorted({lr for losses in tried.values() for lr in losses})
    series = [Series(keys[name], [(rates.index(lr), own[lr]) for lr in sorted(own)]) for name, own in tried.items()]
    caption, places = "Runs that diverged are left out.", [f"{lr:.2g}" for lr in rates]
    return Lines("Loss after the budget", "measured", series, caption, "learning rate", from_zero=False, places=places)
