import pytest
from msgspec.structs import replace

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
from tolbot.judge.baseline.baseline import base_tolerances
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance
from tolbot.model.results import Failure, Metric
from tolbot.model.settings import Settings
from tolbot.model.stats import Point

OTHER = case(check(), id="t.py::other")


def against(head, base, entries=(), base_entries=None):
    base_file = None if base_entries is None else tolerances(*base_entries)
    runs = [results(*filter(None, (test, OTHER))) for test in (head, base)]
    return judge(runs[:1], tolerances(*entries), base=runs[1:], base_tolerances=base_file).findings


def raising(message, kind="exception"):
    return case(failure=Failure(kind=kind, message=message))


@pytest.mark.parametrize(
    ("head", "base", "inherited"),
    [
        (case(failing("logic", 0.04)), case(failing("logic")), True),
        (case(failing("logic")), case(failing(None)), True),
        (case(nonfinite()), case(nonfinite()), True),
        (raising("TypeError: at 0x7f01"), raising("TypeError: at 0x7f99"), True),
        (case(check(), unrepeatable="differs"), case(check(), unrepeatable="differs"), True),
        (case(failing("logic", 3.0)), case(failing("logic")), False),
        (case(failing("logic")), case(failing("rounding")), False),
        (case(nonfinite()), case(failing(None)), False),
        (case(nonfinite(count=288)), case(nonfinite(count=1)), False),
        (case(failing("logic")), case(check()), False),
        (case(failing("logic")), None, False),
        (raising("KeyError: 1"), raising("TypeError: 1"), False),
        (raising("killed", "crash"), raising("killed", "timeout"), False),
        (raising("KeyError: 1"), case(failing()), False),
        (case(check(), unrepeatable="differs"), case(check()), False),
    ],
)
def test_only_the_same_failure_on_the_base_does_not_block(head, base, inherited):
    (finding,) = against(head, base)
    assert (finding.on_base, finding.blocking) == (inherited, not inherited)


def test_a_failure_on_another_targets_base_excuses_nothing():
    base = [results(case(failing("logic")), target="ascend")]
    report = judge([results(case(failing("logic")))], tolerances(), base=base, targets=["a100-tf32"])
    assert [finding.blocking for finding in report.findings] == [True]
    assert "no results for a100-tf32" in report.notes[0]


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (None, None),
        (case(outcome="skipped"), None),
        (case(), CHECK),
        (case(check(discarded=True)), CHECK),
        (case(failing(), outcome="passed"), CHECK),
    ],
    ids=["removed", "skipped", "check removed", "result discarded", "failure caught"],
)
def test_what_the_base_asserted_and_the_change_does_not_is_missing(head, name):
    (finding,) = against(head, case(check()))
    assert (finding.cause, finding.test, finding.check, finding.blocking) == ("missing", TEST, name, True)
    assert not against(head, case(check()), [entry(waive="missing")])[0].blocking


def test_nothing_is_missing_that_the_base_did_not_run():
    assert against(None, case(outcome="skipped")) == []
    assert against(None, raising("ImportError", "collection")) == []


def test_an_absent_shard_or_target_is_one_finding():
    base = [results(case(check()), OTHER), results(OTHER, target="ascend")]
    report = judge([results(OTHER, shard=(1, 2))], tolerances(), base=base)
    assert [(f.cause, f.target, f.test) for f in report.findings] == [
        ("missing", "a100-tf32", None),
        ("missing", "ascend", None),
    ]


def test_pairing_prefers_the_same_name_and_then_takes_what_is_left():
    head = case(check(name="new", atol=9), check(name="b", atol=9), check(name="a", atol=9, dtype="float16"), check())
    base = case(check(name="a", atol=1), check(name="b", atol=2), check(name="old", atol=3))
    assert {key[0]: old.atol for key, old in base_tolerances(head, base).items()} == {"a": 1, "b": 2, "new": 3}


def test_a_renamed_check_is_compared_not_lost():
    assert against(case(check(name="renamed")), case(check())) == []
    (finding,) = against(case(check(name="renamed", atol=0.5)), case(check()))
    assert (finding.cause, finding.previous, finding.atol) == ("loosened", CODE, 0.5)


