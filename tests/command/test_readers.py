"""Logs as trainers write them, on a clock that the test sets. A step is 1,000 tokens in 20 ms: 50,000 tokens/s."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.experiments.command.lines import ProtocolError
from gpu_receipts.experiments.command.listen import STDERR, STDOUT, Splitter
from gpu_receipts.experiments.command.program import NoResult, Reading
from gpu_receipts.experiments.command.steps import timing
from gpu_receipts.experiments.config.composing import plain_values
from gpu_receipts.experiments.families import parse_config
from gpu_receipts.receipts.evidence import Parity
from gpu_receipts.receipts.gate.outputs import judge_outputs
from gpu_receipts.receipts.schema import Gate

BARE = plain_values(["experiment=command", "arms=[baseline]", "arm.baseline.argv=[x]"])
STEP = {"pattern": r"step: (?P<step>\d+) loss: (?P<loss>\S+)", "work": 1000}
BAR = {"pattern": r"(?P<step>\d+)/\d+ \[", "work": 1000}


def read(log, /, steps_per_pass=None, **settings):
    """A number in `log` is seconds that pass, and a pair is text on standard output."""
    reading = Reading(parse_config(BARE | {"every_arm": settings, "steps_per_pass": steps_per_pass}), "baseline")
    splitters, now = {stream: Splitter(stream) for stream in (STDOUT, STDERR)}, 0.0
    reading.begin(now)
    for item in [*log, "", (STDOUT, "")]:
        if isinstance(item, float):
            now += item
            continue
        stream, text = item if isinstance(item, tuple) else (STDERR, item)
        for line in splitters[stream].feed(text.encode(), now):
            reading.read(line)
        if reading.tally.full:
            break
    reading.end(now)
    return reading.tally


def rates(tally, clock=None):
    """Of every pass, which a median would hide."""
    return {round(sample.rate) for sample in timing(tally, 3, 7, clock).samples}


def each_step(line, count=120):
    for step in range(1, count + 1):
        yield 0.02
        yield from line(step)


def bar(count, total, description="", nested=False):
    return "\n" * nested + f"\r{description} 50%|##  | {count}/{total} [00:01<00:07, 50.00it/s]" + "\x1b[A" * nested


@pytest.mark.parametrize(("stated", "clock"), [(20, "harness"), (200, "program")])
def test_a_time_is_of_one_step_or_of_the_interval_as_the_harness_saw_it(stated, clock):
    log = each_step(lambda n: [f"iter {n}: loss {1 / n:.4f}, time {stated}.00ms\n"] * (n % 10 == 0))
    tally = read(log, pattern=r"iter (?P<step>\d+): loss (?P<loss>[\d.]+), time (?P<milliseconds>[\d.]+)ms", work=1000)
    assert (timing(tally, 3, 7).clock, rates(tally), rates(tally, "program")) == (clock, {50_000}, {50_000})


def test_a_running_total_is_never_one_steps_time_however_long_the_program_pauses():
    log = each_step(lambda n: [5.0, f"step {n} train_time:{n / 50}s\n"] * (n % 10 == 0))
    tally = read(log, pattern=r"step (?P<step>\d+) train_time:(?P<total_seconds>[\d.]+)s", work=1000)
    assert (timing(tally, 3, 7).clock, rates(tally), rates(tally, "program")) == ("program", {50_000}, {50_000})


@given(st.lists(st.integers(0, 5), max_size=3), st.booleans(), st.sampled_from([30, 120]), st.integers(1, 3))
def test_a_step_counts_once_whatever_the_ranks_and_epochs(lags, labelled, epoch, every):
    def lines(n):
        for rank, lag in enumerate([0, *lags]):
            if n > lag and (n - lag) % every == 0:
                yield f"[rank{rank}]: " * labelled + f"step: {(n - lag - 1) % epoch + 1} loss: {1 / (n - lag)}\n"

    tally = read(each_step(lines), **STEP)
    assert (sum(step.count for step in tally.steps), rates(tally)) == (120, {50_000})
    assert tally.losses == [1 / n for n in range(every, 121, every)]


@pytest.mark.parametrize("epoch", [3, 4, 7, 9])
def test_short_epochs_lose_no_step(epoch):
    assert len(read(each_step(lambda n: [f"step: {(n - 1) % epoch + 1} loss: {n}\n"], 10), **STEP).losses) == 10


def test_a_labelled_rank_may_write_in_bursts():
    def lines(n):
        yield f"[default0]:step: {n} loss: {n}\n"
        yield from (f"[default1]:step: {late} loss: {late}\n" for late in range(n - 29, n + 1) if n % 30 == 0)

    assert [step.count for step in read(each_step(lines), **STEP).steps] == [1] * 120


def test_the_last_stage_has_the_loss_even_where_the_program_is_stopped():
    def lines(n):
        return [f"step: {n} loss: -1.0\n", f"step: {n - 2} loss: {1 / (n - 2)}\n" if n > 2 else "\n"]

    tally = read(each_step(lines), steps_per_pass=1, **STEP)
    assert (tally.full, tally.losses, tally.constant_loss) == (True, [1 / n for n in range(1, 11)], False)


def test_ranks_need_a_counter():
    with pytest.raises(NoResult, match=r"line 2 .* second rank"):
        read(["[rank0]: loss 1\n[rank1]: loss 1\n"], pattern=r"loss (?P<loss>\S+)", work=1000)


@pytest.mark.parametrize("settings", [BAR, {"log": "transformers", "work": 1000}])
@pytest.mark.parametrize(("total", "nested"), [(100, False), (120, True)])
def test_an_evaluation_is_neither_counted_nor_timed(settings, total, nested):
    def lines(n):
        yield bar(n, 120)
        yield from (item for batch in range(total) if n % 20 == 0 for item in (0.01, bar(batch, total, "", nested)))

    tally = read(each_step(lines), **settings)
    assert (len(tally.steps), timing(tally, 3, 7).paused) == (120, 5)
    assert rates(tally) == {50_000}


@pytest.mark.parametrize(
    "log",
    [
        [bar(0, 3, "Loading:"), bar(3, 3, "Loading:"), bar(0, 120)],
        [bar(0, 120, "Train:"), bar(120, 120, "Train:"), bar(0, 120, "Eval:")],
        [bar(0, 3), bar(5, 120, nested=True), bar(1, 3), bar(5, 120, nested=True)],
    ],
)
def test_a_second_bar_that_could_be_the_training_is_named(log):
    with pytest.raises(NoResult, match=r"line \d+ .* second progress bar, which counts to 120"):
        read(log, **BAR)


def test_paused_steps_are_timed_only_if_too_few_others_remain():
    log = each_step(lambda n: ["saving\n", f"step {n}\n"], 10)
    found = timing(read(log, pattern=r"step (?P<step>\d+)|(?P<pause>saving)", work=1000), 3, 7)
    assert (found.paused, found.paused_left_out, len(found.samples)) == (7, False, 7)


def nanogpt():
    yield "tokens per iteration will be: 1,000\nstep 0: train loss 4.2, val loss 4.2\n"
    yield "iter 0: loss 4.2, time 9000.00ms, mfu -100.00%\n"
    for n in range(1, 121):
        yield from [3.0, f"step {n}: train loss 9, val loss 9\nsaving checkpoint to out\n"] * (n % 50 == 0)
        yield from [0.02, *[f"iter {n}: loss {1 / n:.4f}, time 3.10ms, mfu 1.00%\n"] * (n % 10 == 0)]


def torchtitan():
    lead = "[rank{}]:[titan] 2026-01-01 00:00:00,000 - root - INFO - "
    yield "Trainer is initialized with local batch size 2, global batch size 4, gradient accumulation steps 1, "
    yield "sequence length 250, total steps 120 (warmup 2)\n"
    for n in range(1, 121):
        yield 0.02
        for rank, loss in enumerate([-1, 1 / n] * (n % 10 == 0)):
            yield f"{lead.format(rank)}\x1b[31mstep: {n:2}  \x1b[32mloss: {loss:7.4f}  tps: 25,000\n"
        yield from [3.0, f"{lead.format(0)}validate step: {n:2}  loss: 9.0000  memory: 1.00GiB\n"] * (n % 50 == 0)


def megatron():
    yield "  encoder_seq_length .......... 7\n  seq_length .......... 250\n"
    for n in range(10, 121, 10):
        yield 0.25  # a launcher passes lines on when it likes
        yield f" [2026-01-01 00:00:00] iteration {n:8}/     120 | consumed samples: {4 * n:12} | elapsed time per "
        yield f"iteration (ms): 20.0 | global batch size:     4 | lm loss: {1 / n:.6E} | loss scale: 1.0 |\n"
    yield " validation loss at iteration 120 | lm loss value: 9.000000E+00 |\n"


def transformers(tokens=False):
    yield from [bar(0, 40, "Map:"), bar(40, 40, "Map:"), "\n"]
    yield from (item for batch in range(31) for item in (0.001, bar(batch, 30)))  # evaluate(), before train()
    yield "\n" + bar(0, 120)
    for n in range(1, 121):
        yield from [0.02, bar(n, 120)]
        if n % 10 == 0:
            seen = f", 'num_input_tokens_seen': {1000 * n}, 'train_runtime': '1'" * tokens
            yield from [(STDOUT, f"{{'loss': '{1 / n:.4g}', 'epoch': '1'{seen}}}\n"), "\r   \r", bar(n, 120)]
        if n % 50 == 0:
            yield from [3.0, bar(1, 120, nested=True), (STDOUT, "{'eval_loss': 9.0, 'epoch': 1.0}\n"), bar(n, 120)]
    yield from [(STDOUT, "{'train_runtime': 9.1, 'train_loss': 0.00833, 'epoch': 1.0}\n"), "\n", bar(5, 120)]


def lightning(rich=False):
    def drawn(epoch, count, n):
        if rich:
            return (
                f"\r\x1b[2KEpoch {epoch}/1  ━━╺━ {count}/60 0:00:01 • -:--:-- 9it/s val_loss: 9 train_loss: {1 / n:.5f}"
            )
        return f"\rEpoch {epoch}:  5%|█ | {count}/60 [00:01<00:07, 9it/s, v_num=0, val_loss=9, train_loss={1 / n:.5f}]"

    for epoch in range(2):
        yield drawn(epoch, 0, 1)
        for count in range(1, 61):
            n = 60 * epoch + count
            yield from [0.02, drawn(epoch, count, max(n - 1, 1)), drawn(epoch, count, n)]
        yield from [3.0, bar(1, 60, "Validation DataLoader 0:", nested=True), drawn(epoch, 60, n), drawn(epoch, 0, n)]


@pytest.mark.parametrize(
    ("log", "settings"),
    [
        (nanogpt(), {"log": "nanogpt"}),
        (torchtitan(), {"log": "torchtitan"}),
        (megatron(), {"log": "megatron"}),
        (transformers(), {"log": "transformers", "work": 1000}),
        (transformers(tokens=True), {"log": "transformers"}),
        (lightning(), {"log": "lightning", "work": 1000}),
        (lightning(rich=True), {"log": "lightning", "work": 1000}),
    ],
)
def test_each_trainer_is_read_at_its_true_rate(log, settings):
    tally = read(log, **settings)
    assert (sum(step.work for step in tally.steps), rates(tally)) == (120_000, {50_000})
    assert tally.losses[-1] == pytest.approx(1 / 120, rel=0.01)
    assert all(0 < loss <= 1 for loss in tally.losses)


def test_a_stale_loss_on_lightnings_rich_bar_is_no_evidence():
    drawings = [(1, 9), (2, 8), (3, 8), (4, 6), (6, 5), (7, 3)]  # the third and the sixth step were caught half-way
    tally = read([f"\rEpoch 0/1 ━━ {n}/9 0:00:01 loss: {loss}" for n, loss in drawings], log="lightning", work=1)
    assert (tally.loss_steps, tally.losses) == ([2, 4, 7], [8, 6, 3])


def test_transformers_is_stopped_in_its_training_and_not_in_an_evaluation_before_it():
    tally = read(transformers(), steps_per_pass=2, log="transformers", work=1000)
    assert (tally.full, tally.losses, rates(tally)) == (True, [0.1], {50_000})


def test_a_log_that_states_no_size_asks_for_one():
    with pytest.raises(NoResult, match="set work=N"):
        read(["iter 10: loss 2.5, time 20.00ms\n"], log="nanogpt")
    with pytest.raises(NoResult, match=r"line 1 .*include_num_input_tokens_seen"):
        read(transformers(), log="transformers")
    with pytest.raises(NoResult, match=r"line 2 .*disable_tqdm"):
        read(["{'loss': 2.5, 'epoch': 0.1}\n"] * 9, log="transformers", work=1000)
    with pytest.raises(ProtocolError, match=r"logged 4 of its 120 steps.*log more often"):
        rates(read([f"step: {n} loss: 1\n" for n in (30, 60, 90, 120)], **STEP))


def test_two_bars_are_compared_at_the_steps_that_both_drew():
    gate, baseline = Gate(loss_tolerance=0.01, max_wer=0), Parity(losses=[4, 3, 2, 1], loss_steps=[1, 2, 1, 2])
    found = [Parity(losses=losses, loss_steps=[2, 2]) for losses in ([3, 1], [3, 3])]
    found.append(Parity(losses=[3, None], loss_steps=[2, 3]))
    assert [judge_outputs(one, baseline, gate).passed for one in found] == [True, False, False]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_dry_run_shows_what_a_saved_log_counts(call, encoding, end):
    text = "".join(item for item in torchtitan() if isinstance(item, str))
    Path("lr=0.1, é.log").write_text(text, encoding, newline=end)
    done = call("run", "experiment=command", "every_arm.log=torchtitan", "--dry-run", "lr=0.1, é.log")
    counted = ["120 steps, logged 12 times", "1,000 in a step", "12 lines that repeat", "from 0.1 to 0.0083"]
    assert (done.status, [words for words in counted if words not in done.out]) == (0, [])
    assert [path.suffix for path in Path().iterdir()] == [".log"]


def test_a_dry_run_says_why_a_log_cannot_be_read(call):
    Path("a.log").write_text("loss 2.5\n")
    trial = "run", "experiment=command", "every_arm.log=megatron", "--dry-run"
    assert "elapsed time per iteration" in call(*trial, "a.log").refusal
    assert "cannot read b.log" in call(*trial, "b.log").refusal
