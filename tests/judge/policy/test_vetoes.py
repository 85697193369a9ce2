"""The policy's vetoes of what a runner proposes, and that nothing else grants an offer."""

import ast

import pytest
from msgspec.structs import replace

from support.builders import CODE, TEST, case, diagnosis, failing, results, stats, tolerances
from support.project import REPOSITORY
from tolbot.github.results.approvals import approvable_in_bulk
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance
from tolbot.model.results import Metric
from tolbot.model.results_file import dump_results, parse_results
from tolbot.model.spans import Edit, SourceSpan

pytestmark = pytest.mark.quick
NUMBER = SourceSpan("tests/test_conv.py", (3, 6), (3, 10), "5e-3")
LOST = [Metric("top-1", 0.5, 0.9)]


def findings_of(*tests):
    return judge([results(*tests)], tolerances()).findings


def proposing(proposed, error=0.0324, **fields):
    return failing(error=error, diagnosis=diagnosis(proposed=proposed, **fields))


def bound(cause="rounding", error=0.0324, proposed=0.05, number=NUMBER):
    limit = SourceSpan(NUMBER.file, (12, 17), (12, 20), "TOL")
    numbers = stats(error, expected_rms=0.0, expected_max=0.0, max_rel="inf")
    fields = {"bound": "`TOL` at tests/test_conv.py:12", "limit": limit, "numbers": {"atol": number} if number else {}}
    found = cause and diagnosis(cause, proposed, reference_rms=10.0)
    return failing(error=error, governed=False, stats=numbers, diagnosis=found, **fields)


@pytest.mark.parametrize(
    ("check", "cause", "reasons"),
    [
        (proposing(1e6), "rounding", ["zeros-pass", "oversized"]),
        (proposing(1e6, error=5e5), "rounding", ["zeros-pass"]),
        (proposing(0.05, faintest=0.04), "rounding", ["zeros-pass"]),
        (proposing(4.0, error=2.0), "rounding", ["too-wide"]),
        (proposing(0.05, reference_rms=0.1), "rounding", ["too-wide"]),
        (proposing(0.5), "rounding", ["oversized"]),
        (proposing(Tolerance(CODE.atol, 0.2)), "rounding", ["oversized"]),
        (proposing(0.05, withheld=True), "rounding", ["withheld"]),
        (proposing(0.05, withheld=True, reasons=["too-wide"]), "rounding", ["too-wide"]),
        (proposing(0.05, reasons=["of-a-later-release"]), "unverified", ["unverified"]),
        (proposing(0.05, reasons=["stray-cast"]), "unverified", ["stray-cast"]),
        (failing("unverified"), "unverified", ["unverified"]),
        (failing(None), "unverified", ["not-diagnosed"]),
        (
            failing(tolerance=Tolerance(0, 1e-4), diagnosis=diagnosis(against=Tolerance(0, 1e-4))),
            "rounding",
            ["no-longer-relative"],
        ),
    ],
)
def test_a_vetoed_entry_is_only_a_candidate(check, cause, reasons):
    (finding,) = findings = findings_of(case(check))
    assert (finding.cause, finding.reasons, finding.suggestion) == (cause, reasons, None)
    assert finding.candidate
    assert approvable_in_bulk(findings) == []


@pytest.mark.parametrize(
    "check",
    [proposing(0.05), proposing(0.5, spread=[0.0324, 0.2]), proposing(60.0, error=30.0, truth_is_zero=True)],
    ids=["plain", "another input needs it", "the truth is zero"],
)
def test_an_entry_without_a_veto_is_a_suggestion(check):
    (finding,) = findings_of(case(check))
    assert (finding.suggestion.tolerance, finding.reasons) == (check.diagnosis.proposed, [])


@pytest.mark.parametrize(
    ("check", "reasons"),
    [
        (proposing(0.05, confirmed=False), ["unconfirmed"]),
        (proposing(Tolerance(multiplier=3)), ["oversized"]),
        (failing(governed=False), ["out-of-reach"]),
        (failing("logic"), ["twins-differ"]),
    ],
)
def test_nothing_is_on_offer(check, reasons):
    (finding,) = findings_of(case(check))
    assert (finding.suggestion, finding.candidate, finding.edit, finding.reasons) == (None, None, None, reasons)


