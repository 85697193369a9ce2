import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.builders import CODE, TEST, case, check, entry, failing, machine, results, stats, tolerances
from tolbot.judge.audit.audit import apply_audit, audit
from tolbot.judge.core.outcomes import judge_tests
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance
from tolbot.model.results import Failure
from tolbot.model.settings import Settings, Target


def under(atol, error, **fields):
    return check(error, atol=atol, replaced=CODE, **fields)


def causes(runs, *entries, **options):
    report = audit(runs, tolerances(*entries), **options)
    assert report.verdict == "pass"
    return [finding.cause for finding in report.findings]


def test_slack_is_tightened_to_what_the_worst_target_needs():
    runs = [results(case(under(5, 0.01))), results(case(under(5, 0.0324)), target="other")]
    file = tolerances(entry(5, evidence={"max_abs": 3, "torch": "2.9.1"}))
    report = audit(runs, file)
    (new,) = apply_audit(file, report)
    assert (report.findings[0].cause, new.atol, new.evidence["max_abs"]) == ("slack", 0.07, 0.0324)
    assert "torch 2.9.1, now 2.13.0" in report.findings[0].message
    assert judge(runs, tolerances(new), base=runs, base_tolerances=file).findings == []
    assert causes(runs, new) == []


def test_the_noise_threshold_of_slack_is_not_multiplied_by_a_worse_input():
    runs = [results(case(check(1e-6, atol=0.01, replaced=Tolerance(1e-7))))]
    file = tolerances(entry(0.01, evidence={"max_abs": 4e-6}))
    (new,) = apply_audit(file, audit(runs, file))
    assert new.atol == 8e-5  # 16 ulp of float32 at the largest value, 40.


def test_slack_in_rtol():
    loose = entry(0, rtol=0.9)
    runs = [results(case(check(0.01, tolerance=loose.tolerance, passed=True, replaced=CODE)))]
    (new,) = apply_audit(tolerances(loose), audit(runs, tolerances(loose)))
    assert new.tolerance == Tolerance(0, 0.05)


def test_an_entry_that_the_code_no_longer_needs_is_stale():
    assert causes([results(case(under(0.05, 0.001)))], entry()) == ["stale"]
    assert causes([results(case(under(0.05, 0.03)))], entry()) == []


def test_a_lucky_input_does_not_outweigh_the_evidence():
    assert causes([results(case(under(0.02, 0.004)))], entry(0.02, evidence={"max_abs": 0.012})) == []


def test_an_entry_tighter_than_the_code_is_never_removed():
    assert causes([results(case(under(0.002, 0.001)))], entry(0.002)) == []


def test_a_failing_check_keeps_its_entry():
    assert causes([results(case(failing(error=0.5, atol=0.05, replaced=CODE)))], entry()) == []


def test_a_suspended_entry_is_stale_unless_a_wider_one_would_take_over():
    runs, asleep = [results(case(check()))], entry(replaces={"atol": 1, "rtol": 0})
    assert causes(runs, asleep) == ["stale"]
    wide = entry(9, test="*", device="cuda")
    assert asleep in apply_audit(tolerances(asleep, wide), audit(runs, tolerances(asleep, wide)))


GONE = entry(test="tests/test_conv.py::test_gone")
PASSING = case(check())


@pytest.mark.parametrize(
    "unused",
    [GONE, entry(check="gone"), entry(test="tests/gone.py::*"), entry(test="tests/gone.py::a", waive="drift")],
)
def test_an_entry_that_matches_nothing_is_stale(unused):
    assert causes([results(PASSING, args=["tests", "-n", "2"])], unused) == ["stale"]


@pytest.mark.parametrize(
    ("run", "unseen"),
    [
        (results(PASSING), entry(device="npu")),
        (results(PASSING), entry(chip="h100")),
        (results(PASSING), entry(mode="strict")),
        (results(PASSING), entry(dtype="float16")),
        (results(PASSING), entry(evidence={"cann": "8.0"})),
        (results(PASSING, shard=(1, 2)), GONE),
        (results(PASSING, shard=(1, 2)), entry(test="*")),
        (results(PASSING, complete=False), GONE),
        (results(PASSING, args=["-k", "same"]), GONE),
        (results(PASSING, args=["-svk", "same"]), GONE),
        (results(PASSING, args=[TEST]), GONE),
        (
            results(PASSING, case(check(dtype="float16"), id="tests/test_conv.py::b"), args=["--dtype=float32"]),
            entry(test="tests/test_conv.py::test_conv3d[half]", dtype="float16"),
        ),
        (results(PASSING, args=["tests/test_conv.py"]), entry(test="tests/test_other.py::a")),
        (results(PASSING, args=["tests/test_conv.py"]), entry(test="tests/*")),
        (results(PASSING, case(id=GONE.test, outcome="skipped")), GONE),
        (results(PASSING, case(id=GONE.test, failure=Failure(kind="crash", message="killed"))), GONE),
        (results(PASSING, case(id="tests/b.py", outcome="skipped")), entry(test="tests/b.py::a")),
        (results(PASSING, case(id="tests/b.py", failure=Failure(kind="collection", message="x"))), entry(test="*")),
    ],
)
def test_nothing_is_said_of_what_did_not_run(run, unseen):
    report = audit([run], tolerances(unseen))
    assert report.findings == []
    assert "not audited" in report.notes[0]


