"""When a log earns a candidate, how large it is, and what it reaches."""

import pytest

from support.logs import failed, not_close, report_of
from tolbot.model.entries import Scope, Tolerance
from tolbot.triage.scopes import ScopeOverrides

SMALL = not_close(1e-4, 1e-3)


def only(log, given=None):
    (finding,) = report_of(log, given=given).findings
    return finding


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (not_close(1e-4, 1e-3), Tolerance(2e-4, 1.3e-6)),
        # Terms that cancel: a large relative error in a few elements, and a small absolute one.
        (not_close(3e-4, "inf", rtol=1e-3), Tolerance(5e-4, 1e-3)),
        (not_close(0.03125, 12.0, rtol=0.016), Tolerance(0.05, 0.016)),
        (not_close(0.25, 3.0, atol=0.1, rtol=0.1), Tolerance(0.4, 0.1)),
        # The error follows the magnitude, so rtol grows far less than atol would.
        (not_close(0.086, 3e-6, mismatched=1000), Tolerance(1e-5, 5e-6)),
    ],
)
def test_candidate(message, expected):
    finding = only(failed(message))
    assert (finding.cause, finding.suggestion, finding.candidate.tolerance) == ("unverified", None, expected)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (not_close("nan", "nan"), "nonfinite"),
        (not_close(1e-9, 1e-9, atol=0, rtol=0), "exact"),
        (not_close(2.0, 1.0, same_index=True), "excess"),
        # An output of zeros, or of half the size, where all the values are small.
        (not_close(4e-4, 1.0, mismatched=800), "excess"),
        (not_close(4e-4, 0.5, mismatched=1000), "excess"),
        # One element far out, where all the others agree to six digits.
        (not_close(0.04, 3.0, mismatched=1), "unverified"),
        # A few elements left at zero, and a halved softmax under a loose tolerance.
        (not_close(4.6e-4, 1.0, same_index=True), "excess"),
        (not_close(0.5, 0.55, atol=0.05, rtol=0.05), "excess"),
        (not_close(0.3, 0.04, mismatched=1000), "unverified"),
    ],
)
def test_refusal(message, cause):
    finding = only(failed(message))
    assert (finding.cause, finding.candidate, finding.blocking) == (cause, None, True)


def test_one_bad_failure_keeps_the_whole_test_from_a_candidate():
    log = "".join(f"FAIL: test_a (m.T) (i={i})\n{text}\n" for i, text in enumerate([SMALL, not_close(2.0, 5.0)]))
    assert [(f.cause, f.candidate) for f in report_of(log).findings] == [("excess", None), ("unverified", None)]


@pytest.mark.parametrize(
    ("test", "given", "scope"),
    [
        ("cuda/a.py::test_a", None, Scope("cuda/a.py::test_a")),
        ("a.py::TestNPU::test_a[bf16]", None, Scope("a.py::TestNPU::test_a[bf16]", None, "bfloat16", "npu")),
        ("a.py::test_cpu_like_cuda[fp16-fp32]", None, Scope("a.py::test_cpu_like_cuda[fp16-fp32]", device="cuda")),
        ("a.py::test_no_tf32[*]", None, Scope(r"a.py::test_no_tf32[\*]")),
        (
            "a.py::test_cpu",
            ScopeOverrides("cuda", "a100", "tf32"),
            Scope("a.py::test_cpu", None, None, "cuda", "a100", "tf32"),
        ),
    ],
)
def test_scope(test, given, scope):
    assert only(failed(SMALL, test), given).candidate.scope == scope


def attempts(first, last):
    final = f"=== FAILURES ===\n___ test_a ___\n{last}\n=== 1 failed" if last else "=== 1 passed"
    return f"=== RERUNS ===\n___ test_a ___\n{first}\n{final}, 1 rerun in 1.0s ===\n"


def test_attempts_that_differ_are_nondeterministic():
    assert only(attempts(SMALL, SMALL)).candidate
    for last in (not_close(2e-4, 1e-3), None):
        finding = only(attempts(SMALL, last))
        assert (finding.cause, finding.candidate) == ("nondeterministic", None)
