"""The parity gate: whether an arm trains what the reference does, by the method of its receipt's format."""

from ..evidence import Evidence, Parity
from ..schema import Receipt
from . import format_1
from .outputs import judge_outputs


def judge(found: Parity, receipt: Receipt) -> Parity:
    """The same evidence with its verdict, errors and failures worked out afresh."""
    if receipt.gate:
        return judge_outputs(found, receipt.baseline.parity if receipt.baseline else None, receipt.gate)
    if found.precision is None:
        return Parity()
    judged = format_1.judge(found, receipt.reference or Evidence(), found.precision)
    return judged.model_copy(update={"after": found.after})
