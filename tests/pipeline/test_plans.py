"""What is settled before any rank starts: refusals, seats, partitions and the model of a step."""

import itertools
import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulation import arm, receipt
from torch.distributed._functional_collectives import wait_tensor

from gpu_receipts.experiments.cli import main
from gpu_receipts.experiments.families import compose
from gpu_receipts.experiments.pipeline import search
from gpu_receipts.experiments.pipeline.placement import Machine, Outlook, environment, require_room, seats
from gpu_receipts.experiments.pipeline.projection import Projector, link_for
from gpu_receipts.experiments.pipeline.pulse import Pulse, diagnose
from gpu_receipts.experiments.pipeline.watch import waits_for_a_rank
from gpu_receipts.optim import StepOptions, Unsupported
from gpu_receipts.optim.pipeline.link import Link, wait_for
from gpu_receipts.optim.pipeline.order import most_in_flight, task_order
from gpu_receipts.optim.pipeline.plan import SCHEDULES, Plan, require_micro_batches
from gpu_receipts.optim.pipeline.planning.balance import balance, data_parallel_seconds, step_seconds
from gpu_receipts.optim.pipeline.planning.costs import Cost, Costs, Stopwatch
from gpu_receipts.optim.pipeline.planning.memory import largest_models, pipeline_bytes, replica_bytes
from gpu_receipts.optim.pipeline.planning.tune import Layout, Planner, winner
from gpu_receipts.optim.pipeline.tracing.timeline import Span, busy_seconds, with_transfers
from gpu_receipts.receipts.families.pipeline import ideal_bubble

FREE = Link(float("inf"), 0.0)
LAYER = Cost(forward=1, backward=2, inputs=1, weights=1)


def costs(output_layers=0.0, activation_bytes=0, tied_bytes=0):
    return Costs(Cost(), LAYER, LAYER * output_layers, activation_bytes, tied_bytes)


def config(*overrides):
    return compose(["experiment=pipeline", *overrides])


USUAL = config()


def machine(host="a", cores=8, gpus=0):
    return Machine(host=host, cores=list(range(cores)), physical_cores=cores, gpus=list(map(str, range(gpus))))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("pipeline.ranks=1", "pipeline.ranks: should be greater than or equal to 2"),
        ("pipeline.micro_batches=8", "such as workload.batch_size=24"),
        ("++arm.gpipe.micro_batch=3", "arm.gpipe.micro_batch must divide workload.batch_size 20"),
        ("++arm={1f1b:{partition:[3,3]}}", "holds 6 layers, and the model has 8"),
        ("++arm.gpipe.partition=[3,3,2]", "is for 3 ranks, not 2"),
        ("++arm.interleaved.partition=[4,0,2,2]", "every stage but the first and the last needs a layer"),
        ("++arm.gpipe.partition=[4.3,3.7]", "expected whole or half layers"),
        ("++arm.tuned.partition=[4,4]", "a list of layers needs a named schedule"),
        ("++arm.deepspeed.schedule=gpipe", "deepspeed runs only 1f1b"),
        ("++arm.ddp.kernels=true", "bypass the gradient hooks"),
        ("++arm.single.schedule=1f1b", "single has no schedule or partition"),
    ],
)
def test_an_impossible_setting_is_refused_before_launch(override, words, tmp_path, capsys):
    assert main(["run", "experiment=pipeline", "data.max_tokens=2000", f"out={tmp_path}", override]) == 2
    assert words in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_too_few_layers_or_micro_batches_make_only_that_arm_unsupported():
    one = config("pipeline.micro_batches=1")
    with pytest.raises(Unsupported, match="1f1b on 2 ranks needs at least 2 micro-batches a step, and there are 1"):
        one.plans(one.arm["1f1b"], 8, 20)
    with pytest.raises(Unsupported, match="interleaved on 2 ranks needs at least 4 layers, and the model has 3"):
        one.plans(one.arm["interleaved"], 3, 1)
    assert one.plans(one.arm["tuned"], 8, 20) == [Plan("gpipe", (4, 4))]
    assert one.plans(one.arm["tuned"], 3, 1) == [Plan("1f1b", (2, 1))]


