"""The parity gate: whether an arm trains what the reference does, by the method of its receipt's format."""

from ..evidence import Evidence, Parity, Precision
from ..schema import Receipt
from . import format_1, format_2
from .against_reference import Yardstick
from .outputs import judge_outputs


def judge(found: Parity, receipt: Receipt, yardsticks: dict[Precision, Yardstick] | None = None) -> Parity:
    """The same evidence with its verdict, errors and failures worked out afresh.

    `yardsticks` keeps what the arms of one receipt have in common.
    """
    if receipt.gate:
        return judge_outputs(found, receipt.baseline.parity if receipt.baseline else None, receipt.gate)
    if found.precision is None:
        return Parity()
    reference = receipt.reference or Evidence()
    if receipt.schema_version == 1:
        return format_1.judge(found, reference, found.precision).model_copy(update={"after": found.after})
    yardsticks = {} if yardsticks is None else yardsticks
    if found.precision not in yardsticks:
        yardsticks[found.precision] = Yardstick(reference, receipt.controls.get(found.precision), found.precision)
    return format_2.judge_by(found, yardsticks[found.precision])
