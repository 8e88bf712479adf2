"""How format 2's limits follow from the control."""

import pytest
from gate_evidence import EVIDENCE
from hypothesis import given
from hypothesis import strategies as st

from gpu_receipts.receipts.evidence import Evidence, Parity
from gpu_receipts.receipts.gate import format_2, limits


def off_by(error, norm=1.0, other=0.0):
    """Evidence whose gradient of `w` has this relative error and norm, and whose `b` has the error `other`."""
    gradients = {"w": [norm, 1 + error, -1 + error], "b": [1e-3, 1e-3 * (1 + other), -1e-3 * (1 + other)]}
    return EVIDENCE | {"gradients": gradients}


def judge(found, control, precision="bf16"):
    return format_2.judge(Parity(**found), Evidence(**off_by(0)), control and Evidence(**control), precision)


@pytest.mark.parametrize(("control", "limit"), [(0, 0.02), (0.01, 0.04), (0.05, 0.2), (0.2, 0.3), (None, 0.3)])
def test_the_limit_is_four_times_the_controls_error_between_a_floor_and_a_ceiling(control, limit):
    control = None if control is None else off_by(control)
    assert judge(off_by(0), control).limits["gradients"] == pytest.approx(limit, rel=1e-3)
    assert [judge(off_by(share * limit), control).passed for share in (0.95, 1.05)] == [True, False]


@given(st.floats(0, 1e6), st.floats(0, 1e6), st.sampled_from(list(limits.CEILINGS)))
def test_no_control_lifts_a_limit_past_its_ceiling(error, norm, precision):
    found = judge(off_by(0), off_by(error, norm), precision).limits
    assert all(found[check] <= ceiling for check, ceiling in limits.CEILINGS[precision].items())


def test_a_control_over_the_ceiling_blames_the_precision():
    assert judge(off_by(0.4), off_by(0.5), "fp8").failures[0] == (
        "fp8 itself changes this training: even with plain Transformers the gradient is off by 50% (ceiling 30%)"
    )
    assert "itself" not in " ".join(judge(off_by(0.4), off_by(0.05), "fp8").failures)


def test_noise_that_changes_one_norm_of_the_control_may_hit_any_tensor():
    found = off_by(0, other=0.3)
    assert [judge(found, off_by(0.01, norm)).passed for norm in (1.0, 1.05)] == [False, True]


def test_an_arm_with_no_evidence_of_its_step_fails():
    assert judge(off_by(0) | {"step": None}, off_by(0)).failures == [
        "there is no evidence that step does what gradients and apply do"
    ]