@pytest.mark.parametrize(("batch_size", "sequences"), [(20, 1), (80, 4), (64, 4), (7, 1), (23, 1), (1, 1)])
def test_the_default_micro_batches_divide_the_batch_and_are_near_20(batch_size, sequences):
    assert config(f"workload.batch_size={batch_size}").shared_micro_batch == sequences


@given(st.integers(1, 2000), st.integers(2, 8))
def test_a_search_tries_a_few_sizes_that_divide_the_batch(batch_size, ranks):
    workload, pipeline = (
        USUAL.workload.model_copy(update={"batch_size": batch_size}),
        USUAL.pipeline.model_copy(update={"ranks": ranks}),
    )
    changed = USUAL.model_copy(update={"workload": workload, "pipeline": pipeline})
    sizes = changed.micro_batch_sizes
    assert changed.shared_micro_batch in sizes and len(sizes) <= 7 and not any(batch_size % size for size in sizes)


def test_tuned_and_deepspeed_search_the_same_micro_batches_unless_their_number_is_stated():
    def sizes(config, name):
        return sorted({size for _, size in config.layouts(config.arm[name], 8)})

    assert sizes(USUAL, "tuned") == sizes(USUAL, "deepspeed") == [1, 2, 4, 5, 10]
    assert sizes(USUAL, "1f1b") == sizes(USUAL, "kernels") == [1]
    assert sizes(config("pipeline.micro_batches=5"), "tuned") == [4]


def test_a_link_is_stated_or_else_measured_or_else_assumed():
    unstated, measured = USUAL.pipeline.projection, Link(5e9, 1e-5, 3e9)
    assert link_for(unstated, measured) == (measured, "measured")
    assert link_for(unstated, None) == (Link(12e9, 30e-6), "assumed")
    assert link_for(unstated.model_copy(update={"link_gb_per_s": 2}), measured) == (Link(2e9, 1e-5), "stated")


def test_each_rank_gets_a_gpu_if_there_are_enough_and_cores_of_its_own_if_not():
    auto = USUAL
    assert [(seat.gpu, seat.shared) for seat in seats(auto, [machine(gpus=2)])] == [(0, False), (1, False)]
    assert [seat.gpu for seat in seats(auto, [machine("a", gpus=1), machine("b", gpus=1)])] == [0, 0]
    assert [seat.gpu for seat in seats(config("device=cuda:2"), [machine(gpus=4)])] == [2, 3]
    for machines in ([machine(gpus=1)], [machine(), machine()]):
        found = [(seat.gpu, seat.cores, seat.shared) for seat in seats(auto, machines)]
        assert found == [(None, [0, 1, 2, 3], False), (None, [4, 5, 6, 7], False)]


@pytest.mark.parametrize(("device", "home"), [("cuda", machine(gpus=1)), ("cpu", machine(cores=1))])
def test_sharing_a_device_is_opt_in(device, home, monkeypatch):
    monkeypatch.setattr("torch.distributed.is_nccl_available", lambda: True)
    strict, shared = config(f"device={device}"), config(f"device={device}", "pipeline.share_device=true")
    with pytest.raises(Unsupported, match=r"pipeline\.share_device=true"):
        require_room(strict, seats(strict, [home])[0])
    taken = seats(shared, [home])
    require_room(shared, taken[0])
    hosts = {environment(seat).get("NCCL_HOSTID") for seat in taken}
    assert hosts == ({"rank-0", "rank-1"} if device == "cuda" else {None})


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(1, 12))
def test_a_setting_that_is_accepted_runs_every_task_once(schedule, ranks, count):
    try:
        require_micro_batches(schedule, ranks, count)
    except Unsupported:
        return
    plan = Plan.even(schedule, ranks, 11)
    kinds = ["forward", "backward", *["weights"] * (schedule == "zero-bubble")]
    for rank, order in enumerate(task_order(schedule, ranks, count)):
        assert sorted(order) == sorted(itertools.product(kinds, plan.stages_of(rank), range(count)))
    assert [layer for stage in range(plan.stages) for layer in plan.layers(stage)] == list(range(11))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ranks", [2, 4])
