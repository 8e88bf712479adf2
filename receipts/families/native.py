"""Receipts of single-device optimizations."""

from typing import Literal

from ..schema import Arm, Receipt
from .base import Family, TrainingDetails


class NativeDetails(TrainingDetails):
    attention: str | None = None
    compile_cache: Literal["cold", "warm"] | None = None


class Native(Family):
    details = NativeDetails

    def stated_precision(self, receipt: Receipt, arm: Arm) -> str:
        featured = [feature.partition("=")[2] for feature in arm.features if feature.startswith("precision=")]
        return receipt.setting("arm", arm.name, "precision") or next(iter(featured), "fp32")
