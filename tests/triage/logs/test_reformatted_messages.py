"""Known messages as reports quote, flatten, cut and reorder them."""

import json

import pytest

from support.logs import failed, not_close, outline, report_of, sample
from tolbot.model.entries import Tolerance

pytestmark = pytest.mark.quick
SMALL = not_close(1.25e-4, 1e-3)
FLAT = " ".join(SMALL.split())
NUMPY = (
    "\nNot equal to tolerance rtol=1e-07, atol=0\n\nMismatched elements: 2 / 2 (100%)\n"
    "Max absolute difference: 0.0002\nMax relative difference: 2.\n x: array([0.0001, 0.0003])\n"
    " y: array([0.0002, 0.0001])"
)
FORMS = {
    "repr": repr,
    "json": lambda text: json.dumps({"message": text}),
    "twice escaped": lambda text: repr(json.dumps(text)),
    "crlf": lambda text: repr(text.replace("\n", "\r\n")),
    "repeated": lambda text: f"{text}\n{[text, text]!r}",
    "flattened": lambda text: " ".join(text.split()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("message", [SMALL, NUMPY, "Obtained: 1.0001\nExpected: 1.0 ± 1.0e-06"], ids=len)
def test_a_message_reads_the_same_in_any_form(form, message):
    for place in (failed, str):
        assert outline(report_of(place(FORMS[form](message)))) == outline(report_of(place(message))) != []


def test_a_whole_log_in_a_string_keeps_its_names():
    for text in (sample("summary-only-noise").read_text(), failed(SMALL)):
        assert outline(report_of(json.dumps({"log": text}))) == outline(report_of(text))


def test_an_escape_in_a_name_stays():
    test = r"tests\new.py::test_a[x\ny]"
    assert report_of(failed(repr(SMALL), test)).findings[0].test == test


@pytest.mark.parametrize("ending", ["", "..."])
def test_wherever_a_message_is_cut_its_candidate_covers_the_error(ending):
    whole_from = FLAT.index("(1,)")
    for end in range(len(FLAT)):
        (finding,) = report_of(failed(FLAT[:end] + ending)).findings
        assert finding.candidate or end < whole_from, FLAT[:end]
        assert not finding.candidate or finding.candidate.atol == 2e-4, FLAT[:end]


def test_a_cut_message_with_a_large_error_gets_none():
    text = " ".join(not_close(3.5, 2.0).split())
    assert not any(report_of(failed(text[:end])).findings[0].candidate for end in range(len(text)))


def test_a_cut_message_takes_nothing_from_the_next():
    findings = report_of(f"{FLAT[: FLAT.index('(1,)')]}\n{not_close(0.5, 2.0, atol=0.25)}").findings
    assert {(finding.max_abs, finding.atol) for finding in findings} == {(1.25e-4, None), (0.5, 0.25)}


def test_a_cut_copy_counts_once():
    assert len(report_of(f"{FLAT[: FLAT.index('Greatest rel')]}\n{SMALL}").findings) == 1


@pytest.mark.parametrize(
    ("log", "test"),
    [
        (f"| a.py::T::test_a   | AssertionError: {FLAT} |", "a.py::T::test_a"),
        (f"<pre>{failed(SMALL, 'a.py::test_a')}", "a.py::test_a"),
        (f"FAILED a.py::\n    A docstring.\n    ::test_a - AssertionError: {SMALL}", "a.py::test_a"),
        (f"[ RUN      ] A/B.Run/\nmodel\n{SMALL}", "A/B.Run/model"),
    ],
    ids=["table", "html", "pspec", "gtest"],
)
def test_names_as_reports_paste_them(log, test):
    assert [(finding.test, finding.max_abs) for finding in report_of(log).findings] == [(test, 1.25e-4)]


@pytest.mark.parametrize(
    "order", ["{numbers}{name}{status}", "{name}{numbers}{status}", "{name}{status}{numbers}", "{numbers}{name}"]
)
def test_dynamo_numbers_find_their_model(order):
    log = "cuda eval  good   \npass\n" + "".join(
        order.format(
            numbers=f"RMSE (res-fp64): {error}, (ref-fp64): 0.01000 and shape=torch.Size([8])\n",
            name=f"cuda train {name}   \n",
            status="fail_accuracy\n",
        )
        for name, error in (("one", 0.04), ("two", 0.05))[: 2 if "status" in order else 1]
    )
    found = [(finding.test, finding.rmse) for finding in report_of(log).findings]
    assert found == [("one", 0.04), ("two", 0.05)][: 2 if "status" in order else 1]


@pytest.mark.parametrize(("error", "candidate"), [(4.5, Tolerance(7, 0.02)), (45, None)])
def test_nvfuser_gets_a_candidate_for_a_small_multiple_of_its_tolerance(error, candidate):
    (finding,) = report_of(
        f"[ RUN      ] A.B\nValidation error in output 2 on line 9 in file a.cpp.\n  Detected abs error of: {error}\n"
        "    absolute tolerance was set to 2\n    and relative tolerance set to 0.02\n[  FAILED  ] A.B (1 ms)"
    ).findings
    assert (finding.candidate and finding.candidate.tolerance) == candidate


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "idx: 1, expected 1, got 1.002, diff: 0.002, tol=0.001\n"
            "idx: 7, expected 2, got 2.004, diff: 0.004, tol=0.003",
            ("unverified", 0.004, True),
        ),
        ("expected 1 (3f800000), got 0 (0), diff: 1, tol=0.002 idx=0. 3 of 9 differ", ("excess", 1, False)),
        ("expected 1 (3f800000), got -nan(ind) (ffc00000), diff: nan, tol=0.002 idx=0", ("nonfinite", "nan", False)),
        ("expected 3, got 4", ("exact", None, False)),
    ],
    ids=["float16", "wrong", "nan", "integers"],
)
def test_onnx_runtime(lines, expected):
    log = f"[ RUN      ] A.B\nExpected equality of these values:\n  COMPARE_RESULT::SUCCESS\n{lines}\n[  FAILED  ] A.B"
    (finding,) = report_of(log).findings
    assert (finding.cause, finding.max_abs, bool(finding.candidate)) == expected
