"""The receipt's arms while they are measured: what each visit adds, and whether the answer is clear yet."""

from collections.abc import Callable
from typing import Any

from ...receipts import stats
from ...receipts.schema import Arm
from ...receipts.table import RATES, rate_text
from ..config.settings import Config
from .bench import Bench, Run, Visit

FEWEST_SAMPLES = 3
MOST_NUMBERS = 400_000  # in all samples, which keeps a receipt well under its limit of size


class Rows:
    def __init__(self, config: Config[Any], bench: Bench, run: Run, save: Callable[[], object]) -> None:
        self.config, self.bench, self.run, self._save = config, bench, run, save
        self.arms: dict[str, Arm] = {}
        self.order = sorted(config.arms, key=lambda name: config.arm[name].role != "baseline")
        assert run.receipt.timing
        self.timing = run.receipt.timing

    def wanted(self, name: str) -> bool:
        """Whether the arm is still to be measured."""
        return name not in self.arms or (self.arms[name].status == "ok" and not self.arms[name].untimed)

    def save(self) -> None:
        self.run.receipt.arms = [self.arms[name] for name in self.config.arms if name in self.arms]
        self._save()

    def add(self, visit: Visit, arm: Arm, label: str) -> None:
        """Set-up time, the first steps' evidence and details stay those of the arm's first visit."""
        row = self.arms[visit.name] = arm if visit.first else self.arms[visit.name]
        if not visit.first:
            self._merge(row, arm, visit)
        self.bench.settle(self.run, row)
        timed = arm.status == row.status == "ok" and arm.samples
        rate = f"{rate_text(stats.rate(arm.samples))} {RATES[self.run.receipt.unit]}" if timed else None
        self.run.progress.say(f"{label}: {rate or (row if arm.status == 'ok' else arm).status}")
        self.save()

    def widest(self, arms: list[Arm]) -> float | None:
        """The largest reach of an interval against the first of these arms. None with nothing to compare."""
        timed = [arm for arm in arms if arm.status == "ok" and arm.samples]
        receipt = self.run.receipt.model_copy(update={"arms": timed})
        return max((stats.ratio(arm, timed[0], receipt).reach for arm in timed[1:]), default=None)

    def enough(self, arms: list[Arm], share: float = 1.0) -> bool:
        """Only the width of the intervals counts, never where they lie, so stopping here makes no false winner."""
        protocol = self.config.protocol
        numbers = sum(5 + len(sample.packets) for arm in arms for sample in arm.samples)
        if self.timing.seconds >= share * protocol.budget_s or numbers > share * MOST_NUMBERS:
            return True
        widest = self.widest(arms)
        few = any(arm.status == "ok" and 0 < len(arm.samples) < FEWEST_SAMPLES for arm in arms)
        return widest is None or (widest <= stats.needed_reach(protocol.resolution) and not few)

    def _merge(self, row: Arm, later: Arm, visit: Visit) -> None:
        if later.status != "ok":
            when = "its closing run" if visit.closing else f"round {visit.round + 1}"
            if visit.spare and later.parity.passed is not False:
                self.run.receipt.warnings.append(f"{row.name} lost {when}, and keeps the rest: {later.reason}")
            else:
                row.status, row.reason = later.status, f"in {when}: {later.reason}"
            return
        row.parity.after = row.parity.after + later.parity.after
        if visit.closing:
            row.closing_samples = later.samples
            return
        if not later.samples:  # they were dropped, with the energy that they took
            return
        counted = (row.energy_joules or not row.samples) and later.energy_joules
        row.energy_joules = (row.energy_joules or 0.0) + (later.energy_joules or 0.0) if counted else None
        row.peak_memory_bytes = max(row.peak_memory_bytes or 0, later.peak_memory_bytes or 0) or None
        row.samples = row.samples + later.samples
