"""What a result says to do with a second device, and where it says that the time went."""

import pytest
from simulation import arm, receipt, stopped

from gpu_receipts.experiments.families import compose
from gpu_receipts.receipts import table
from gpu_receipts.receipts.conclusion import conclusion
from gpu_receipts.receipts.families.pipeline import Entrant, checks_of
from gpu_receipts.receipts.families.pipeline_advice import advice, losses

CONFIG = compose(["experiment=pipeline", "data.max_tokens=64"]).stored()
STAGED = {"engine": "torch", "ranks": 2, "schedule": "1f1b", "partition": [4, 4], "micro_batch": 1}
REPLICAS = {"engine": "ddp", "ranks": 2, "micro_batch": 10}


def run(*others, **single):
    alone = arm("single-tuned", 1000, role="peer", details={"engine": "single", "micro_batch": 20} | single)
    return made_of(alone, *others)


def made_of(*arms):
    return receipt(*arms, family="pipeline", config=CONFIG)


def projected(**gains):
    rows = [{"devices": 2, "schedule": name, "tokens_per_s": 1000 * gain} for name, gain in gains.items()]
    rows = [row | {"memory_bytes": [2**20] * 2} for row in rows]
    return {"formula": "", "inputs": {"micro_batch": 1, "tokens_per_step": 1280}, "rows": rows}


@pytest.mark.parametrize(
    ("staged", "replicas", "choice"),
    [
        (1500, 1900, "Use data parallelism on 2 devices: "),
        (1900, 1500, "Use a pipeline on 2 devices: "),
        (1800, 1800, "Use 2 devices, either way: "),
        (700, 900, "Use one device: "),
    ],
)
def test_a_result_opens_with_the_way_that_was_fastest(staged, replicas, choice):
    made = run(arm("tuned", staged, details=STAGED), arm("ddp", replicas, role="peer", details=REPLICAS))
    opening = table.render(made).renderables[0].plain
    assert opening.startswith(choice) and f"a pipeline gives {staged / 1000:.2f}x (tuned, " in opening
    assert conclusion(made).lower().startswith(f"pipeline: {opening.lower()}")


def test_projected_advice_says_so_and_passes_over_what_does_not_fit():
    rows = [
        {"devices": 2, "schedule": "data-parallel", "tokens_per_s": 1900, "memory_bytes": [9 * 2**30] * 2},
        {"devices": 2, "schedule": "1f1b", "tokens_per_s": 1600, "memory_bytes": [5 * 2**30, 2**30]},
        {"devices": 4, "schedule": "1f1b", "tokens_per_s": 3000},
    ]
    largest = {"devices": 2, "device_bytes": 2**33, "micro_batch": 1, "single": 4 * 10**8}
    largest |= {"data_parallel": 6 * 10**8, "pipeline": 11 * 10**8}
    inputs = {"micro_batch": 1, "tokens_per_step": 1280}
    choice, memory, sizes = advice(run(projection={"formula": "", "inputs": inputs, "rows": rows, "largest": largest}))
    assert choice.startswith("Use a pipeline on 2 devices") and choice.endswith("a pipeline gives 1.60x (projected).")
    assert "5.00 GiB with a pipeline (estimated)" in memory
    assert sizes.startswith(
        "From 600 million to 1.1 billion parameters only a pipeline fits; one device fits up to 400"
    )
    assert "without recomputation, offloading or sharded weights" in sizes


NO_OVERLAP = arm("sequential", 400, "baseline", details=STAGED | {"schedule": "sequential"})
PLAIN = arm("1f1b", 700, details=STAGED)
STAY = "Stay with one device, as no way to use 2 has a result"


