"""Check a stored receipt against itself: its digest, and every figure that follows from its raw data."""

import math
from collections.abc import Iterator
from typing import Any

from .derive import derive
from .schema import Evidence, Receipt
from .store import digest, parse


def verify(document: dict[str, Any]) -> list[str]:
    """What disagrees in a document from `read_document`; empty if nothing does. Raises ReceiptError off the schema."""
    receipt = parse(document)
    problems = []
    if receipt.digest != digest(document):
        problems.append("digest: the content has changed since the receipt was written")
    problems += _differences(_figures(receipt), _figures(derive(receipt)), "")
    problems += _against_config(receipt)
    return problems


def _figures(receipt: Receipt) -> dict[str, Any]:
    # The wording of a parity failure may change between releases; the errors and the verdict may not.
    raw = {"parity": {*Evidence.model_fields, "failures"}, "samples": True, "closing_samples": True, "details": True}
    return {"drift": receipt.drift, "arms": {arm.name: arm.model_dump(exclude=raw) for arm in receipt.arms}}  # type: ignore[arg-type]


def _differences(stated: Any, derived: Any, where: str) -> Iterator[str]:
    if isinstance(stated, dict) and isinstance(derived, dict):
        for key in {**stated, **derived}:
            yield from _differences(stated.get(key), derived.get(key), f"{where}.{key}" if where else key)
    elif not _same(stated, derived):
        yield f"{where}: the receipt says {stated}, its raw data gives {derived}"


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-15)
    return bool(a == b)


def _against_config(receipt: Receipt) -> Iterator[str]:
    """A complete measurement holds every arm and pass that its config asked for: none was dropped for being slow."""
    if receipt.evidence != "measured":
        return
    for arm in receipt.arms:
        if arm.status == "ok" and not arm.samples:
            yield f"arms.{arm.name}.samples: an arm that is ok must have samples"
    if not receipt.complete:
        return
    names = [arm.name for arm in receipt.arms]
    if receipt.config.get("arms") != names:
        yield f"arms: the config asks for {receipt.config.get('arms')}, the receipt holds {names}"
    protocol = receipt.config.get("protocol")
    passes, rounds = (protocol.get("passes"), protocol.get("rounds")) if isinstance(protocol, dict) else (None, None)
    if not (isinstance(passes, int) and isinstance(rounds, int)):
        yield "config.protocol: expected whole numbers of passes and rounds"
        return
    for arm in receipt.arms:
        if arm.status == "ok" and len(arm.samples) != passes * rounds:
            yield f"arms.{arm.name}.samples: the protocol gives {passes * rounds}, the receipt holds {len(arm.samples)}"
