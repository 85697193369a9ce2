"""The comparators of ExecuTorch, TransformerEngine and aiter, in each wording that their sources have had."""

import pytest

from support.logs import failed, report_of


def executorch(error, mean, peak, atol=0.001, dtype="float32"):
    mean = "" if mean is None else f", mean abs error: {mean}"
    return (
        f"Output 0 does not match reference output.\n\tGiven atol: {atol}, rtol: 0.001.\n"
        f"\tOutput tensor shape: torch.Size([64]), dtype: torch.{dtype}\n"
        f"\tDifference: max: -1e-06, abs: {error}{mean}.\n\t-- Model vs. Reference --\n\t Numel: 64, 64\n"
        f"\tMedian: 0.0, 0.0\n\t  Mean: 0.0, 0.0\n\t   Max: 900.0, 0.0\n\t   Min: 0.0, {-peak}\n"
    )


def aiter(outcome, error=0.03125):
    return (
        f"[aiter] [checkAllclose atol=0.02 rtol=0.01 \x1b[31m{outcome}\x1b[0m]\n"
        f"[aiter] -->max abs delta:{error}, delta details: 6.0% (60 of 1000) elements\n"
    )


WORST = {"max_abs": 0.25, "atol": None, "candidate": None}
CHECK = "NUMERICAL CHECK FAILED: "
INDEX = f"{CHECK}Outputs not close enough at index 7 with 8.25 vs 8.0 "
CATASTROPHE = "catastrophic error: max abs delta 7.1235, 6.0% (60 of 1000) elements mismatch"
WORDINGS = {
    "executorch": (executorch(0.02, 1e-4, 3.0, dtype="float16"), {"max_abs": 0.02, "rtol": 1e-3, "dtype": "float16"}),
    "executorch without a mean": (executorch(0.02, None, 3.0), {"max_abs": 0.02, "atol": 1e-3}),
    "executorch NaN": (executorch("nan", "nan", 3.0), {"cause": "nonfinite"}),
    "executorch integers": (executorch(1, 0.01, 500, dtype="int32"), {"cause": "exact"}),
    "executorch explained by pytest": (
        executorch(0.02, 1e-4, 3.0) + "assert False\n +  where False = <built-in method allclose>(a, b, atol=0.001)",
        {"max_abs": 0.02},
    ),
    "executorch shape": (
        "Output 0 shape torch.Size([2]) does not match reference output shape torch.Size([3])",
        {"cause": "exact"},
    ),
    "executorch booleans": (
        "Output 0 (bool tensor) does not match reference output.\n\tShape: torch.Size([9])\n\tMismatched count: 2 / 9",
        {"cause": "exact", "mismatched": 2, "total": 9},
    ),
    "executorch vulkan booleans": (
        "Output 0 does not match reference output.\n\tOutput tensor shape: torch.Size([9]), dtype: torch.bool\n"
        "\tReference tensor shape: torch.Size([9]), dtype: torch.bool\n\tMismatch count: 2 / 9",
        {"cause": "exact", "mismatched": 2, "total": 9},
    ),
    "engine, bare": ("Outputs not close enough.", {"cause": "unverified"}),
    "engine, flat": (
        "Outputs not close enough.Location of the maximum difference: 7 with 8.25 vs 8.0 (diff 0.25).",
        WORST,
    ),
    "engine, nested": (
        "Outputs not close enough in tensor at idx=1. Maximum difference at location [0, 7] with 0.5 vs 0.25 "
        "(diff 0.25).",
        WORST | {"cause": "excess"},
    ),
    "engine, difference": (f"{INDEX}(diff 0.25).", WORST),
    "engine, errors": (f"{INDEX}(abs error = 0.25 | rel error = 0.03125).", WORST),
    "engine, tolerances": (
        f"{INDEX}| rel. error = 0.03125 (tol = 0.02) | abs. error = 0.25 (tol = 0.001)",
        {"max_abs": 0.25, "max_rel": 0.03125, "atol": 0.001, "rtol": 0.02},
    ),
    "engine, count": (
        f"{CHECK}3/800 elements (0.3750%) exceed tolerances (rtol=0.01, atol=0.02). "
        "Max abs error: 0.031250, max rel error: 4.000000",
        {"mismatched": 3, "total": 800, "max_abs": 0.03125, "max_rel": 4, "atol": 0.02, "rtol": 0.01},
    ),
    "engine, zeros": (f"{CHECK}output is a zero-tensor but does not match reference!", {"cause": "excess"}),
    "engine, gradients": (f"{CHECK}Incorrect number of gradients, expected 3 but got 2.", {"cause": "exact"}),
    "engine, outputs": ("Unequal number of outputs.", {"cause": "exact"}),
    "engine, exact": ("Output mismatches in:\n    tensor at idx=0", {"cause": "exact"}),
    "engine, C++": (
        "1 mismatche(s) which is more than tolerable mismatch limit of 0.\nError in tensor out in rowwise direction.\n"
        "First mismatch at place [0, 7] (7): 8.25 vs 8",
        {"cause": "unverified", "mismatched": 1, "max_abs": None},
    ),
    "engine, C++ without a count": (
        "Error in tensor out\nMismatch at place [0, 7] (7): 8.25 vs 8",
        {"cause": "unverified", "max_abs": None},
    ),
    "engine, C++ in one line": ("4 mismatch(es) in tensor out (limit 3). First at 7: 8.25 vs 8", {"mismatched": 4}),
    "aiter": (aiter("failed!"), {"mismatched": 60, "total": 1000, "max_abs": 0.03125, "atol": 0.02, "rtol": 0.01}),
    "aiter NaN": (aiter("failed!", "nan"), {"cause": "nonfinite"}),
    "aiter warning": (aiter("warning!"), {"atol": 0.02, "candidate": None}),
    "aiter warning, misspelt": (aiter("waring!"), {"atol": 0.02, "candidate": None}),
    "aiter signed": (aiter("failed!").replace("abs ", ""), {"max_abs": 0.03125, "candidate": None}),
    "aiter exception": (CATASTROPHE, {"cause": "excess", "max_abs": 7.1235, "mismatched": 60}),
    "aiter log and exception": (aiter("catastrophic!", 7.123456) + CATASTROPHE, {"max_abs": 7.123456}),
}


