"""An arm's `step` against its own `gradients` and `apply`, before it is timed and after."""

import math
from collections.abc import Callable, Iterator

from ..evidence import After, Movement, StepProbe
from . import limits
from .against_reference import Yardstick, of_sequences
from .findings import Deviation, Finding, by_tensor, percent

# Of the learning rate. A tensor that is expected to move less is held to an error of this size instead.
LEAST_MOVEMENT = 0.01


def step_findings(probe: StepProbe | None, yardstick: Yardstick) -> Iterator[Finding]:
    """`step` may be compiled where `gradients` is not, so what rests on a gradient gets the gradient's limits."""
    if probe is None:
        yield Finding("step_coasting", math.inf, 0.0, "there is no evidence that step does what gradients and apply do")
        return

    def noisy(name: str) -> float:
        return 2 * yardstick.limit("gradients_tensor", name)

    yield _of_stillness("step_still", "step", probe.still)
    decay = _of_decay("step_decay", "step's", probe.decay, limits.DECAY + yardstick.limit("gradients") / 10)
    exact = (lambda name: limits.COASTING) if probe.coasted else noisy
    coasting = _of_movement("step_coasting", "step's update from momentum and decay", probe.coasting, exact, yardstick)
    # A wrong rate changes the decay too, and is the plainer thing to say.
    yield from (coasting, decay) if " too " in coasting.words else (decay, coasting)
    yield of_sequences("step_sequences", "step's update", probe.clipped.sequences, limits.SEQUENCE_MOVEMENT)
    yield _of_movement("step_clipped", "step's update from a gradient to be clipped", probe.clipped, noisy, yardstick)
    yield _of_movement("step_following", "step's update after a large gradient", probe.following, noisy, yardstick)


def after_findings(after: After, yardstick: Yardstick) -> Iterator[Finding]:
    yield from _of_losses(after.losses, yardstick.limit("loss"))
    yield _of_stillness("after_still", "after timing, step", after.still)
    reference = yardstick.reference
    trained = {name for name in reference.gradients.keys() - yardstick.noise if "expert" not in name}
    frozen = [
        Deviation(name, float(not sizes[1]), 0.5, float(bool(sizes[1])))
        for name, sizes in after.rate.tensors.items()
        if sizes and name in trained
    ]
    stopped = by_tensor("after_frozen", "after timing, the update", frozen)
    yield stopped._replace(words=stopped.words.rpartition(" (limit")[0])
    yield _of_movement("after_rate", "after timing, the update", after.rate, lambda name: limits.LATE_RATE, yardstick)
    yield of_sequences("after_sequences", "the update after timing", after.gradient.sequences, limits.SEQUENCE_MOVEMENT)

    def limit(name: str) -> float:
        return math.hypot(limits.LATE_GRADIENT, yardstick.limit("gradients_tensor", name))

    yield _of_movement("after_gradient", "after timing, a batch's part in the update", after.gradient, limit, yardstick)
    if after.coasted:
        yield _of_decay("after_decay", "after timing, the", after.decay, limits.LATE_DECAY)
        subject = "after timing, the update from a batch with no gradient"
        yield _of_movement("after_coasting", subject, after.coasting, lambda name: limits.LATE_RATE, yardstick)


def _of_decay(check: str, whose: str, extra: float | None, limit: float) -> Finding:
    if extra is None:
        return Finding(check, math.inf, limit, f"{whose} weight decay is not finite")
    words = f"{whose} weight decay is {abs(extra):.2g} too {'large' if extra > 0 else 'small'}"
    return Finding(check, abs(extra), limit, words)


def _of_losses(losses: list[float | None], limit: float) -> Iterator[Finding]:
    finite = [loss for loss in losses if loss is not None]
    if len(finite) != 4:
        yield Finding("after_loss", math.inf, limit, "after timing, the loss is not finite")
        return
    first, other_ids, other_targets, again = finite
    error = abs(again - first) / max(abs(first), 1.0)
    words = f"after timing, one batch has a loss of {first:.6g} and then of {again:.6g} (limit {percent(limit)})"
    yield Finding("after_loss", error, limit, f"{words}, though the learning rate was 0")
    # A loss that was rounded to bf16's 8 bits is too coarse to be sure to change.
    coarse = first != 0 and abs(math.remainder(math.frexp(first)[0] * 2**8, 1)) < 2e-5
    unseen = [part for part, loss in (("ids", other_ids), ("targets", other_targets)) if loss == first and not coarse]
    words = f"after timing, the loss stays the same when the batch's {' or '.join(unseen)} change"
    yield Finding("after_batch", float(len(unseen)), 0.0, words)


def _of_stillness(check: str, subject: str, moved: float | None) -> Finding:
    if moved is None:
        return Finding(check, math.inf, 0.0, f"{subject} makes weights that are not finite")
    return Finding(check, abs(moved), 0.0, f"{subject} moves weights by up to {moved:.2g} at a learning rate of 0")


def _of_movement(
    check: str, subject: str, movement: Movement, limit: Callable[[str], float], yardstick: Yardstick
) -> Finding:
    deviations = []
    for name in yardstick.reference.update:
        if (sizes := movement.tensors.get(name)) is None:
            return Finding(check, math.inf, 0.0, f"{subject} is missing or not finite in {name}")
        if name not in yardstick.noise:
            expected, found, distance = map(abs, sizes)
            scale = max(expected, LEAST_MOVEMENT)
            deviations.append(Deviation(name, distance / scale, limit(name), found / (expected or scale)))
    return by_tensor(check, subject, deviations)
