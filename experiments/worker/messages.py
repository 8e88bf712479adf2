"""The two files that pass between the harness and a training worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ...receipts.evidence import Evidence, Precision
from ...receipts.schema import Arm, Device, Model, Status
from ..config.settings import TrainingConfig

Task = Literal["reference", "check_and_time", "time"]


@dataclass(frozen=True)
class Order:
    task: Task
    config: TrainingConfig[Any]
    name: str
    folder: Path
    runner: str


class Result(BaseModel):
    status: Status | Literal["bad_input"] = "ok"
    reason: str | None = None
    timed_out: bool = False
    arm: Arm | None = None
    steps: int = 0
    """How many batches the arm drew."""
    devices: list[Device] = []
    drivers: dict[str, str] = {}
    reference: Evidence | None = None
    controls: dict[Precision, Evidence] = {}
    model: Model | None = None


def beside(order: Path, rank: int, kind: Literal["result", "phase", "log"]) -> Path:
    return order.with_suffix(f".{rank}.{kind}")
