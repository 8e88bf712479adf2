"""An arm's first steps against the reference's, within limits that follow from the control's errors."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..evidence import Evidence, Precision, Sketches
from . import limits
from .findings import Deviation, Finding, by_tensor, kind_of, percent, relative
from .format_1 import GATED_STEPS, NEGLIGIBLE

SUBJECTS = {"gradients": "the gradient", "update": "the update", "optimizer": "the update from fixed gradients"}


class Gap(NamedTuple):
    """Between a tensor and the reference's."""

    size: float
    """The reference's norm."""
    ratio: float
    error: float


class Unusable(Exception):
    """Evidence that cannot be compared. The message says why."""


class Yardstick:
    """The reference, and how far rounding alone took the control from it."""

    def __init__(self, reference: Evidence, control: Evidence | None, precision: Precision) -> None:
        self.reference, self.precision = reference, precision
        total = math.hypot(*(sketch[0] for sketch in reference.gradients.values() if sketch))
        self.noise = {name for name, s in reference.gradients.items() if s and s[0] < NEGLIGIBLE * total}
        """Tensors whose gradient is zero in exact arithmetic. Adam scales their rounding up to a full step."""
        self.control_errors: dict[str, float] = {}
        self._tensor_errors: dict[str, dict[str, float]] = defaultdict(dict)
        self._limits: dict[tuple[str, str], float] = {}
        if control is None:
            return
        for part in ("gradients", "update"):
            try:
                self._learn(part, self._gaps(part, getattr(control, part)))
            except Unusable:
                self.control_errors[part] = math.inf
        self.control_errors["loss"] = self._loss_gap(control.losses)[0]

    def limit(self, check: str, name: str | None = None) -> float:
        if name is not None:
            if (key := (check, name)) not in self._limits:
                error = self._tensor_errors[check].get(name.partition("@")[0])
                self._limits[key] = limits.limit(check, self.precision, error)
            return self._limits[key]
        error = self.control_errors.get(check)
        if check == "loss" and error is not None:
            # A loss is a single number, so its error is often far below its usual size, which the gradient's shows.
            error = max(error, self.control_errors["gradients"] / 10)
        return limits.limit(check, self.precision, error)

    def too_rough(self) -> str | None:
        """Says so where even the control is over a ceiling."""
        for check, error in self.control_errors.items():
            if error > (ceiling := limits.CEILINGS[self.precision][check]):
                how = f"off by {percent(error)}" if math.isfinite(error) else "not finite"
                cause = f"even with plain Transformers {SUBJECTS.get(check, 'the loss')} is {how}"
                return f"{self.precision} itself changes this training: {cause} (ceiling {percent(ceiling)})"
        return None

    def findings(self, found: Evidence) -> Iterator[Finding]:
        yield from self._of_tensors("gradients", found.gradients)
        if self.reference.sequences:
            yield self._of_sequences(found.sequences)
        yield from self._of_tensors("optimizer", found.optimizer)
        yield from self._of_tensors("update", found.update)
        yield self._of_losses(found.losses)

    def _learn(self, part: str, gaps: dict[str, Gap]) -> None:
        """A sketch only estimates an error, so no tensor counts as more exact than its kind or the whole model."""
        overall = self.control_errors[part] = _overall(gaps)
        kinds = defaultdict(list)
        for name, gap in gaps.items():
            kinds[kind_of(name)].append(gap)
        usual = {kind: _rms([gap.error for gap in like]) for kind, like in kinds.items()}
        usual_norm = {kind: _rms([gap.ratio - 1 for gap in like]) for kind, like in kinds.items()}
        # Noise that changes a gradient's norm comes from a few tokens, as on trained weights. Which tensor it hits and
        # how hard is then chance, so the control's worst case counts for all.
        norms = [abs(gap.ratio - 1) for name, gap in gaps.items() if part == "gradients" and name not in self.noise]
        spike = limits.SPIKE * max(norms, default=0.0)
        for name, gap in gaps.items():
            error = max(gap.error, usual[kind_of(name)], overall)
            norm = max(abs(gap.ratio - 1), usual_norm[kind_of(name)], error / 2)
            self._tensor_errors[f"{part}_tensor"][name] = max(error, spike)
            self._tensor_errors[f"{part}_norm"][name] = max(norm, spike)

    def _gaps(self, part: str, found: Sketches) -> dict[str, Gap]:
        """A second copy of a tensor, on another rank, is `name@rank`."""
        expected: Sketches = getattr(self.reference, part)
        names = {key.partition("@")[0] for key in found}
        if not found or not expected:
            raise Unusable(f"there is no evidence of {SUBJECTS[part]}")
        if missing := expected.keys() - names:
            raise Unusable(f"{SUBJECTS[part]} is missing for {min(missing)}")
        gaps = {}
        for key, sketch in found.items():
            name = key.partition("@")[0]
            if name not in expected:
                if part == "gradients" and sketch and not any(sketch):  # zeros, where the reference has none
                    continue
                raise Unusable(f"{SUBJECTS[part]} of {name} is not in the reference")
            if sketch is None or (wanted := expected[name]) is None:
                raise Unusable(f"{SUBJECTS[part]} is not finite in {key}")
            if len(sketch) != len(wanted):
                raise Unusable(f"{SUBJECTS[part]} of {key} is not sketched as the reference's is")
            if part != "update" or name not in self.noise:
                # Each projection of a difference has that difference's norm as its root mean square.
                distance = math.dist(sketch[1:], wanted[1:]) / math.sqrt(len(sketch) - 1)
                ratio = relative(sketch[0], wanted[0]) if sketch[0] != wanted[0] else 1.0
                gaps[key] = Gap(wanted[0], ratio, relative(distance, wanted[0]))
        return gaps

    def _unranked(self, part: str) -> Collection[str]:
        """Part of a key bias has no true gradient, and in low precision that part's update is all noise."""
        if part == "update" and self.precision != "fp32":
            return {name for name in self.reference.update if name.endswith("bias")}
        return self.noise if part == "gradients" else ()

    def _of_tensors(self, part: str, found: Sketches) -> Iterator[Finding]:
        subject, exact = SUBJECTS[part], part == "optimizer"
        try:
            gaps = self._gaps(part, found)
        except Unusable as reason:
            yield Finding("optimizer_tensor" if exact else part, math.inf, 0.0, str(reason))
            return
        unranked = self._unranked(part)
        ranked = {key: gap for key, gap in gaps.items() if key.partition("@")[0] not in unranked}
        for check in [f"{part}_tensor"] if exact else [f"{part}_tensor", f"{part}_norm"]:
            deviations = []
            for key, gap in ranked.items():
                error = abs(gap.ratio - 1) if check.endswith("norm") else gap.error
                limit = limits.OPTIMIZER if exact else self.limit(check, key)
                deviations.append(Deviation(key, error, limit, gap.ratio))
            yield by_tensor(check, subject, deviations)
        if not exact:
            error, limit = _overall(gaps), self.limit(part)
            yield Finding(part, error, limit, f"{subject} is off by {percent(error)} in all (limit {percent(limit)})")

    def _of_sequences(self, found: list[float | None]) -> Finding:
        expected = self.reference.sequences
        if len(found) != len(expected):
            words = f"there is evidence of {len(found)} sequences, and the batch has {len(expected)}"
            return Finding("sequences", math.inf, limits.SEQUENCE, words)
        pairs = zip(found, expected, strict=True)
        shares = [None if a is None or b is None else relative(a, b) if a != b else 1.0 for a, b in pairs]
        return of_sequences("sequences", "the gradient", shares, limits.SEQUENCE)

    def _loss_gap(self, found: list[float | None]) -> tuple[float, int]:
        """The worst error and its step. Low precision may give any loss up to that of the rounded weights.

        Early updates are smaller than a trained weight's bf16 spacing, so such an arm's losses lag while its fp32
        master weights keep up.
        """
        rounded = [] if self.precision == "fp32" else self.reference.rounded_losses
        errors = [(0.0, 0)]
        for step, (loss, wanted) in enumerate(zip(found, self.reference.losses, strict=False)):
            if loss is None or wanted is None:
                return math.inf, step
            allowed = [wanted, *(value for value in rounded[step : step + 1] if value is not None)]
            if step < GATED_STEPS:  # rounding moves a loss by an absolute amount, so one near zero counts in nats
                errors.append((max(min(allowed) - loss, loss - max(allowed), 0.0) / max(abs(wanted), 1.0), step))
        return max(errors)

    def _of_losses(self, found: list[float | None]) -> Finding:
        expected, limit = self.reference.losses, self.limit("loss")
        if not expected or len(found) != len(expected):
            return Finding("loss", math.inf, limit, f"there are {len(found)} losses, and {len(expected)} steps")
        error, step = self._loss_gap(found)
        if found[step] is None or expected[step] is None:
            return Finding("loss", error, limit, f"the loss is not finite at step {step + 1}")
        words = f"the loss at step {step + 1} is {found[step]:.6g}, and the reference's is {expected[step]:.6g}"
        return Finding("loss", error, limit, f"{words} (limit {percent(limit)})")


def of_sequences(check: str, subject: str, shares: list[float | None], limit: float) -> Finding:
    """`shares` says how much each sequence counted, where 1 is right."""
    errors = [math.inf if share is None else abs(share - 1) for share in shares]
    if not errors:
        return Finding(check, 0.0, limit, "")
    worst, over = errors.index(max(errors)), sum(not error <= limit for error in errors)
    share = shares[worst]
    how = "is not finite in" if share is None else f"counts {share:.2f} times in"
    how = "is left out of" if share is not None and share < limit else how
    words = f"sequence {worst + 1} of {len(shares)} {how} {subject}"
    return Finding(check, errors[worst], limit, words + (f", and {over - 1} more are off too" if over > 1 else ""))


def _overall(gaps: dict[str, Gap]) -> float:
    distance = math.hypot(*(gap.error * gap.size for gap in gaps.values() if gap.size))
    return relative(distance, math.hypot(*(gap.size for gap in gaps.values())))


def _rms(values: list[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
