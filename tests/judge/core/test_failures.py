import pytest

from support.builders import (
    CHECK,
    CODE,
    TEST,
    case,
    check,
    diagnosis,
    entry,
    failing,
    nonfinite,
    results,
    stats,
    tolerances,
)
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Scope, Tolerance
from tolbot.model.results import Failure, Metric
from tolbot.model.settings import Settings
from tolbot.model.tolerances import Tolerances

pytestmark = pytest.mark.quick


def report_of(test, *entries, **options):
    return judge([results(test)], tolerances(*entries), **options)


def only(test, *entries, **options):
    (finding,) = report_of(test, *entries, **options).findings
    return finding


def causes(test, *entries):
    return [finding.cause for finding in report_of(test, *entries).findings]


def test_rounding_gets_the_narrowest_entry_with_evidence_and_cost():
    finding = only(case(failing(diagnosis=diagnosis(spread=[0.0324, 0.0411, 0.02]))))
    offer = finding.suggestion
    assert (finding.cause, finding.candidate, finding.growth) == ("rounding", None, 10)
    assert offer.scope == Scope(TEST, CHECK, "float32", "cuda", "a100", "tf32")
    assert (offer.tolerance, offer.replaced, offer.reason) == (Tolerance(0.05, 0), CODE, "TF32 rounding")
    assert offer.evidence == {
        "mismatched": 161,
        "total": 288,
        "max_abs": 0.0411,
        "rmse": 0.0081,
        "inputs": 16,
        "torch": "2.13.0",
        "driver": "570.86",
    }
    assert finding.cost == (0.005 / 40, 0.05 / 40)


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (case(failing("logic", diagnosis=diagnosis("logic", None, confirmed=True))), "logic"),
        (case(failing("excess")), "excess"),
        (case(nonfinite(diagnosis=diagnosis())), "nonfinite"),
        (case(failing(exact="shapes differ", stats=None)), "exact"),
        (case(failing(), unrepeatable="the output differs"), "nondeterministic"),
        (case(failing(governed=False)), "rounding"),
        (case(failing(None, governed=False)), "unverified"),
        (case(failing(diagnosis=diagnosis(confirmed=False))), "rounding"),
        (case(failing("unverified", proposed=None)), "unverified"),
        (case(failure=Failure(kind="crash", message="Segmentation fault")), "error"),
        (case(outcome="failed", failure=None), "error"),
        (case(check(), outcome="failed"), "error"),
    ],
)
def test_failures_with_nothing_on_offer(test, cause):
    finding = only(test)
    assert (finding.cause, finding.suggestion, finding.candidate, finding.blocking) == (cause, None, None, True)


@pytest.mark.parametrize("kind", ["nan", "inf"])
def test_nonfinite_statistics_are_strings_and_no_entry_covers_them(kind):
    finding = only(case(nonfinite(kind)), entry(1e30))
    assert (finding.cause, finding.max_abs, finding.max_rel) == ("nonfinite", kind, kind)


def test_without_diagnosis_the_candidate_is_sized_on_the_one_input():
    finding = only(case(failing(None, error=0.021)))
    assert (finding.cause, finding.suggestion, finding.candidate.atol) == ("unverified", None, 0.04)
    assert finding.candidate.evidence["inputs"] == 1


def test_a_candidate_that_would_accept_zeros_says_so():
    assert "all-zero output" in only(case(failing(None, error=14, stats=stats(14, expected_max=30.0)))).message


def test_an_error_too_large_to_size_gets_no_candidate():
    assert only(case(failing(None, stats=stats(1.7e308, max_rel="inf")))).candidate is None


def test_ratio_rule_offers_a_multiplier():
    measured = stats(ref_rmse=0.001, needed_multiplier=8.1)
    finding = only(case(failing(None, tolerance=Tolerance(multiplier=2), stats=measured)), entry(5.0))
    assert (finding.atol, finding.multiplier, finding.ref_rmse) == (None, 2, 0.001)
    assert (finding.candidate.tolerance, finding.candidate.evidence["ratio"]) == (Tolerance(multiplier=20), 8.1)


def test_emulated_evidence_is_marked_and_stays_off_real_hardware():
    offer = only(case(failing(mode="emulated-tf32", device="cpu"))).suggestion
    assert offer.evidence["emulated"] is True
    assert causes(case(failing()), offer) == ["rounding"]


def test_the_same_results_pass_once_the_suggestion_is_in_the_file():
    test = case(failing(), check(name="other"))
    report = report_of(test, only(test).suggestion)
    assert (report.verdict, report.findings, report.counts.passed, report.counts.failed) == ("pass", [], 1, 0)


