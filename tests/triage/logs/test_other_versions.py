"""Wordings of libraries and versions that aren't installed, as their sources format them."""

import pytest

from support.logs import failed, report_of

NEAR = "The difference between a[i] and b is 0.25, "
WORDINGS = {
    "torch 1.2": ("tensor(2.5000e-05, device='cuda:0') not less than or equal to 1e-05 : ", {"max_abs": 2.5e-5}),
    "torch 1.4": (
        "Not within tolerance rtol=0.001 atol=1e-05 at input[0, 1] (2.0 vs. 2.25) and 3 other locations (4.00%)",
        {"mismatched": 4, "max_abs": 0.25, "atol": 1e-5, "rtol": 1e-3},
    ),
    "torch 1.8 NaN": (
        "False is not true : Tensors failed to compare as equal!With rtol=0.001 and atol=1e-05, found 2 element(s) "
        "(out of 9) whose difference(s) exceeded the margin of error (including 1 nan comparisons). "
        "The greatest difference was nan (nan vs. 1.0), which occurred at index 4.",
        {"cause": "nonfinite", "mismatched": 2, "total": 9, "max_abs": "nan"},
    ),
    "torch 1.8 integers": (
        "False is not true : Tensors failed to compare as equal!Found 3 different element(s) (out of 4), "
        "with the greatest difference of 1 (1000 vs. 1001) occuring at index 2.",
        {"cause": "exact", "mismatched": 3, "total": 4, "max_abs": 1},
    ),
    "torch 1.8 scalar NaN": (
        "False is not true : Scalars failed to compare as equal! Found nan and 1.0 while comparing and either one "
        "is nan and the other isn't, or both are nan and equal_nan is False",
        {"cause": "nonfinite"},
    ),
    "torch 1.8 sizes": (
        "False is not true : Tensors failed to compare as equal!Attempted to compare equality of tensors with "
        "different sizes. Got sizes torch.Size([2]) and torch.Size([3]).",
        {"cause": "exact"},
    ),
    "torch 1.11 scalars": (
        "Scalars are not close!\n\nAbsolute difference: 0.002 (up to 0.001 allowed)\n"
        "Relative difference: 0.0004 (up to 0 allowed)",
        {"max_abs": 0.002, "max_rel": 0.0004, "atol": 0.001, "rtol": 0},
    ),
    "torch scalars, exact": (
        "Scalars are not equal!\n\nExpected 4 but got 5.\nAbsolute difference: 1\nRelative difference: 0.25",
        {"cause": "exact", "max_abs": 1, "max_rel": 0.25},
    ),
    "numpy 1.16": (
        "\nNot equal to tolerance rtol=1e-07, atol=0\n\nMismatch: 50%\nMax absolute difference: 1.e-06\n"
        "Max relative difference: 5.e-07\n x: array([1., 2.])\n y: array([1.      , 2.000001])",
        {"max_abs": 1e-6, "max_rel": 5e-7, "atol": 0, "rtol": 1e-7},
    ),
    "numpy 1.x NaN": (
        "\nNot equal to tolerance rtol=1e-07, atol=0\n\nx and y nan location mismatch:\n x: array([nan, ...])",
        {"cause": "nonfinite", "rtol": 1e-7},
    ),
    "gtest below one ulp": (
        f"{NEAR}where\na[i] evaluates to 1e+15,\nb evaluates to 1000000000000000.2.\nThe abs_error parameter eps "
        "evaluates to 0.01 which is smaller than the minimum distance between doubles",
        {"max_abs": 0.25, "atol": 0.01},
    ),
    "gtest named tolerance": (
        f"{NEAR}which exceeds 2 * kTol, where\na[i] evaluates to 1,\nb evaluates to 0.75, and\n"
        "2 * kTol evaluates to 0.002.",
        {"cause": "excess", "max_abs": 0.25, "atol": 0.002},
    ),
    "gtest cut short": (f"{NEAR}which exceeds 1.E-3f, where", {"max_abs": 0.25, "atol": 0.001}),
    "nvFuser, older": (
        "Validation error in output 0 on line 9 in file a.cpp.\n  Detected abs error of: 0.004\n"
        "    absolute tolerance was set to 0.003\n    and relative tolerance set to 3e-05\n",
        {"max_abs": 0.004, "atol": 0.003, "rtol": 3e-5},
    ),
    "Liger, some printed": (
        "Number of mismatched elements: 9\nMismatch at index (1,): tensor1[(1,)] = 1.5, tensor2[(1,)] = 1.0\n"
        "... and 8 more mismatched elements.",
        {"mismatched": 9, "max_abs": None, "candidate": None},
    ),
    "Liger NaN": (
        "Number of mismatched elements: 9\nMismatch at index (1,): tensor1[(1,)] = nan, tensor2[(1,)] = 1.0",
        {"cause": "nonfinite"},
    ),
    "torch_npu bfloat16": ("result error!", {"cause": "unverified", "candidate": None}),
    "torch_npu shape": ("shape error!", {"cause": "exact"}),
    "unittest, no difference": ("1.5 != 1.25 within 3 places", {"max_abs": 0.25, "atol": 0.0005}),
    "cut inside a number": (
        "Max error: 7.6e-06, Absolute tolerance: 6.7e-06, Relative tolerance: 6...",
        {"rtol": None},
    ),
}


@pytest.mark.parametrize("name", WORDINGS)
def test_wording(name):
    message, expected = WORDINGS[name]
    (finding,) = report_of(failed(message)).findings
    assert {field: getattr(finding, field) for field in expected} == expected
