"""The parity gate: an arm's evidence against the reference's, by one table of tolerances.

The table belongs to the format version and is not stored in receipts, so editing a receipt cannot loosen it.
"""

import math

from ..evidence import Evidence, Parity, Precision, Sketches

# Every entry is a relative error. `_tensor` is the worst tensor's; `_norm` is the worst error of a tensor's norm,
# which is exact where the projections only estimate. docs/parity.md gives the honest errors behind these figures.
CHECKS = ("loss", "gradients", "gradients_tensor", "gradients_norm", "update", "update_tensor", "update_norm")
TOLERANCES: dict[Precision, dict[str, float]] = {
    "fp32": dict(zip(CHECKS, (1e-4, 2e-4, 1e-3, 1e-3, 0.02, 0.10, 0.02), strict=True), optimizer_tensor=1e-5),
    "tf32": dict(zip(CHECKS, (3e-3, 0.04, 0.15, 0.08, 0.15, 0.40, 0.10), strict=True), optimizer_tensor=1e-5),
    "bf16": dict(zip(CHECKS, (1.5e-2, 0.20, 0.65, 0.35, 0.40, 0.90, 0.35), strict=True), optimizer_tensor=1e-5),
    "fp8": dict(zip(CHECKS, (2e-2, 0.25, 0.80, 0.40, 0.45, 1.00, 0.40), strict=True), optimizer_tensor=1e-5),
}
# A gradient this far below the whole model's is zero in exact arithmetic (a key bias without RoPE, say). What is left
# of it is rounding, which Adam then scales up to a full step, so such a tensor counts only in the overall gradient.
NEGLIGIBLE = 1e-6
# At any precision. A sequence that was dropped or trained twice is off by 1.
SEQUENCE_TOLERANCE = 0.25
# Honest runs part ways as they go on, so later losses are recorded and need only be finite.
GATED_STEPS = 10

Finding = tuple[float, str]


def judge(evidence: Evidence, reference: Evidence, precision: Precision) -> Parity:
    total = math.hypot(*(sketch[0] for sketch in reference.gradients.values() if sketch))
    noise = {name for name, sketch in reference.gradients.items() if sketch and sketch[0] < NEGLIGIBLE * total}
    # Part of a key bias has such a gradient, and in low precision that part's update is all noise.
    biases = set() if precision == "fp32" else {name for name in reference.update if name.endswith("bias")}
    findings = {
        "loss": _loss_error(evidence.losses, reference.losses, [] if precision == "fp32" else reference.rounded_losses),
        **_errors("gradients", evidence.gradients, reference.gradients, unranked=noise),
        **_errors("update", evidence.update, reference.update, unranked=noise | biases, left_out=noise),
        **_errors("optimizer", evidence.optimizer, reference.optimizer),
    }
    limits = dict(TOLERANCES[precision])
    if reference.sequences:
        findings["sequences"] = _sequence_error(evidence.sequences, reference.sequences)
        limits["sequences"] = SEQUENCE_TOLERANCE
    errors, failures = {}, []
    for check, limit in limits.items():
        error, where = findings[check]
        errors[check] = error if math.isfinite(error) else None
        if not error <= limit:
            amount = f"off by {error:.2g}, over the {precision} limit of {limit:g}" if errors[check] else "unusable"
            failures.append(f"{check} is {amount}" + (f" ({where})" if where else ""))
    raw = {field: getattr(evidence, field) for field in Evidence.model_fields}
    return Parity(**raw, precision=precision, passed=not failures, errors=errors, failures=failures)


def _relative(distance: float, scale: float) -> float:
    return distance / scale if scale > 0 else math.inf if distance else 0.0


def _loss_error(found: list[float | None], expected: list[float | None], rounded: list[float | None]) -> Finding:
    """Low precision may give any loss between the reference's and what rounding the reference's weights gives.

    Early updates are smaller than a trained weight's bf16 spacing, so such an arm's losses lag while its fp32 master
    weights keep up.
    """
    if not expected or len(found) != len(expected):
        return math.inf, f"{len(found)} losses against the reference's {len(expected)}"
    errors = []
    for step, (loss, reference) in enumerate(zip(found, expected, strict=True)):
        if loss is None or reference is None:
            return math.inf, f"not finite at step {step + 1}"
        allowed = [reference, *(value for value in rounded[step : step + 1] if value is not None)]
        distance = max(min(allowed) - loss, loss - max(allowed), 0.0)
        # Rounding moves a loss by an absolute amount, so one near zero is held to the tolerance in nats.
        errors.append((distance / max(abs(reference), 1.0), f"step {step + 1}"))
    return max(errors[:GATED_STEPS])


def _sequence_error(found: list[float | None], expected: list[float | None]) -> Finding:
    if len(found) != len(expected):
        return math.inf, f"{len(found)} sequences against the reference's {len(expected)}"
    return max(
        (math.inf if norm is None or wanted is None else _relative(abs(norm - wanted), wanted), f"sequence {number}")
        for number, (norm, wanted) in enumerate(zip(found, expected, strict=True), 1)
    )


def _errors(
    kind: str, found: Sketches, expected: Sketches, unranked: set[str] | None = None, left_out: set[str] | None = None
) -> dict[str, Finding]:
    """Overall, worst-tensor and worst-norm errors. A second copy of a tensor, on another rank, is `name@rank`."""
    checks = kind, f"{kind}_tensor", f"{kind}_norm"
    odd = {key.partition("@")[0] for key in found} ^ expected.keys()
    if odd or not expected:
        return dict.fromkeys(checks, (math.inf, f"{min(odd)} is on one side only" if odd else "no evidence"))
    distances, norms, tensor_errors, norm_errors = [], [], [(0.0, "")], [(0.0, "")]
    for key, sketch in sorted(found.items()):
        name = key.partition("@")[0]
        reference = expected[name]
        if sketch is None or reference is None or len(sketch) != len(reference):
            return dict.fromkeys(checks, (math.inf, f"{key} is not finite, or not comparable"))
        # Each projection of a difference has that difference's norm as its root mean square.
        distance = math.dist(sketch[1:], reference[1:]) / math.sqrt(len(sketch) - 1)
        if name not in (left_out or ()):
            distances.append(distance)
            norms.append(reference[0])
        if name not in (unranked or ()):
            tensor_errors.append((_relative(distance, reference[0]), key))
            norm_errors.append((_relative(abs(sketch[0] - reference[0]), reference[0]), key))
    overall = _relative(math.hypot(*distances), math.hypot(*norms)), ""
    return dict(zip(checks, (overall, max(tensor_errors), max(norm_errors)), strict=True))
