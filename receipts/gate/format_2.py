"""The parity gate of format 2: an arm against the reference and against itself, within limits set by a control."""

import math

from ..evidence import Evidence, Parity, Precision
from .against_itself import after_findings, step_findings
from .against_reference import Yardstick
from .findings import Finding


def findings(found: Parity, yardstick: Yardstick) -> list[Finding]:
    """One for each check, a cause before its effects: a wrong gradient or step also spoils the update and the loss."""
    against_reference = list(yardstick.findings(found))
    effects = [one for one in against_reference if one.check.startswith(("update", "loss"))]
    causes = [one for one in against_reference if one not in effects]
    late: dict[str, Finding] = {}
    for one in (one for after in found.after for one in after_findings(after, yardstick)):
        late[one.check] = max(late.get(one.check, one), one, key=lambda each: (each.failed, each.share))
    return [*causes, *step_findings(found.step, yardstick), *effects, *late.values()]


def judge(found: Parity, reference: Evidence, control: Evidence | None, precision: Precision) -> Parity:
    return judge_by(found, Yardstick(reference, control, precision))


def judge_by(found: Parity, yardstick: Yardstick) -> Parity:
    checked = findings(found, yardstick)
    told: dict[str, str] = {}  # once for a check and its `_tensor` and `_norm`
    for one in checked:
        if one.failed:
            told.setdefault(one.check.removesuffix("_tensor").removesuffix("_norm"), one.words)
    failures = list(told.values())
    if failures and (rough := yardstick.too_rough()):
        failures.insert(0, rough)
    verdict = {
        "passed": not failures,
        "errors": {one.check: one.error if math.isfinite(one.error) else None for one in checked},
        "limits": {one.check: one.limit for one in checked},
        "failures": failures,
    }
    return found.model_copy(update=verdict)