def test_loosening_one_iteration_of_a_loop_is_seen_and_tightening_it_is_no_loss():
    whole, split = case(check(calls=4)), case(check(calls=3), check(name=f"{CHECK} #2", atol=0.5))
    assert [(f.cause, f.check, f.previous) for f in against(split, whole)] == [("loosened", f"{CHECK} #2", CODE)]
    assert against(whole, split) == []
    assert against(case(check(calls=4), check(name="added", atol=0.5)), whole) == []


def test_a_widened_integer_comparison_keeps_its_values():
    head, base = (case(check(0, atol=atol, exact="integers", governed=False)) for atol in (3, 0))
    assert [(f.cause, f.atol, f.previous) for f in against(head, base)] == [("loosened", 3, Tolerance())]


def bumped(cause, **fields):
    return case(check(0.0324, atol=0.05, diagnosis=cause and diagnosis(cause)), **fields)


@pytest.mark.parametrize(
    ("head", "because", "words"),
    [
        (bumped("rounding"), "rounding", "10× looser; the cause is TF32 rounding; 0.05 would do."),
        (bumped("logic"), "logic", "not rounding"),
        (bumped(None), "unverified", "not diagnosed"),
        (bumped("rounding", metrics=[Metric("top-1", 0.7, 0.76)]), "unverified", "top-1"),
        (case(check(0.004, atol=0.05)), None, "the old tolerance still passes"),
        (
            case(check(0.004, atol=0.05, diagnosis=diagnosis(failing_inputs=3, spread=[0.004, 0.02]))),
            "rounding",
            "TF32",
        ),
        (case(check(0.004, atol=50)), None, "all-zero output"),
        (case(check(0.0324, atol=4, diagnosis=diagnosis())), "rounding", "0.4 of the reference's RMS"),
    ],
)
def test_a_bump_in_test_code_says_what_it_covers(head, because, words):
    (finding,) = against(head, case(failing()))
    assert (finding.cause, finding.because, finding.previous, finding.blocking) == ("loosened", because, CODE, True)
    assert words in finding.message
    assert "test's code" in finding.message
    assert (finding.suggestion, finding.candidate) == (None, None)


def test_one_larger_component_is_a_loosening_and_pure_tightening_is_none():
    assert against(case(check(atol=0.002)), case(check())) == []
    assert against(case(check(atol=0.1 * 3)), case(check(atol=0.3))) == []
    assert against(case(check(tolerance=Tolerance(0.002, 0.1))), case(check()))[0].growth == "inf"


@pytest.mark.parametrize(
    ("dtype", "before", "now", "total", "drifts"),
    [
        ("float32", 1e-5, 4e-3, 288, True),
        ("float32", 1e-3, 2e-3, 288, False),
        ("float32", 0, 3.8e-6, 288, False),
        ("bfloat16", 0, 0.25, 288, False),
        ("bfloat16", 0.125, 1.0, 288, True),
        ("float32", 8e-4, 4e-3, 1, False),
        ("float32", 1e-5, 4e-3, 1, True),
    ],
)
def test_drift_needs_a_real_multiple_above_the_noise(dtype, before, now, total, drifts):
    head, base = (case(check(atol=2, dtype=dtype, stats=stats(error, total=total))) for error in (now, before))
    assert [finding.cause for finding in against(head, base)] == ["drift"] * drifts


def test_one_bfloat16_ulp_is_no_drift_when_the_test_widens_both_sides():
    for actual, expected in ((33.5, []), (33.5001, ["drift"])):
        head = check(atol=2, stats=stats(0.25, rmse=0.01, abs_at=Point((0,), actual, 33.25)))
        assert [finding.cause for finding in against(case(head), case(check(0, atol=2)))] == expected


def test_a_runner_that_selects_some_tests_does_not_miss_the_rest():
    base = [results(case(check()), OTHER)]
    assert judge([results(OTHER, args=["-k", "other"])], tolerances(), base=base, alone=True).verdict == "pass"
    assert judge([results(OTHER, args=["-k", "other"])], tolerances(), base=base).verdict == "fail"
    assert judge([results(OTHER)], tolerances(), base=base, alone=True).verdict == "fail"