def test_equal_stages_and_free_transfers_give_the_ideal_bubble(schedule, ranks):
    seconds = step_seconds(Plan.even(schedule, ranks, 8), 20, costs(), FREE)
    assert 1 - 20 * 8 * 3 / (ranks * seconds) == pytest.approx(ideal_bubble(schedule, ranks, 20)[0])


def test_transfers_cost_their_latency_and_their_bytes():
    sizes, link = costs(activation_bytes=100, tied_bytes=1000), Link(100.0, 0.5)
    assert step_seconds(Plan("sequential", (1, 1)), 4, sizes, link) == 4 * (6 + 2 * 1.5) + (10.5 - 2 + 0.5) + 2 * 0.5


def test_a_tied_gradient_hides_behind_the_last_backward_pass_unless_the_cores_carry_it():
    plan, sizes = Plan("1f1b", (1, 1)), costs(tied_bytes=200)
    untied = step_seconds(plan, 4, costs(), Link(100.0, 0.0))
    assert step_seconds(plan, 4, sizes, Link(100.0, 0.0)) == untied
    assert step_seconds(plan, 4, sizes, Link(100.0, 0.0, on_cores=True)) == untied + 2


def test_data_parallelism_pays_for_the_reduction_that_outlasts_the_backward_pass():
    sizes = Costs(Cost(parameters=10), replace(LAYER, update=0.5, parameters=20), Cost(), 0, 0)
    # 50 parameters are 200 bytes, which two ranks all-reduce in 20 s. Two passes take 12 s, and the last backward 4.
    link = Link(1e9, 0.0, reduce_bytes_per_s=10.0)
    assert data_parallel_seconds(2, 2, 2, sizes, link, sharded=False) == 12 + (20 - 4) + 1
    assert data_parallel_seconds(2, 2, 2, sizes, replace(link, on_cores=True), sharded=False) == 12 + 20 + 1
    assert data_parallel_seconds(2, 2, 2, sizes, link, sharded=False, bf16=True) == 12 + (10 - 4) + 1


def test_a_sharded_step_hides_its_transfers_behind_both_passes(monkeypatch):
    monkeypatch.setattr("gpu_receipts.optim.pipeline.planning.balance.BUCKET_ELEMENTS", 20)
    sizes = Costs(Cost(parameters=10), replace(LAYER, update=0.5, parameters=20), Cost(parameters=10), 0, 0)
    in_bf16, link = replace(sizes, state_bytes=18), Link(1e9, 0.0, reduce_bytes_per_s=10.0)

    def after_the_passes(passes, sizes, link=link):
        return data_parallel_seconds(4, 2, passes, sizes, link, sharded=True) - 12 * passes

    # One way, a layer takes 4 s and each end 2. The backward pass hides 8 s, and three layers' forward passes 3.
    # The first weights leave after 0.3 s of the update, which are those of the embedding and one layer.
    assert after_the_passes(2, sizes) == pytest.approx((20 - 8) + 0.3 + (20 - 3))
    assert after_the_passes(2, sizes, replace(link, on_cores=True)) == 20 + 1 + 20
    assert after_the_passes(2, in_bf16) == pytest.approx((20 - 8) + 0.3 + (11 - 3))
    assert after_the_passes(1, in_bf16) == pytest.approx((12 - 8) + 0.3 + (11 - 3))
    # On a quick link only the embedding and the layer next to it are left, both ways.
    assert after_the_passes(1, sizes, replace(link, reduce_bytes_per_s=80.0)) == pytest.approx(0.75 + 0.3 + 0.75)
    # A long update hides the first weights' 6 s, and no more: the others have yet to be made.
    slow = replace(sizes, layer=replace(sizes.layer, update=50))
    assert after_the_passes(2, slow) == pytest.approx((20 - 8) + 100 + (20 - 6 - 3))


