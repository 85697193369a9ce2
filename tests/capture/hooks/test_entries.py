"""Entries under plain pytest, where the hooks come after the tests have imported their comparators."""

import pytest

# Each of these differs by 0.25, or by four times the reference's error.
GOVERNED = {
    *("test_same", "test_same_by_ratio[8]", "test_same_by_ratio[2000]", "test_rtol_equal", "test_rtol_equal_bfloat16"),
    *("test_almost_equal", "test_approx", "test_approx_list", "test_approx_array", "test_approx_mapping"),
    *("test_own", "test_own_returning", "test_own_calling_others", "test_own_choosing_its_tolerance"),
    *("test_own_with_a_tensor_named_self", "test_own_with_a_test_case_named_self"),
}


def passed(done):
    return {line.rpartition("::")[2] for line in done.stdout.splitlines() if line.startswith("PASSED")}


@pytest.mark.parametrize(
    ("atol", "rtol", "multiplier", "gained"), [(10, 0, 4.1, GOVERNED), (0.1, 0.2, 4.1, GOVERNED), (0.2, 0, 3.9, set())]
)
def test_entries_reach_tolerances_and_nothing_else(make_project, plain, atol, rtol, multiplier, gained):
    project = make_project()
    project.entries(
        {"test": "*", "atol": atol, "rtol": rtol}, {"test": "*", "check": "same(*", "multiplier": multiplier}
    )
    assert passed(project.pytest("-rp")) == passed(plain) | gained
