import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation import arm, receipt, saved, stopped

from gpu_receipts.receipts import ranking
from gpu_receipts.receipts.compare import compare, outcome, regressions
from gpu_receipts.receipts.evidence import Parity
from gpu_receipts.receipts.schema import Data, Environment

pytestmark = pytest.mark.usefixtures("alone")

RATES = st.floats(1, 1e6)
NOISE = st.floats(0, 0.3)


def pair(candidate, **changes):
    return receipt(arm("plain", 1000, "baseline"), *filter(None, [candidate]), **changes)


@pytest.fixture
def against(call):
    """Compares a receipt with one whose candidate makes 2,000 tokens/s."""
    return lambda later, *flags: call(
        "compare", saved(pair(arm("fast", 2000)), "a.json"), saved(later, "b.json"), *flags
    )


def test_each_arms_change_and_what_differs_around_it(against):
    later = pair(arm("fast", 3000), environment=Environment(packages={"torch": "2.14"}, variables={"NCCL_X": "1"}))
    later.config["arm"]["fast"]["micro_batch"] = 4
    done = against(later)
    assert done.status == 0
    assert done.row("fast", "faster").startswith("fast 2,000 3,000 1.50x (1.46 to 1.54) faster")
    assert "no difference" in done.row("plain", "1,000")
    for text in (
        "torch: 2.13 -> 2.14",
        "NCCL_X: unset -> 1",
        "fast.micro_batch: unset -> 4",
        "gpu: 1 x Card A -> unset",
    ):
        assert text in done.out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"batch_size": 16}, "workload.batch_size: 8 -> 16"),
        ({"family": "hybrid"}, "family: native -> hybrid"),
        ({"data": Data(source="text", sha256="a" * 64, tokens=9, whole=True)}, "data: unset -> aaaa"),
    ],
)
def test_different_workloads_are_not_ranked(against, changes, cause):
    done = against(pair(arm("fast", 2000), **changes))
    assert cause in done.refusal
    assert not done.out


def test_a_claim_has_nothing_to_compare(call):
    assert "reported" in call("compare", "pipeline-1f1b", "amd-opencl-hybrid").refusal


@pytest.mark.parametrize(
    ("later", "status", "said"),
    [
        (pair(arm("fast", 2500)), 0, "No regression over 5%"),
        (pair(arm("fast", 1920)), 0, "No regression over 5%"),
        (pair(arm("fast", 1800)), 1, "fast is 10.0% slower"),
        (pair(arm("fast", 1800, noise=0.2)), 0, "fast may be up to 46% slower"),
        (pair(stopped("fast", "oom")), 1, "fast went from ok to oom"),
        (pair(arm("fast", 9000, parity=Parity(losses=[9.0], precision="fp32"))), 1, "ok to parity_failed"),
        (pair(None), 1, "fast went from ok to absent"),
        (pair(arm("fast", 2000), complete=False), 1, "incomplete"),
    ],
)
def test_a_threshold_makes_the_status_a_gate(against, later, status, said):
    done = against(later, "--threshold", "5%")
    assert done.status == status
    assert said in done.out
    assert against(later).status == 0


def test_a_gate_with_nothing_to_defend_is_refused(call):
    path = saved(receipt(stopped("plain", "failed", "baseline")), "a.json")
    assert "would check nothing" in call("compare", path, path, "--threshold", "5").refusal


@pytest.mark.parametrize("value", ["-1", "100", "nan", "five"])
def test_a_threshold_must_be_a_percentage(call, value):
    with pytest.raises(SystemExit, match="2"):
        call("compare", "a.json", "b.json", f"--threshold={value}")


@pytest.mark.parametrize(("noise", "said"), [(0.005, "no difference"), (0.1, "inconclusive")])
def test_only_a_narrow_interval_reads_no_difference(against, noise, said):
    done = against(pair(arm("fast", 2000, noise=noise)))
    assert (said in done.row("fast"), "measure both with protocol.rounds=" in done.out) == (True, noise > 0.05)


def test_intervals_that_would_agree_with_anything_reproduce_nothing():
    answer, reasons = outcome(compare(pair(arm("fast", 2000)), pair(arm("fast", 1500, noise=0.5))))
    assert (answer, "protocol.rounds=" in reasons[1]) == ("inconclusive", True)


@given(RATES, RATES, NOISE, NOISE)
def test_a_change_is_the_inverse_of_the_change_back(old, new, old_noise, new_noise):
    a, b = pair(arm("fast", old, noise=old_noise)), pair(arm("fast", new, noise=new_noise))
    there, back = compare(a, b).changes[1], compare(b, a).changes[1]
    assert there.ratio.middle == pytest.approx(new / old)
    assert there.ratio.interval == pytest.approx([1 / back.ratio.high, 1 / back.ratio.low])
    assert regressions(compare(a, a), 0.0) == []
    assert outcome(compare(a, a))[0] != "differs"


@given(st.lists(st.tuples(RATES, NOISE, st.sampled_from([8, 16])), min_size=1, max_size=5))
def test_a_winner_is_clear_of_every_rival_in_its_own_workload(jobs):
    made = [receipt(arm(f"a{at}", rate, noise=noise), batch_size=size) for at, (rate, noise, size) in enumerate(jobs)]
    rankings = ranking.rank(made)
    assert len(rankings) == len({size for *_, size in jobs})
    for one in rankings:
        best, *rivals = one.entries
        assert len({entry.receipt.config["workload"]["batch_size"] for entry in one.entries}) == 1
        clear = bool(rivals) and all(compared(best, rival) == "faster" for rival in rivals)
        assert (one.outcome() == f"Winner: {best.arm.name}.") == clear


def compared(best, rival):
    """The verdict that one receipt of the two arms would give."""
    return receipt(rival.arm.model_copy(update={"role": "baseline"}), best.arm).arms[1].verdict


def test_one_lucky_repeat_wins_nothing():
    (one,) = ranking.rank(receipt(arm("same", rate), arm("rival", 1100)) for rate in (1000, 1500))
    assert one.outcome().startswith("No winner")


def test_a_ranking_says_when_its_machines_differ():
    (one,) = ranking.rank([receipt(arm("a", 1000)), receipt(arm("b", 2000), gpu="Card B")])
    assert one.outcome() == "Winner: b. These ran on different hardware: 1 x Card B; 1 x Card A."