def test_a_compiled_step_shortens_the_projection_of_every_way_that_can_compile_too():
    class Parts(Stopwatch):
        def costs(self, sizes, rounds, between):
            between()
            return {1: replace(costs(), layer=LAYER * (0.75 if self.options(1).compile else 1) + Cost(parameters=1))}

    def projected(compiled):
        watch = Parts(SimpleNamespace(layers=4), {}, lambda size: StepOptions(), None, None, 2)
        outlook = Outlook(micro_batch=2, step_seconds=20, tokens=4, layouts=[], together=True)
        settings = config("workload.batch_size=4", "pipeline.projection.devices=[2]")
        found = Projector(settings, outlook, watch, True, 2**40).project(FREE, lambda: 20, compiled)
        return {(row["schedule"], "compile" in row): row["step_seconds"] for row in found["rows"]}

    plain, compiled = projected(False), projected(True)
    assert (plain.pop(("data-parallel", False)), compiled.pop(("data-parallel", True))) == (24, 18)
    assert compiled == plain | {(way, True): 0.75 * plain[way, False] for way in ("1f1b", "interleaved")}


@pytest.mark.parametrize(("rival", "compiled"), [([1.1, 2.2, 2.0], True), ([0.9, 1.8, 9.0], False)])
def test_compiled_blocks_must_win_most_of_their_turns(rival, compiled):
    plain = {"schedule": "zero-bubble", "partition": [1, 1, 1, 1], "micro_batch": 2, "step_seconds": [5.0]}
    duel = plain | {"schedule": "interleaved", "compile": True, "step_seconds": [1.0, 2.0, 3.0], "rival_seconds": rival}
    layout, found = search._best([plain, duel])
    assert (found, layout.plan.schedule) == (compiled, "interleaved" if compiled else "zero-bubble")


def test_a_tied_embedding_in_bf16_leaves_only_its_rows_to_wait_for(monkeypatch):
    monkeypatch.setattr("gpu_receipts.optim.pipeline.planning.balance.BUCKET_ELEMENTS", 20)
    ends, link = Cost(parameters=40, update=1), Link(80.0, 0.0)
    tied = Costs(ends, replace(LAYER, update=0.5, parameters=20), ends, 0, 160, tied_row_bytes=20, state_bytes=18)
    assert data_parallel_seconds(4, 2, 1, tied, link, sharded=True) == 12 + (0.25 + 0.125) + (1 + 1)
    assert replica_bytes(4, tied, 2) == 14 * 80 + 20 * 40
    assert replica_bytes(4, tied, 8) == 11 * 120