def test_larger_values_may_carry_a_larger_error():
    scaled = check(stats=stats(4e-3, expected_rms=1e3, expected_max=4e3))
    assert against(case(scaled), case(check(4e-5))) == []


def test_accepting_a_suggestion_does_not_accept_the_lost_accuracy():
    drift, rounding = against(case(failing()), case(check(1e-5)))
    assert (drift.cause, drift.suggestion, rounding.cause) == ("drift", None, "rounding")
    assert against(case(failing()), case(check(1e-5)), [rounding.suggestion])[0].id == drift.id


def test_drift_from_evidence_needs_no_base_and_does_not_block_if_the_base_has_it():
    test, wide = case(check(0.0324, atol=0.05, replaced=CODE)), entry(evidence={"max_abs": 0.002})
    assert [(f.cause, f.blocking) for f in judge([results(test)], tolerances(wide)).findings] == [("drift", True)]
    assert [(f.cause, f.blocking) for f in against(test, test, [wide], [wide])] == [("drift", False)]
    assert judge([results(test)], tolerances(entry(evidence={"max_abs": 0.02}))).findings == []


def test_drift_under_the_ratio_rule():
    test = case(check(tolerance=Tolerance(multiplier=20), stats=stats(needed_multiplier=12, ref_rmse=1e-3)))
    for ratio, expected in ((2, ["drift"]), (9, [])):
        file = tolerances(entry(multiplier=20, evidence={"ratio": ratio}))
        assert [finding.cause for finding in judge([results(test)], file).findings] == expected


def test_without_a_base_the_report_says_so_and_a_setting_makes_it_block():
    report = judge([results(OTHER)], tolerances())
    assert report.verdict == "pass"
    assert "loosening in test code and drift were not checked" in report.notes[0]
    for base in (None, [results(OTHER, complete=False)]):
        assert judge([results(OTHER)], tolerances(), base=base, settings=Settings(require_base=True)).verdict == "fail"
    assert (
        judge([results(OTHER)], tolerances(), base=[results(OTHER)], settings=Settings(require_base=True)).notes == []
    )


@pytest.mark.parametrize(
    "name",
    ["tests/test_conv.py::test_conv3d[0.05]", "tests/test_conv.py::test_3d"],
)
def test_a_renamed_test_is_compared_with_the_one_that_is_gone(name):
    lost, wider = against(case(check(atol=0.05), id=name), case(check()))
    assert (lost.cause, wider.cause, wider.test, wider.previous) == ("missing", "loosened", name, CODE)
    assert [finding.cause for finding in against(case(check(), id=name), case(check()))] == ["missing"]


def test_a_test_that_only_moves_is_not_missing():
    name = "tests/moved.py::test_conv3d[same]"
    assert against(case(check(), id=name), case(check())) == []
    assert [finding.cause for finding in against(case(check(atol=0.05), id=name), case(check()))] == ["loosened"]
    for changed in (case(check(), id=name, outcome="skipped"), case(check(), id=name), case(id=name)):
        assert "missing" in [finding.cause for finding in against(changed, case(check(calls=2)))]


def test_an_unrelated_new_test_is_not_taken_for_a_renamed_one():
    new = case(check(atol=0.05, dtype="float16"), id="tests/test_conv.py::test_half")
    assert [finding.cause for finding in against(new, case(check()))] == ["missing"]


def test_a_new_entry_that_is_suspended_is_still_a_loosening():
    asleep = entry(9, replaces={"atol": 0.001, "rtol": 0})
    findings = against(case(check()), case(check()), [asleep], [])
    assert [(finding.cause, finding.blocking) for finding in findings] == [("loosened", True), ("stale", False)]


@pytest.mark.parametrize(("multiplier", "causes"), [(0.01, []), (2.0, ["loosened"])])
def test_an_rtol_that_the_base_stored_as_a_multiplier_is_no_loosening(multiplier, causes):
    head, base = (
        case(replace(check(), tolerance=tolerance, bound="`atol` at t.py:3", governed=False))
        for tolerance in (Tolerance(0.5, 0.01), Tolerance(multiplier=multiplier))
    )
    assert [finding.cause for finding in against(head, base)] == causes
