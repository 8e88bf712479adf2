"""Every schedule on the real engines, against one Transformers process. On a GPU, the ranks share it over NCCL."""

import itertools
import sys
from functools import cache

import forking
import pytest
import torch
from pipeline import scenarios
from pipeline.scenarios import CASES, COUNTS, LAYERS, LR, SETTINGS, Case, batch_of, copies, training_batches
from support import small_model, user_environment, worst_error

from gpu_receipts.experiments.harness import processes
from gpu_receipts.experiments.harness.processes import Command, Supervisor
from gpu_receipts.experiments.pipeline.placement import Seat, environment
from gpu_receipts.experiments.worker.reference import Reference
from gpu_receipts.optim.pipeline.order import task_order
from gpu_receipts.optim.pipeline.plan import Plan
from gpu_receipts.optim.pipeline.tracing.timeline import Span, with_transfers

EMBEDDING = "model.embed_tokens.weight"
every_case = pytest.mark.parametrize(("ranks", "case"), [(n, case) for n in CASES for case in CASES[n]], ids=str)
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def model(tied):
    return small_model(num_hidden_layers=LAYERS, head_dim=16, tie_word_embeddings=tied)


@cache
def launched(device, ranks):
    """What each rank saw, or the logs of a group that failed."""
    with Supervisor() as supervisor, pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            patch.setattr(processes, "subprocess", forking.from_a_server())
        argv = [sys.executable, "-P", "-m", scenarios.__name__, str(supervisor.scratch), device]
        folder, gpu = supervisor.scratch, 0 if device == "cuda" else None
        models = {tied: (model(tied).config.to_dict(), model(tied).state_dict()) for tied in (True, False)}
        torch.save(models, folder / "models.pt")
        commands = []
        for rank in range(ranks):
            seat = Seat(rank=rank, ranks=ranks, machines=1, host="", gpu=gpu, cores=[0], shared=True)
            variables = user_environment(TRITON_INTERPRET="0", **environment(seat))
            commands.append(Command(argv, folder / str(rank), variables))
        if supervisor.run(commands, 600):
            return "\n".join(command.log.read_text()[-6000:] for command in commands)
        return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def seen(device, ranks, key):
    found = launched(device, ranks)
    if isinstance(found, str):
        pytest.fail(found, pytrace=False)
    return [rank[str(key)] for rank in found]


@cache
def one_process(ranks, tied, packed):
    trainer = Reference(model(tied), SETTINGS)
    initial = copies(trainer.weights())
    gradients = [copies(trainer.gradients(batch_of(2 * count, count, packed))) for count in COUNTS[ranks]]
    losses = [float(trainer.step(batch, LR)) for batch in training_batches(ranks, packed)]
    return {"gradients": gradients, "losses": losses, "initial": initial, "weights": copies(trainer.weights())}


def error_of_parts(parts, whole):
    """The ranks hold every tensor between them, and each copy is held against the whole model's."""
    assert {name for part in parts for name in part} == whole.keys()
    return max(worst_error(part, {name: whole[name] for name in part}) for part in parts)


@every_case
def test_gradients_with_uneven_masks_equal_one_process(device, ranks, case):
    found = seen(device, ranks, case)
    for index, expected in enumerate(one_process(ranks, case.tied, case.packed)["gradients"]):
        error = error_of_parts([rank["gradients"][index] for rank in found], expected)
        assert error < 1e-5 if case.precision == "fp32" else 1e-4 < error < 0.1


@every_case
def test_five_clipped_steps_equal_one_process(device, ranks, case):
    found, expected = seen(device, ranks, case), one_process(ranks, case.tied, case.packed)
    exact = case.precision == "fp32"

    def update(weights):
        return {name: weight - expected["initial"][name] for name, weight in weights.items()}

    for rank in found:
        assert rank["losses"] == pytest.approx(expected["losses"], rel=1e-6 if exact else 5e-3)
    error = error_of_parts([update(rank["weights"]) for rank in found], update(expected["weights"]))
    assert error < (2e-3 if exact else 0.35)
    tied = [rank["weights"][EMBEDDING] for rank in found if EMBEDDING in rank["weights"]]
    assert len(tied) == (2 if case.tied and case.schedule != "zero-bubble" else 1)
    assert torch.equal(tied[0], tied[-1])


@every_case
def test_the_trace_holds_the_order_that_projections_assume(device, ranks, case):
    found = seen(device, ranks, case)
    traces = [[Span(*span) for span in rank["spans"]] for rank in found]
    for trace, expected in zip(traces, task_order(case.schedule, ranks, 2 * ranks), strict=True):
        assert tuple(span[1:4] for span in trace if span.kind != "optimizer") == expected
    timeline = with_transfers(itertools.chain(*traces), Plan(**found[0]["plan"]).stages)
    for before, after in itertools.pairwise(timeline):
        assert before.start <= before.end
        assert before.rank != after.rank or before.end <= after.start


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_stage_norms_of_3_and_4_are_both_scaled_by_a_fifth(device, engine):
    first, last = (rank[engine] for rank in seen(device, 2, "clip"))
    assert first == (5.0, pytest.approx([0.6]))
    assert last == (5.0, pytest.approx([0.6, 0.8]))


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_a_limit_of_zero_leaves_both_stages_unclipped(device, engine):
    assert [rank[engine] for rank in seen(device, 2, "no clip")] == [(5.0, [3.0]), (5.0, [3.0, 4.0])]


def test_activations_stay_flat_under_1f1b_and_grow_under_gpipe(device):
    first, last = seen(device, 2, "activations")
    one = first["sequential"][0]
    assert first["1f1b"] == pytest.approx([2 * one] * 3, rel=0.02)
    assert first[str(Case("1f1b", "deepspeed"))] == pytest.approx([2 * one] * 3, rel=0.02)
    assert first["gpipe"] == pytest.approx([4 * one, 8 * one, 16 * one], rel=0.02)
    assert last["1f1b"] == pytest.approx(last["sequential"], rel=0.02)


def test_what_cannot_run_is_refused_by_name(device):
    first, second = (dict(rank) for rank in seen(device, 2, "refusals"))
    assert first == second
    assert all("the same whole batch on all ranks" in first.pop(name) for name in ("batches", "tied batches"))
    assert "their tied embeddings differ" in first.pop("seeds")
    assert first == {
        "micro-batches": "1f1b on 2 ranks needs at least 2 micro-batches a step, and there are 1",
        "layers": "expected a plan for 6 layers on 2 ranks, found 2 layers on 2",
        "deepspeed": "DeepSpeed's engine runs 1f1b, not gpipe",
        "compile": "a pipeline stage does not take compile under zero-bubble, which splits its passes",
    }


def test_the_link_check_agrees_on_all_ranks_and_notices_changed_data(device):
    first, *others = seen(device, 3, "link")
    assert others == [first, first] and first["bytes_per_s"] > 0
    assert seen(device, 2, "corrupted")[0] == "data from rank 1 arrived changed; on GPUs, try NCCL_P2P_DISABLE=1"
