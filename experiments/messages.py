"""The two files that pass between the harness and a training worker."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from ..receipts.schema import Arm, Device, Evidence, Model, Status

Task = Literal["reference", "check_and_time", "time"]


class Order(BaseModel):
    task: Task
    config: dict[str, Any]
    name: str
    folder: Path


class Result(BaseModel):
    status: Status | Literal["bad_input"] = "ok"
    reason: str | None = None
    arm: Arm | None = None
    steps: int = 0
    """How many batches the arm drew."""
    devices: list[Device] = []
    drivers: dict[str, str] = {}
    reference: Evidence | None = None
    model: Model | None = None


def beside(order: Path, rank: int, kind: Literal["result", "phase", "log"]) -> Path:
    return order.with_suffix(f".{rank}.{kind}")