def test_a_configured_target_that_did_not_run_protects_the_entries_it_could_use():
    both = Settings(targets={"a100-tf32": Target(device="cuda", mode="tf32"), "ascend": Target(device="npu")})
    assert causes([results(PASSING)], entry(), settings=both) == []
    assert causes([results(PASSING)], entry(device="cuda"), settings=both) == ["stale"]


def test_a_file_that_exists_but_was_not_collected_keeps_its_entries():
    elsewhere = entry(test="slow/test_big.py::a")
    assert causes([results(PASSING)], elsewhere, files={"slow/test_big.py"}) == []
    assert causes([results(PASSING, args=["tests"])], elsewhere, files=set()) == ["stale"]


def test_blind_checks():
    tiny = check(stats=stats(1e-9, expected_max=1e-4))
    assert causes([results(case(tiny))]) == ["blind"]
    assert causes([results(case(check(discarded=True)))]) == ["blind"]
    assert causes([results(case(check(stats=stats(1e-9, expected_max=0, expected_rms=0))))]) == []
    assert audit([results(case(tiny))], tolerances(entry(waive="blind"))).findings[0].waived


def test_slack_in_code_is_listed_on_request_and_never_written():
    runs = [results(case(check(1e-4)))]
    assert causes(runs) == []
    report = audit(runs, tolerances(), code_slack=True)
    assert [(finding.cause, finding.suggestion.atol) for finding in report.findings] == [("slack", 0.0002)]
    assert len(apply_audit(tolerances(), report)) == 0


@pytest.mark.parametrize(
    ("then", "now", "old"),
    [("8.0.RC3", "8.0.0", True), ("8.0.0", "8.1.RC1", True), ("8.10", "8.9", False), ("8.1", "8.1.0", False)],
)
def test_old_evidence_is_marked(then, now, old):
    run = results(case(under(0.05, 0.03)), machine=machine(cann=now))
    assert bool(audit([run], tolerances(entry(evidence={"cann": then}))).notes) == old


SIZES = st.sampled_from([1e-6, 1e-4, 0.002, 0.005, 0.03, 1, 30])
SCOPES = [
    {"test": "*"},
    {"test": "t.py::*", "device": "cuda"},
    {"test": "t.py::0"},
    {"test": "t.py::0", "mode": "tf32"},
]


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(st.lists(SIZES, min_size=1, max_size=3), st.dictionaries(st.integers(0, 3), SIZES))
def test_writing_never_loosens_and_never_breaks_a_check(errors, sizes):
    runs = [results(*(case(check(error), id=f"t.py::{i}") for i, error in enumerate(errors)))]
    old = tolerances(*(entry(size, **SCOPES[i]) for i, size in sizes.items()))
    new = apply_audit(old, audit(runs, old))
    for before, after in zip(judge_tests(runs, old), judge_tests(runs, new), strict=True):
        assert not after.checks[0].tolerance.looser_than(before.checks[0].tolerance)
        assert after.checks[0].passes == before.checks[0].passes


@pytest.mark.parametrize("scope", [GONE.test, "tests/test_conv.py::test_g*"])
def test_a_waiver_keeps_an_entry_that_matches_nothing_and_stays_itself(scope):
    file = tolerances(GONE, entry(test=scope, waive="stale"))
    assert set(map(repr, apply_audit(file, audit([results(PASSING)], file)))) == set(map(repr, file))


def test_a_waiver_of_stale_that_keeps_nothing_is_stale():
    assert causes([results(PASSING)], entry(test=GONE.test, waive="stale")) == ["stale"]


@pytest.mark.parametrize(
    "pasted",
    [
        {"check": "assert_close(actual,\xa0expected)"},
        {"check": "assert_close(actual, expected) "},
        {"test": f"\x1b[1;31m{TEST}\x1b[0m"},
        {"test": "tests/test_conv.py::\u200b*"},
    ],
)
def test_an_entry_with_an_invisible_character_is_named_and_not_removed(pasted):
    runs, file = [results(PASSING)], tolerances(entry(**pasted))
    for report in (judge(runs, file), audit(runs, file)):
        (finding,) = report.findings
        assert (finding.cause, finding.message.isprintable()) == ("stale", True)
        assert f"its `{next(iter(pasted))}`" in finding.message
    assert len(apply_audit(file, report)) == 1


def test_a_name_that_really_has_an_invisible_character_is_matched_in_silence():
    odd = "t.py::a[x\xa0y]"
    runs = [results(case(check(), id=odd), case(check(), id="t.py::a[x y]"))]
    assert judge(runs, tolerances(entry(test=odd))).findings == []
