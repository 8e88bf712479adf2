"""One arm from the start of its workers to their end."""

from collections.abc import Callable

from ...receipts.schema import Arm
from ..worker.messages import Request, Result, Room
from .progress import Report
from .workers import Launch


class Session:
    """`arm` is the row so far. A failure goes into it and ends the workers, and later calls then do nothing."""

    def __init__(self, launch: Launch, arm: Arm, heard: Callable[[Result], None]) -> None:
        self.arm, self._launch, self._heard = arm, launch, heard
        self.room: dict[str, Room] = {}
        self.crowded = False
        """Whether it failed in a way that other live arms may have caused."""
        self.alive = True

    def start(self, check: bool, report: Report) -> None:
        if (result := self._ask("check" if check else "start", report)) and result.arm:
            self.arm = result.arm.model_copy(update={"untimed": self.arm.untimed, "details": self.arm.details})
            self.room = result.room

    def time(self, number: int, report: Report, turn: int | None = None) -> None:
        """One pass, in the round of this number."""
        if not self.arm.untimed and (result := self._ask("pass", report)) and result.sample:
            self.arm.samples.append(result.sample.model_copy(update={"round": number, "turn": turn}))

    def finish(self, report: Report) -> None:
        if (result := self._ask("finish", report)) and (late := result.arm):
            arm = self.arm
            arm.parity.after, arm.details = late.parity.after, late.details | arm.details
            arm.choices = arm.choices | late.choices
            arm.peak_memory_bytes, arm.device_memory_bytes = late.peak_memory_bytes, late.device_memory_bytes
            if not arm.untimed:
                arm.energy_joules, arm.peak_flops = late.energy_joules if arm.samples else None, late.peak_flops
                arm.utilization_reason = late.utilization_reason
        self.close()

    def close(self) -> None:
        self.alive = False
        self._launch.close()

    def _ask(self, request: Request, report: Report) -> Result | None:
        if self.arm.status != "ok":
            return None
        self._heard(result := self._launch.ask(request, report))
        if result.status == "ok":
            return result
        self.arm.status = "failed" if result.status == "bad_input" else result.status
        self.arm.reason, self.crowded = result.reason, result.crowded
        if result.diverged:
            self.arm.parity.passed = False
        self.close()
        return None
