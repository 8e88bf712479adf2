"""The parity gate: whether an arm trains what the reference does, by the method of its receipt's format."""

from ..evidence import Evidence, Parity
from ..schema import Receipt
from . import format_1, format_2
from .outputs import judge_outputs


def judge(found: Parity, receipt: Receipt) -> Parity:
    """The same evidence with its verdict, errors and failures worked out afresh."""
    if receipt.gate:
        return judge_outputs(found, receipt.baseline.parity if receipt.baseline else None, receipt.gate)
    if found.precision is None:
        return Parity()
    reference = receipt.reference or Evidence()
    if receipt.schema_version == 1:
        return format_1.judge(found, reference, found.precision).model_copy(update={"after": found.after})
    return format_2.judge(found, reference, receipt.controls.get(found.precision), found.precision)
