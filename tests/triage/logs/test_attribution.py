"""Whose failure a message is, and what a log without one says."""

import pytest

from support.logs import failed, not_close, report_of
from tolbot.model.errors import InputError
from tolbot.triage.logs import dedup

START = "=== test session starts ===\n"
SMALL, LARGER = not_close(1e-4, 1e-3), not_close(2e-4, 1e-3)


def found(*logs):
    return [(finding.test, finding.max_abs) for finding in report_of(*logs).findings]


def test_tests_of_one_name_in_two_files_stay_apart():
    tracebacks = f"___ test_a ___\nb.py:3: in test_a\n{SMALL}\n___ test_a ___\na.py:3: in test_a\n{LARGER}\n"
    summary = "FAILED a.py::test_a\nFAILED b.py::test_a\n"
    assert found(tracebacks + summary) == [("b.py::test_a", 1e-4), ("a.py::test_a", 2e-4)]


def test_a_pasted_message_has_no_test_and_so_no_entry():
    (finding,) = report_of(SMALL).findings
    assert (finding.test, finding.candidate, finding.max_abs) == (None, None, 1e-4)
    assert "It would pass with atol 0.0002" in finding.message


def test_the_tail_of_a_log_has_lost_the_header():
    summary = failed("Tensor-likes are not close!", "a.py::test_a")
    assert found(f"{SMALL}\n=== short test summary info ===\n{summary}=== 1 failed in 2s ===") == [
        ("a.py::test_a", 1e-4)
    ]


@pytest.mark.parametrize(
    ("heading", "test"),
    [
        ("FAILED test_a[1] - AssertionError: ", "test_a[1]"),
        ("FAIL: test_a\n", "test_a"),
        ("FAIL [0.01s]: test_a_0.5 (m.T.test_a_0.5)\n", "T::test_a_0.5"),
        ("[ RUN      ] T.test_a\n[  FAILED  ] T.test_a\nFAIL: test_a (__main__.T)\n", "T::test_a"),
        ("ERROR engine.py:12] slow\nERROR c10::Error caught\nERROR: pip (old)\nFAILED a.py::t - ", "a.py::t"),
        ("FAILED a.py::t\n=== 1 failed in 1s ===\nFAILED a.py::t - ", "a.py::t"),
    ],
)
def test_headings(heading, test):
    assert found(heading + SMALL) == [(test, 1e-4)]


def test_pytorch_names_the_test_below_its_message():
    hint = "\n\nTo execute this test, run the following from the base repo dir:\n    python t.py TestA.test_b\n"
    assert found(SMALL + hint) == [("TestA::test_b", 1e-4)]


def test_a_run_that_was_killed_still_shows_its_failures():
    assert found(f"{START}a.py::test_a FAILED [ 1%]\n[gw1] [  2%] FAILED a.py::test_b[1 2] \na.py::test_c ") == [
        ("a.py::test_a", None),
        ("a.py::test_b[1 2]", None),
    ]


def test_gtest_and_dynamo_report_only_what_failed():
    gtest = f"[ RUN      ] A.Good\n{SMALL}\n[       OK ] A.Good (1 ms)\n[ RUN      ] A.Crash\nSegmentation fault\n"
    dynamo = "cuda eval  good   \nSimilarity score=0.5\npass\ncuda train big    \nOOM\n"
    assert (found(gtest), found(dynamo)) == ([("A.Crash", None)], [("big", None)])


@pytest.mark.parametrize(
    ("log", "verdict"),
    [
        (f"{START}=== 3 passed in 1.0s ===", "pass"),
        (f"{START}XFAIL a.py::test_a - Tensor-likes are not close!\n=== 3 passed, 1 xfailed in 1.0s ===", "pass"),
        ("Ran 3 tests in 1.0s\n\nOK", "pass"),
        ('<testsuite><testcase name="a"/></testsuite>', "pass"),
        ("", "fail"),
        ("Successfully installed torch", "fail"),
        (f"{START}=== 3 skipped in 1.0s ===", "fail"),
        (f"{START}=== 1 failed, 3 passed in 1.0s ===", "fail"),
        (f"{START}=== 3 passed in 1.0s ===\n{START}a.py ..", "fail"),
        (f"{START}!!!!!! KeyboardInterrupt !!!!!!\n=== 3 passed in 1.0s ===", "fail"),
        ("[==========] Running 2 tests from 1 test suite.\n[ RUN      ] A.B\n[       OK ] A.B (1 ms)\n", "fail"),
        ("<testsuites/>", "fail"),
        ('<testsuite errors="1"><testcase name="a"/></testsuite>', "fail"),
    ],
)
def test_only_the_runners_own_word_is_a_pass(log, verdict):
    report = report_of(log)
    assert (report.verdict, report.findings, len(report.notes)) == (verdict, [], 1)


