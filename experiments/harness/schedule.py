"""The order of an experiment: arms take turns where they can, and otherwise whole processes alternate."""

import contextlib
import time
from collections.abc import Sequence

from ...receipts.schema import Arm
from ..machine.conditions import Watch
from .bench import Visit
from .rows import FEWEST_SAMPLES, Rows
from .training import TrainingBench
from .turns import Round

MOST_ROUNDS = 100


def measure_arms(rows: Rows, watch: Watch) -> None:
    bench, receipt, number = rows.bench, rows.run.receipt, 0
    reason = None if isinstance(bench, TrainingBench) else "the arms are outside programs"
    while isinstance(bench, TrainingBench) and number < rows.config.protocol.rounds:
        with watch.during(*filter(rows.wanted, rows.order)), contextlib.closing(Round(rows, bench, number)) as together:
            reason = together.take()
        if reason:
            break
        number += 1
    if reason:
        rows.timing.order, rows.timing.reason = "processes", reason
        _alternate(rows, watch, number)
    timed = [arm for arm in rows.arms.values() if arm.status == "ok" and arm.samples]
    if any(len(arm.samples) < FEWEST_SAMPLES for arm in timed):
        receipt.warnings.append(f"Under {FEWEST_SAMPLES} passes say little about the noise.")
    if timed and all(arm.rounds == 1 for arm in timed):
        receipt.limits.append("Each arm ran in one round; protocol.rounds=3 measures the spread between rounds.")


def rotated(order: Sequence[str], number: int) -> list[str]:
    return [order[(at + number) % len(order)] for at in range(len(order))]


def _alternate(rows: Rows, watch: Watch, number: int) -> None:
    """The baseline opens and closes the rounds that were asked for. Spare ones follow until the answer is clear."""
    rounds, lost = rows.config.protocol.rounds, set[str]()
    while number < rounds or (number < MOST_ROUNDS and not rows.enough(_usable(rows, lost))):
        for name in rotated(rows.order, number):
            done = name in rows.arms and any(sample.round == number for sample in rows.arms[name].samples)
            visit = Visit(name, number, first=name not in rows.arms, spare=number >= rounds)
            if rows.wanted(name) and not done and name not in lost and not _visit(rows, watch, visit):
                lost.add(name)
        number += 1
        first = rows.order[0]
        closes = number == rounds and rows.config.arm[first].role == "baseline" and rows.wanted(first)
        if closes and not _visit(rows, watch, Visit(first, number, closing=True, spare=True)):
            lost.add(first)


def _usable(rows: Rows, lost: set[str]) -> list[Arm]:
    """The arms that more rounds can sharpen: none, once the one that they are held against cannot run again."""
    working = [name for name in rows.order if rows.arms[name].status == "ok"]
    return [] if {*working[:1]} & lost else [rows.arms[name] for name in working if name not in lost]


def _visit(rows: Rows, watch: Watch, visit: Visit) -> bool:
    again = " again, for drift" if visit.closing else f", round {visit.round + 1}" if visit.round else ""
    label, start = f"[{rows.order.index(visit.name) + 1}/{len(rows.order)}] {visit.name}{again}", time.monotonic()
    with rows.run.progress.task(label) as report, watch.during(visit.name):
        arm = rows.bench.measure(rows.run, visit, report)
    for sample in arm.samples:
        sample.round = visit.round
    timed = sum(sample.seconds for sample in arm.samples)
    rows.timing.seconds += rows.bench.agreed(max(time.monotonic() - start, timed))
    rows.add(visit, arm, label)
    return arm.status == "ok"
