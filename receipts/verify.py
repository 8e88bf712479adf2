"""Check a stored receipt against itself: its digest, and every figure that follows from its raw data."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .derive import derive
from .evidence import Evidence
from .schema import Arm, Receipt
from .store import ReceiptError, digest, parse, read_document

PUBLISHED = Path(__file__).with_name("published")
# A published ratio may come from rates with more digits than were printed.
ROUNDING = 0.005


def published() -> dict[str, Path]:
    """The published claims that ship with this package, by id."""
    return {path.stem: path for path in sorted(PUBLISHED.glob("*.json"))}


def load(source: str | Path) -> Receipt:
    """The receipt in a file or under a published id. Raises ReceiptError, naming the source, unless it verifies."""
    try:
        receipt, problems = examine(source)
    except ReceiptError as error:
        raise ReceiptError(f"{source}: {error}") from None
    if problems:
        raise ReceiptError(f"{source}: does not verify: {problems[0][:300]}")
    return receipt


def examine(source: str | Path) -> tuple[Receipt, list[str]]:
    """The receipt in a file or under a published id, and what disagrees in it."""
    if isinstance(source, str):
        claims = published()
        if source not in claims and re.fullmatch(r"[\w-]{1,100}", source) and not Path(source).exists():
            raise ReceiptError(f"is neither a file nor a published id. Those are: {', '.join(claims)}")
        source = claims.get(source, source)
    document = read_document(source)
    receipt = parse(document)
    return receipt, _problems(receipt, document)


def verify(document: dict[str, Any]) -> list[str]:
    """What disagrees in a document from `read_document`; empty if nothing does. Raises ReceiptError off the schema."""
    return _problems(parse(document), document)


def remarks(receipt: Receipt) -> list[str]:
    """What `verify` found beyond agreement, and what it has no means to check."""
    if receipt.evidence == "measured":
        return [f"{arm.name} gave no evidence of parity, so it is unchecked." for arm in receipt.arms if arm.unchecked]
    found = [f"Cannot check the rates or parity: they are {receipt.evidence}, with no samples and no evidence."]
    if (claim := receipt.claim) and (ratio := ratio_of_rates(receipt)):
        if claim.of != "throughput":
            found.append(
                f"Cannot check the {claim.evidence} {claim.ratio:g}x in {claim.of}: the rates give {ratio:.1f}x, "
                f"and the other {claim.ratio / ratio:.1f}x is not explained."
            )
        elif (given := spelled(ratio)) == spelled(claim.ratio):
            found.append(f"The rates give {given}, as claimed.")
        else:
            found.append(f"The rates give {given}; the claim is {spelled(claim.ratio)}.")
    return found


def ratio_of_rates(receipt: Receipt) -> float | None:
    """The best speed-up among the candidates."""
    return max((arm.speedup for arm in receipt.arms if arm.role == "candidate" and arm.speedup), default=None)


def spelled(ratio: float) -> str:
    """A ratio as claims are written: 8.18x, or +27.8% for a small gain."""
    return f"{ratio - 1:+.1%}" if 1 <= ratio < 1.5 else f"{ratio:.3g}x" if ratio < 1000 else f"{ratio:,.0f}x"


def _problems(receipt: Receipt, document: dict[str, Any]) -> list[str]:
    problems = []
    if receipt.digest != digest(document):
        problems.append("digest: the content has changed since the receipt was written")
    problems += _differences(_figures(receipt), _figures(derive(receipt)), "")
    problems += _against_config(receipt)
    if receipt.claim and receipt.claim.of == "throughput":
        ratio = ratio_of_rates(receipt)
        if not math.isclose(ratio or 0.0, receipt.claim.ratio, rel_tol=ROUNDING):
            problems.append(f"claim.ratio: the receipt says {receipt.claim.ratio}, its rates give {ratio}")
    return problems


def _figures(receipt: Receipt) -> dict[str, Any]:
    # The wording of a parity failure may change between releases; the errors and the verdict may not.
    evidence = {*Evidence.model_fields, "outputs", "transcripts", "failures"}
    raw = {"parity": evidence, "samples": True, "closing_samples": True, "details": True}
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


def _untimed(arm: Arm, receipt: Receipt) -> bool:
    """Ranks that were allowed to share a device, and did, check parity and claim no speed."""
    pipeline = receipt.config.get("pipeline")
    allowed = isinstance(pipeline, dict) and pipeline.get("share_device") is True
    return allowed and arm.untimed


def _looser_than_stated(arm: Arm, receipt: Receipt) -> bool:
    """Only a user's own factory chooses its tolerances apart from its features."""
    arms = receipt.config.get("arm")
    settings = arms.get(arm.name) if isinstance(arms, dict) else None
    own = isinstance(settings, dict) and "factory" in settings
    precision = arm.parity.precision
    return not own and precision not in (None, "fp32") and f"precision={precision}" not in arm.features


def _against_config(receipt: Receipt) -> Iterator[str]:
    """A complete measurement holds every arm and pass that its config asked for: none was dropped for being slow."""
    if receipt.evidence != "measured":
        return
    for arm in receipt.arms:
        if arm.status == "ok" and not arm.samples and not _untimed(arm, receipt):
            yield f"arms.{arm.name}.samples: an arm that is ok must have samples"
        if receipt.family == "native" and _looser_than_stated(arm, receipt):
            yield f"arms.{arm.name}.parity.precision: {arm.parity.precision} is not among the arm's features"
    if receipt.gate and receipt.config.get("parity") != receipt.gate.model_dump():
        yield "gate: the limits are not those of config.parity"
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
        if arm.status == "ok" and arm.samples and len(arm.samples) != passes * rounds:
            yield f"arms.{arm.name}.samples: the protocol gives {passes * rounds}, the receipt holds {len(arm.samples)}"
        if arm.role == "baseline" and arm.status == "ok" and arm.samples and len(arm.closing_samples) != passes:
            yield f"arms.{arm.name}.closing_samples: the baseline's closing run must have {passes} passes"