@pytest.mark.parametrize(
    ("log", "test"),
    [
        (f"{START}{SMALL}\n=== 3 passed in 1.0s ===", None),
        (f"{SMALL}\nRan 3 tests in 1.0s\n\nOK", None),
        (f"=== PASSES ===\n___ test_a ___\n--- Captured log call ---\n{SMALL}\n=== 3 passed in 1.0s ===", "test_a"),
        (f"=== XFAILURES ===\n___ test_a ___\n{SMALL}\n=== 3 passed, 1 xfailed in 1.0s ===", "test_a"),
        (f"=== warnings summary ===\n{SMALL}\n=== 3 passed in 1.0s ===", None),
        (f"[ RUN      ] A.B\n{SMALL}\n[       OK ] A.B (1 ms)\n", "A.B"),
        (f"cuda eval  net   \n{SMALL}\npass\n", "net"),
        (f'<testsuite><testcase name="a"><system-out>{SMALL}</system-out></testcase></testsuite>', "a"),
        (f'<testsuite><testcase name="a"/><system-err>{SMALL}</system-err></testsuite>', None),
    ],
)
def test_a_log_that_shows_a_mismatch_never_passes(log, test):
    report = report_of(log)
    (finding,) = report.findings
    assert (report.verdict, finding.test, finding.max_abs, finding.candidate) == ("fail", test, 1e-4, None)
    assert "The test runner counted no failure" in finding.message
    assert report.counts.failed == 0


def test_each_mismatch_of_a_green_run_is_listed():
    log = f"{START}{SMALL}\n=== PASSES ===\n___ test_a ___\n{LARGER}\n=== 3 passed in 1.0s ==="
    assert set(found(log)) == {(None, 1e-4), ("test_a", 2e-4)}


def summary(*messages):
    lines = (failed(message, f"a.py::test_{name}") for name, message in zip("abc", messages, strict=False))
    return f"\n=== short test summary info ===\n{''.join(lines)}"


def test_a_paste_starts_in_the_failure_before_the_first_whole_one():
    findings = report_of(f"{SMALL}\n___ test_c ___\n{LARGER}{summary('', '', '')}").findings
    assert {f.test: f.max_abs for f in findings if f.candidate} == {"a.py::test_b": 1e-4, "a.py::test_c": 2e-4}
    assert len(findings) == 3


def test_numbers_that_only_the_order_attributes_get_no_candidate():
    findings = report_of(SMALL + summary("", "")).findings
    assert {f.test: (f.max_abs, f.candidate) for f in findings} == {
        "a.py::test_a": (None, None),
        "a.py::test_b": (1e-4, None),
    }


def test_a_warning_above_the_failures_is_not_the_end_of_one():
    above = "/srv/app/conftest.py:31: ImportError: no module named apex\n"
    log = f"{above}=== FAILURES ===\n___ test_a ___\n{SMALL}{summary('')}=== 1 failed in 1.0s ==="
    assert [(f.test, bool(f.candidate)) for f in report_of(log).findings] == [("a.py::test_a", True)]


def test_the_summary_supplies_the_start_that_a_paste_lost():
    (finding,) = report_of(SMALL.partition("\n")[2] + summary("Tensor-likes are not equal!")).findings
    assert (finding.cause, finding.max_abs) == ("exact", 1e-4)


def test_a_paste_keeps_a_failure_that_the_summary_contradicts():
    assert set(found(SMALL + summary(LARGER))) == {("a.py::test_a", 2e-4), (None, 1e-4)}


def test_failures_beyond_the_limit_are_said_to_be_left_out(monkeypatch):
    monkeypatch.setattr(dedup, "MOST_FAILURES", 5)
    report = report_of("".join(failed(SMALL, f"a.py::test_{number}") for number in range(9)))
    assert (len(report.findings), report.notes[0]) == (5, dedup.OVERFLOW)


def case(body, attributes='classname="pkg.test_a.TestA" name="test_b[1.5]"'):
    return f"<testcase {attributes}>{body}</testcase>"


def test_junit_names_and_places():
    cases = [
        case(f'<failure message="{SMALL.replace(chr(10), "&#10;")}"/>'),
        case(f"<error><![CDATA[\x1b[31m{LARGER}]]></error>", 'classname="Limits" name="Upper" status="run"'),
        case(f"<system-out>{SMALL}</system-out>", 'name="passes"'),
    ]
    log = f'\n<?xml version="1.0" encoding="UTF-16"?><testsuite>{"".join(cases)}</testsuite>'.encode("utf-16")
    assert found(log) == [("pkg/test_a.py::TestA::test_b[1.5]", 1e-4), ("Limits.Upper", 2e-4)]


def test_a_log_and_its_junit_file_count_once():
    xml = f"<testsuite>{case(f'<failure>{SMALL}</failure>')}</testsuite>"
    assert len(found(xml, failed(SMALL, "pkg/test_a.py::TestA::test_b[1.5]"))) == 1


def test_cut_junit_keeps_what_was_read():
    report = report_of(f"<testsuite>{case(f'<failure>{SMALL}</failure>')}<testca")
    assert len(report.findings) == 1
    assert report.notes[0].startswith("log0:5: is not well-formed XML")


@pytest.mark.parametrize(
    ("log", "problem"),
    [
        ('<testsuite><testcase name="a"/><test', "log0:1: is not well-formed XML"),
        ('<?xml version="1.0"?><!DOCTYPE a [<!ENTITY b "c">]><a/>', "declares an XML entity"),
        ("<testsuite>" * 100, "nested deeper"),
        ('<testsuite name="' + "a" * (18 << 20), "tag longer"),
        (b"PK\x03\x04", "is an archive"),
        (b"\x1f\x8b\x08\x00", "cannot be read"),
        ('{"tolbot_results":1}', "Give it to `tolbot check`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refused_input(log, problem):
    with pytest.raises(InputError, match=problem):
        report_of(log)