def of_size(cause, error, largest):
    numbers = stats(error, expected_max=largest, expected_rms=largest)
    return failing(error=error, stats=numbers, diagnosis=cause and diagnosis("unverified", 2 * error, reasons=[cause]))


@pytest.mark.parametrize("reason", [None, "no-twin", "cancellation"])
@pytest.mark.parametrize(
    ("error", "largest", "is_offered"),
    [(1, 1, False), (0.01, 0.02, False), (1, 0, False), (1, 9, True), (0.01, 0, True)],
)
def test_an_error_as_large_as_the_values_gets_no_candidate(reason, error, largest, is_offered):
    (finding,) = findings_of(case(of_size(reason, error, largest)))
    assert (finding.cause == "unstable", bool(finding.candidate)) == (reason == "cancellation", is_offered)
    assert ("as-large-as-values" in finding.reasons) == ("nearly any result" in finding.message) != is_offered


@pytest.mark.parametrize(
    ("error", "numbers", "measured", "is_advised"),
    [
        (0.6, {}, {}, False),
        (0.6, {"zeros_error": 900.0}, {}, True),
        (0.01, {"zeros_error": 0.01}, {}, False),
        (0.6, {"scale": "relative"}, {"actual_error": 0.1, "reference_rms": 9.0}, False),
        (0.6, {"scale": "percent"}, {}, True),
        (40.0, {}, {"actual_error": 0.1, "reference_rms": 9.0}, True),
        (0.01, {}, {"actual_error": 0.1, "reference_rms": 0.1}, False),
    ],
)
def test_nor_is_a_bound_widened_for_it(error, numbers, measured, is_advised):
    check = bound(error=error)
    check.stats, check.diagnosis = replace(check.stats, **numbers), diagnosis("unverified", 2 * error, **measured)
    (finding,) = findings_of(case(check))
    assert ("change `TOL`" in (finding.diagnosis.advice or "")) == is_advised


def test_an_unknown_cause_reads_as_unverified():
    data = dump_results(results(case(failing()))).replace(b'"cause":"rounding"', b'"cause":"of-a-later-release"')
    (finding,) = judge([parse_results(data, "results.json")], tolerances()).findings
    assert (finding.cause, finding.suggestion) == ("unverified", None)


def test_a_verified_bound_gets_an_edit_where_its_number_stands():
    (finding,) = findings_of(case(bound()))
    assert (finding.edit, finding.reasons) == (Edit(NUMBER.file, 3, "5e-3", "0.05"), ["bound-in-code"])


@pytest.mark.parametrize(
    ("tests", "cause", "advice"),
    [
        ([case(bound(), metrics=LOST)], "unverified", "Only if you have verified"),
        ([case(bound(None))], "unverified", "Only if you have verified"),
        ([case(bound(number=None))], "rounding", "In the source, change `TOL` at tests/test_conv.py:12 from 0.005"),
        ([case(bound()), case(bound("logic"), id="t.py::other")], "rounding", "Don't widen"),
        ([case(bound()), case(bound(error=3.0, proposed=5.0), id="t.py::other")], "rounding", "Don't widen"),
    ],
    ids=["a metric falls", "undiagnosed", "no number", "shared with a bug", "shared with too much rounding"],
)
def test_any_other_bound_gets_advice_at_most(tests, cause, advice):
    finding = next(finding for finding in findings_of(*tests) if finding.test == TEST)
    assert (finding.cause, finding.edit) == (cause, None)
    assert advice in finding.diagnosis.advice


def test_edits_of_one_number_agree():
    findings = findings_of(case(bound()), case(bound(error=0.06, proposed=0.09), id="t.py::other"))
    assert [finding.edit.new for finding in findings] == ["0.09", "0.09"]


def test_only_the_policy_puts_an_offer_into_a_finding():
    offers, found = {"suggestion", "candidate", "edit"}, set()
    for path in (REPOSITORY / "bot" / "tolbot").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in offers
            if stored or (isinstance(node, ast.keyword) and node.arg in offers):
                found.add(f"{path.parent.name}/{path.name}")
    assert found == {"policy/offers.py", "policy/score_limits.py"}