@pytest.mark.parametrize("frame", [failed, "AssertionError: {}\n".format, lambda text: failed(text + "\nx" * 4000)])
@pytest.mark.parametrize("name", WORDINGS)
def test_wording(name, frame):
    message, expected = WORDINGS[name]
    (finding,) = report_of(frame(message)).findings
    assert {field: getattr(finding, field) for field in expected} == expected


@pytest.mark.parametrize(
    ("message", "offered"),
    [
        pytest.param(executorch(0.02, 1e-4, 3.0), True, id="one quantization step"),
        pytest.param(executorch(0.5, 1e-4, 2000.0), True, id="large values"),
        pytest.param(executorch(0.002, 1e-5, 0.002), False, id="as large as tiny values"),
        pytest.param(executorch(0.002, 1e-5, 0.0), False, id="expected zeros"),
        pytest.param(executorch(0.09, 0.024, 3.0), False, id="every element is 3% off"),
        pytest.param(executorch(20.0, 0.3, 2000.0), False, id="hidden by an outlier"),
        pytest.param(aiter("failed!"), True, id="a narrow miss"),
        pytest.param(aiter("failed!", 3.0), False, id="a wide miss"),
    ],
)
def test_candidates(message, offered):
    (finding,) = report_of(failed(message)).findings
    assert bool(finding.candidate) == offered


def test_what_aiter_logged_does_not_explain_another_exception():
    log = f"___ test_a ___\nE   RuntimeError: out of memory\n--- Captured stderr call ---\n{aiter('failed!')}"
    assert [finding.cause for finding in report_of(log).findings] == ["error"]


def test_what_aiter_logged_gets_no_candidate_since_another_assertion_may_have_failed():
    log = f"___ test_a ___\nE   assert [1, 2] == [2, 1]\n--- Captured stderr call ---\n{aiter('failed!')}"
    (finding,) = report_of(f"{log}FAILED a.py::test_a\n").findings
    assert (finding.max_abs, finding.candidate) == (0.03125, None)
    assert "may have failed for another reason" in finding.message


def test_checks_that_passed_are_no_mismatch():
    log = "[checkAllclose atol=0.01 rtol=0.01 passed~]\nNUMERICAL CHECK PASSED: abs. error = 0.001 (tol = 0.01)\n"
    assert report_of(f"{log}=== 2 passed in 1.0s ===").verdict == "pass"
