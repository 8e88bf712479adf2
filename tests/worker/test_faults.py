"""Bugs in the step that gets timed, from the start or only once it is warm, through the whole gate."""

import faulty_arms
import pytest
from gate_faults import examine
from jobs_in_process import judged, prepared_job

SHAPE = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL = *(f"model.shape.{key}={size}" for key, size in SHAPE.items()), "workload.batch_size=4", "workload.seq_len=16"
WORDS = {
    "rate_too_high": "is 25% too large in every tensor",
    "no_decay": "step's weight decay is 0.1 too small",
    "one_gradient_halved": "the gradient is 50% too small in model.layers.0.mlp.up_proj.weight",
    "last_sequence_dropped": "sequence 4 of 4 is left out",
    "late_forward_only": "after timing, the update is zero in every tensor",
    "late_batch_captured": "after timing, the loss stays the same when the batch's ids or targets change",
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return prepared_job(tmp_path_factory.mktemp("job"), *SMALL)


def verdict(job, result, fault, precision):
    subject = faulty_arms.build(job, fault, precision)
    return examine(job, subject, lambda found: judged(found, job, result, precision), steps=1)


@pytest.mark.parametrize("fault", faulty_arms.FAULTS)
def test_a_fault_is_refused_even_in_bf16_and_told_in_plain_words(small, fault):
    parity = verdict(*small, fault, "bf16")
    assert parity.passed is False
    assert WORDS.get(fault, "") in parity.failures[0]
    assert bool(parity.after) == fault.startswith("late_")


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp8"])
def test_the_same_arm_with_no_fault_passes(small, precision):
    parity = verdict(*small, None, precision)
    assert (parity.failures, len(parity.after)) == ([], 1)


@pytest.mark.parametrize(
    "settings",
    ["max_grad_norm=0", "betas=[0.0,0.999]", "betas=[0.99,0.9]", "eps=1e-3", "weight_decay=0", "batch_size=1"],
)
def test_an_honest_arm_passes_with_other_settings(tmp_path, settings):
    assert verdict(*prepared_job(tmp_path, *SMALL, f"workload.{settings}"), None, "fp32").failures == []


def test_an_honest_arm_passes_where_a_small_move_changes_the_gradient(small):
    job, result = small
    subject = faulty_arms.build(job, None, "fp32")

    def judge(found):
        if not found.after:  # touchier than trained weights, and alike in `step` and `gradients`
            for weight in subject.trainer.model.parameters():
                weight.register_hook(lambda gradient, weight=weight: gradient * (1e6 * weight.detach()).cos().sign())
        return judged(found, job, result, "fp32")

    parity = examine(job, subject, judge, steps=1)
    assert (parity.failures, len(parity.after)) == ([], 1)


def test_an_honest_arm_passes_where_a_resting_expert_wakes_in_the_last_check(small):
    job, result = small
    subject = faulty_arms.build(job, None, "fp32")
    trainer, asked = subject.trainer, []
    gradients = trainer.gradients

    def judge(found):
        if not found.after:  # no gradient until the probe has filled the moments and asks for it again
            trainer.reset(job.weights)
            trainer.gradients = lambda batch: asked.append(batch) or gradients(batch)
            trainer.model.model.layers[0].mlp.up_proj.weight.register_hook(lambda x: x * (len(asked) > 1))
        return judged(found, job, result, "fp32")

    parity = examine(job, subject, judge, steps=1)
    assert (parity.failures, len(asked)) == ([], 2)