def test_a_test_that_never_ran_past_its_failure_needs_a_rerun():
    report = report_of(case(failing(), failure=Failure(kind="check", message="not close")), entry())
    assert ([f.cause for f in report.findings], report.verdict, report.counts.passed) == (["missing"], "fail", 0)


def test_an_exception_past_the_failing_check_is_its_own_finding():
    test = case(failing(), failure=Failure(kind="check", message="not close", finished=True, then="KeyError: 'x'"))
    assert causes(test) == ["error", "rounding"]
    assert causes(test, entry()) == ["error"]


def test_a_pass_that_relied_on_a_removed_entry_fails():
    report = report_of(case(check(0.03, atol=0.05, replaced=CODE)))
    assert ([f.cause for f in report.findings], report.counts.failed) == (["unverified"], 1)
    assert report.findings[0].mismatched is None


def test_statistics_that_cannot_tell_are_missing_unless_a_replay_confirmed():
    measured = stats(0.03, max_rel=0.5, abs_at=None)
    between = entry(0.01, rtol=0.001)
    assert causes(case(failing(None, stats=measured)), between) == ["missing"]
    assert causes(case(failing(proposed=between.tolerance, stats=measured)), between) == []


@pytest.mark.parametrize(
    "test",
    [case(failing(), outcome="passed"), case(failing(), outcome="skipped"), case(failing(discarded=True))],
    ids=["caught", "xfail", "discarded"],
)
def test_failures_that_do_not_fail_the_test_give_no_finding(test):
    assert causes(test, entry(0.001)) == []


def test_a_check_that_fails_only_on_other_inputs_is_found_in_the_same_round():
    lucky = check(0.004, name="second", diagnosis=diagnosis(proposed=0.02, failing_inputs=5))
    test = case(failing(), lucky)
    findings = report_of(test).findings
    assert {f.check: f.suggestion.atol for f in findings} == {CHECK: 0.05, "second": 0.02}
    assert causes(test, *(f.suggestion for f in findings)) == []


def test_a_suspended_entry_is_reported_and_named_in_the_failure():
    old = entry(replaces={"atol": 0.001, "rtol": 0})
    failure, stale = report_of(case(failing()), old).findings
    assert "suspended" in failure.message
    assert (stale.cause, stale.blocking, stale.entry) == ("stale", False, old)
    assert report_of(case(check()), old).verdict == "pass"


def test_an_offer_outranks_the_entry_in_force():
    rival = entry(0.01, dtype="float32", device="cpu", chip="a100", mode="tf32")
    test = case(failing(device="cpu"))
    run = results(test)
    run.run.machine.device = "cpu"
    offer = judge([run], tolerances(rival)).findings[0].suggestion
    assert judge([run], tolerances(rival, offer)).findings == []


def test_a_passing_test_that_does_not_repeat_blocks_until_waived():
    test = case(check(), unrepeatable="the output differs", nondeterministic_ops=["index_add"])
    assert "index_add" in only(test).message
    assert only(test).blocking
    for scope in ({}, {"check": CHECK}, {"dtype": "float32"}):
        assert only(test, entry(waive="nondeterministic", **scope)).waived == "tolerances.json: measured"
    assert only(test, entry(waive="nondeterministic", device="npu")).blocking
    assert only(test, entry(waive="drift")).blocking


def test_no_waiver_makes_a_failing_assertion_pass():
    assert only(case(failing("logic")), entry(waive="logic")).blocking
    assert only(case(failing(), unrepeatable="differs"), entry(waive="nondeterministic")).blocking


@pytest.mark.parametrize(
    ("metric", "supports"),
    [
        (Metric("top-1", 0.7595, 0.76), True),
        (Metric("top-1", 0.80, 0.76), True),
        (Metric("top-1", 0.75, 0.76), False),
        (Metric("loss", 2.1, 2.0, higher_is_better=False), False),
        (Metric("loss", 1.9, 2.0, higher_is_better=False), True),
        (Metric("errors", 1, 0, higher_is_better=False), False),
        (Metric("top-1", "nan", 0.76), False),
    ],
)
def test_a_metric_supports_or_withdraws_the_suggestion(metric, supports):
    finding = only(case(failing(), metrics=[metric]))
    assert finding.metrics == [metric]
    assert finding.cause == ("rounding" if supports else "unverified")
    assert (bool(finding.suggestion), bool(finding.candidate)) == (supports, not supports)


def test_the_metric_limit_is_a_setting():
    test = case(failing(), metrics=[Metric("top-1", 0.75, 0.76)])
    assert only(test, settings=Settings(metric_loss=0.02)).suggestion


def test_ids_survive_new_statistics_and_are_unique():
    assert only(case(failing())).id == only(case(failing(error=0.04, line=99))).id
    twice = judge([results(case(failing())), results(case(failing()), seed=1)], Tolerances())
    assert len({finding.id for finding in twice.findings}) == 2
