"""Take up the trials of an earlier run that did not finish, or that asked for other arms or seeds."""

import contextlib
import hashlib
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...receipts import store
from ...receipts.compare import Facts, differences, flatten, hardware
from ...receipts.convergence.figures import samples, targets, trials_of
from ...receipts.convergence.plan import as_planned
from ...receipts.privacy import shareable
from ...receipts.schema import Arm, Receipt
from ...receipts.trials import Convergence
from ...receipts.verify import load
from ..config.training import CODE_KEYS, TrainingArm
from ..harness.bench import Run

DEPENDS_ON: Any = {
    "data": {"sha256"},
    "model": True,
    "environment": {"packages", "drivers", "variables"},
    "study": {"held_out", "source_sha256"},
}


def take_over(run: Run, arms: dict[str, Arm]) -> Path | None:
    """Fills these rows from the receipt that has the most for them. Returns its file, if that is of no more use."""
    receipt = run.receipt
    new = shareable(receipt.model_copy(update={"arms": list(arms.values())}))
    earlier, wanted = _earlier(run.out, new), _request(new)
    found = [(path, old) for path, old in earlier.items() if _identity(old) == _identity(new)]
    alike = [(path, old) for path, old in found if _request(old) == wanted]
    if done := [at for at, (_, old) in enumerate(alike) if _finished(old)]:
        found = alike[done[-1] + 1 :]  # a repeat measures afresh, and takes up only its own attempts
    offers = [(path, old, _usable(old, new)) for path, old in reversed(found) if _verifies(path)]
    if not offers:
        # One that failed is never removed, so it is mentioned only while it is the latest.
        left = [
            path for path, old in earlier.items() if not (old.complete and (_finished(old) or path != [*earlier][-1]))
        ]
        if left and (changed := differences(_identity(earlier[left[-1]]), _identity(new))):
            run.progress.say(f"Not resuming {left[-1]}, which differs in {'; '.join(changed[:3])}")
        return None
    path, old, kept = max(offers, key=lambda offer: _count(offer[2]))
    for arm in old.arms:
        if arm.name in arms and arm.samples and (changed := differences(_recipe(old, arm), wanted[arm.name])):
            run.progress.say(f"The trials of {arm.name} start again, as it differs in {'; '.join(changed[:3])}")
    arms |= {arm.name: arm for arm in kept}
    if kept and receipt.timing:
        run.progress.say(f"Resuming with the {_count(kept)} finished trials of {path}; --fresh starts again.")
        receipt.timing.seconds += sum(sample.seconds for arm in kept for sample in arm.samples)
        receipt.warnings += [warning for warning in old.warnings if warning not in receipt.warnings]
        receipt.limits.append(f"{_count(kept)} trials are those of {old.id}, and ran in its processes.")
    return path if not old.complete and _count(kept) == _count(old.arms) else None


def _earlier(out: Path, new: Receipt) -> dict[Path, Receipt]:
    """Oldest first. A rerun, or a sweep's job, has only its own attempts, and of those none that is complete."""
    found = {}
    for path in out.glob(f"{new.family}-*.json"):
        with contextlib.suppress(OSError, store.ReceiptError):
            old = store.read(path)
            own = (old.origin, old.sweep) == (new.origin, new.sweep) and not (
                old.complete and (new.origin or new.sweep)
            )
            if own and old.id != new.id:
                found[old.created, path.stat().st_mtime_ns, path] = old
    return {key[-1]: found[key] for key in sorted(found)}


def _verifies(path: Path) -> bool:
    with contextlib.suppress(store.ReceiptError):
        return bool(load(path))
    return False


def _finished(old: Receipt) -> bool:
    """An arm that is too large to take a single trial leaves nothing undone."""
    return old.complete and not any(arm.status == "failed" or (arm.status == "oom" and arm.samples) for arm in old.arms)


def _usable(old: Receipt, new: Receipt) -> list[Arm]:
    """The rows of the arms that are unchanged, each with the trials that the new run would ask for."""
    assert new.study
    wanted, rows = _request(new), []
    same = [arm for arm in old.arms if trials_of(arm) and _recipe(old, arm) == wanted.get(arm.name)]
    aims = targets(new.study, next((arm for arm in same if arm.role == "baseline"), None))
    for arm in same:
        kept = Convergence(trials=as_planned(new.study, trials_of(arm), aims))
        rows.append(row := arm.model_copy(update={"status": "ok", "reason": None, "convergence": kept}))
        row.samples = samples(row)
    return rows


def _count(arms: list[Arm]) -> int:
    return sum(len(trials_of(arm)) for arm in arms)


def _identity(receipt: Receipt) -> Facts:
    """All that every arm's trials depend on. Time limits, the other arms and the number of seeds are not among it."""
    config = {key: value for key, value in receipt.config.items() if key not in ("arm", "arms", "protocol")}
    facts = receipt.model_dump(include=DEPENDS_ON) | {"hardware": hardware(receipt)}
    facts = flatten(config) | flatten(facts) | {"protocol.min_pass_s": receipt.setting("protocol", "min_pass_s")}
    return facts | {"convergence.seeds": None}


def _recipe(receipt: Receipt, arm: Arm) -> Facts:
    return flatten(receipt.setting("arm", arm.name)) | {"source_sha256": arm.details.get("source_sha256")}


def _request(receipt: Receipt) -> dict[str | None, Any]:
    """Each arm's recipe by its name, and the seeds."""
    return {None: receipt.setting("convergence", "seeds")} | {arm.name: _recipe(receipt, arm) for arm in receipt.arms}


@cache
def package_sha256() -> str:
    """A commit would not do: it changes with the docs, and not with an edit or where there is no checkout."""
    root = Path(__file__).parents[2]
    files = (path for folder in ("experiments", "optim") for path in (root / folder).rglob("*"))
    sources = sorted(path for path in files if path.suffix in (".py", ".cl", ".cu", ".cuh", ".c"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def source_sha256(arm: TrainingArm) -> str | None:
    """Of the module that the arm's factory or optimizer is in, which is found and not imported."""
    name = next(filter(None, (getattr(arm, key, None) for key in CODE_KEYS)), None)
    if name is None:
        return None
    first, *rest = name.replace(":", ".").split(".")
    try:
        spec = find_spec(first) or PathFinder.find_spec(first, [str(Path.cwd())])
    except (ImportError, ValueError):
        return None
    while spec and spec.submodule_search_locations and rest:
        inner = PathFinder.find_spec(rest.pop(0), list(spec.submodule_search_locations))
        spec, rest = inner or spec, rest if inner else []
    if not (spec and spec.origin and Path(spec.origin).is_file()):
        return None
    return hashlib.sha256(Path(spec.origin).read_bytes()).hexdigest()