@given(st.integers(10**4, 2 * 10**4), st.integers(2, 4), st.integers(0, 300))
def test_the_largest_model_of_each_way_fits_and_one_more_layer_does_not(capacity, ranks, kept):
    sizes = Costs(Cost(parameters=50), Cost(parameters=20, kept_bytes=kept), Cost(parameters=50), 0, 0)
    depths = {way: (count - 100) // 20 for way, count in largest_models(capacity, ranks, sizes, True).items()}
    for way, shards in (("single", 1), ("data_parallel", ranks)):
        assert replica_bytes(depths[way], sizes, shards) <= capacity < replica_bytes(depths[way] + 1, sizes, shards)
    if ranks == 2:
        fullest = [
            min(max(pipeline_bytes(Plan("1f1b", (at, depth - at)), 2, sizes)) for at in range(depth))
            for depth in (depths["pipeline"], depths["pipeline"] + 1)
        ]
        assert fullest[0] <= capacity < fullest[1]


def test_1f1b_holds_as_many_micro_batches_as_there_are_stages_ahead():
    assert [most_in_flight(Plan.even("1f1b", 4, 8), stage, 20) for stage in range(4)] == [4, 3, 2, 1]
    assert most_in_flight(Plan.even("gpipe", 4, 8), 3, 20) == 20


@given(st.integers(2, 3), st.integers(3, 12), st.floats(0, 6))
def test_balancing_finds_the_best_of_all_partitions(ranks, layers, output_layers):
    def seconds(plan):
        return step_seconds(plan, 8, costs(output_layers), FREE)

    splits = (split for split in itertools.product(range(layers + 1), repeat=ranks) if sum(split) == layers)
    best = min(seconds(Plan("1f1b", split)) for split in splits if 0 not in split[:-1])
    assert seconds(balance(Plan.even("1f1b", ranks, layers), 8, costs(output_layers), FREE)) == pytest.approx(best)


def test_a_heavy_output_layer_gets_fewer_layers_and_a_slow_schedule_no_trial():
    layouts = [Layout(Plan.even(schedule, 2, 12), 1) for schedule in ("sequential", "1f1b")]
    assert list(Planner(20, {1: costs(output_layers=4)}, FREE).short_list(layouts)) == [(Plan("1f1b", (8, 4)), 1)]


def test_an_output_layer_as_heavy_as_one_layer_is_balanced_by_half_a_layer():
    halves = replace(costs(output_layers=1), attention=LAYER * 0.5)
    assert balance(Plan.even("1f1b", 2, 8), 20, halves, FREE).partition == (4.5, 3.5)


def test_the_search_weighs_the_cost_of_small_micro_batches_against_the_bubble_and_memory():
    sized = {size: replace(costs(), layer=LAYER * (size + 1) + Cost(kept_bytes=size)) for size in (1, 2, 4, 10)}
    layouts = [Layout(Plan.even("1f1b", 2, 8), size) for size in sized]
    # (20 / size + 1) * (size + 1) is 42, 33, 30 and 33, and the first rank holds 9 * size bytes.
    best = [next(iter(Planner(20, sized, FREE, room).short_list(layouts))).micro_batch for room in (99, 18, 1)]
    assert best == [4, 2, 1]


def test_a_trial_overrules_the_prediction_only_by_a_clear_lead():
    steady = [[0.802], [0.797], [0.95]], [[0.9], [0.8], [0.79]], [[], []]
    assert [winner(trials) for trials in steady] == [0, 1, 0]
    assert winner([[0.9, 0.8, 1.0], [0.7, 0.82, 0.9]]) == 0
    assert winner([[0.9, 0.86, 1.0], [0.7, 0.82, 0.9]]) == 1


def test_waiting_for_a_finished_result_is_a_transfer_and_is_not_busy_time():
    timeline = with_transfers([Span(1, "forward", 1, 0, 3.0, 4.0), Span(0, "forward", 0, 0, 0.0, 2.0)], 2)
    assert timeline[1] == Span(1, "transfer", 1, 0, 2.0, 3.0)
    assert [busy_seconds(timeline, rank) for rank in (0, 1)] == [2.0, 1.0]


def test_a_hang_is_blamed_on_the_link_only_when_every_rank_waits():
    first, second = (Pulse(rank=rank, state="waiting") for rank in (0, 1))
    assert "NCCL_P2P_DISABLE=1" in diagnose([first, second])
    assert diagnose([first, Pulse(rank=1, where="a.b")]) == "rank 1 was still busy in a.b, while rank 0 waited"
    assert diagnose([Pulse(rank=0), Pulse(rank=1)]) is None


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda: wait_for([threading.Barrier(1)]), True),
        (lambda: wait_tensor(torch.ones(1)), True),  # as FSDP2 waits while it clips
        (lambda: torch.ops.aten.neg(torch.ones(1)), False),
    ],
)
def test_a_rank_counts_as_waiting_in_a_transfer_and_in_no_other_operation(call, waits):
    verdicts = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("wait_for", "__call__", "redispatch"):
            verdicts.add(waits_for_a_rank(frame, idle=True))

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(before)
    assert verdicts == {waits}


def test_an_arm_that_spilled_gets_no_gain():
    layout = {"micro_batch": 1, "partition": [1, 1]}
    arms = [
        arm("sequential", role="baseline", details={"schedule": "sequential", **layout}),
        arm("gpipe", 1800, details={"schedule": "gpipe", **layout}),
        arm("1f1b", 1900, details={"schedule": "1f1b", **layout}, device_memory_bytes=2**29),
    ]
    stored = config("arms=[sequential,gpipe,1f1b]", "data.max_tokens=64").stored()
    made = receipt(*arms, family="pipeline", config=stored)
    assert [one.name for one in made.arms if "gains" in one.details] == ["gpipe"]