@pytest.mark.parametrize(
    ("others", "opening", "ending"),
    [
        ([NO_OVERLAP], "Use a pipeline", "a pipeline gives 1.60x (projected)."),
        ([PLAIN], "Use a pipeline", "a pipeline gives 1.60x (projected)."),
        ([stopped("tuned", "unsupported")], "Use a pipeline", "a pipeline gives 1.60x (projected)."),
        ([stopped("ddp", "oom")], "Use a pipeline", "1.60x (projected); ddp ran out of memory."),
        ([NO_OVERLAP, stopped("tuned", "oom")], STAY, "result; tuned ran out of memory."),
        ([arm("tuned", 1900, details=STAGED, device_memory_bytes=2**29)], STAY, "result; tuned ran out of memory."),
        ([PLAIN, stopped("tuned", "parity_failed")], "Use one device", "less optimized); tuned failed parity."),
    ],
)
def test_a_way_is_projected_unless_a_like_arm_measured_it_or_one_failed(others, opening, ending):
    choice = advice(run(*others, projection=projected(sequential=1.7, interleaved=1.6)))[0]
    assert choice.startswith(opening) and choice.endswith(ending)


@pytest.mark.parametrize(
    "better",
    [
        arm("tuned", 3000, details=STAGED),
        arm("ddp", 3000, "peer", details=REPLICAS, features=["compile=true"]),
    ],
)
def test_a_second_device_gets_no_credit_for_optimizations_that_the_first_lacks(better):
    def said(**facts):
        return advice(made_of(arm("single", role="peer", details={"engine": "single"} | facts), better))

    assert said() == [f"Run single-tuned for advice, as no arm on one device was as optimized as {better.name}."]
    choice, *_, last = said(projection=projected(interleaved=1.6))
    assert choice.endswith("a pipeline gives 1.60x (projected).") and f"leaves out {better.name}" in last


@pytest.mark.parametrize("one", [[], ["compile=true"]])
@pytest.mark.parametrize("two", [[], ["compile=true"]])
def test_a_projection_is_held_only_against_ranks_that_compile_as_its_one_device_does(one, two):
    alone = arm("single-tuned", role="peer", details={"engine": "single"}, features=one)
    made = made_of(alone, arm("tuned-ddp", details=REPLICAS | {"engine": "sharded"}, features=two))
    assert bool(checks_of(made.arms[0], made)) == (one == two)


@pytest.mark.parametrize(("features", "factor"), [([], "schedule"), (["compile=true"], "total")])
def test_what_compiled_blocks_gain_is_not_put_down_to_the_schedule(features, factor):
    made = made_of(arm("tuned", details=STAGED, features=features), arm("kernels", details=STAGED))
    assert Entrant(made.arms[0], made).factor(Entrant(made.arms[1], made)) == factor


def test_a_whole_process_on_a_cpu_is_not_held_against_an_estimate_of_tensors():
    made = run(arm("tuned-ddp", 1500, details=REPLICAS), threads=1, projection=projected(interleaved=1.6))
    assert advice(made)[1] == "The fullest device holds 1.00 GiB with one device, 1.00 GiB with data parallelism."


def test_a_model_too_large_for_one_device_gets_the_way_that_ran():
    large = arm("single-tuned", role="peer", status="oom", reason="out of memory", samples=[])
    others = stopped("single", "unsupported", "peer"), arm("tuned", details=STAGED), stopped("ddp", "oom", "peer")
    (choice,) = advice(made_of(large, *others))
    assert choice.startswith("Use a pipeline: one device ran out of memory")
    assert choice.endswith("; ddp ran out of memory.")


def test_the_causes_add_up_to_what_is_missing_from_the_ideal():
    events = [[0, "forward", 0, 0, 0, 6], [1, "transfer", 1, 0, 1, 2], [1, "backward", 1, 0, 2, 10]]
    made = run(arm("tuned", 1200, details=STAGED | {"timeline": {"seconds": 10, "events": events}}))
    found = losses(made.arms[1], made)
    assert found == pytest.approx(
        dict.fromkeys(["filling and draining", "uneven ranks", "transfers", "slower work"], 0.1), abs=0.005
    )
    assert sum(found.values()) == pytest.approx(1 - 1.2 / 2, abs=0.005)
