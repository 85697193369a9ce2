import pytest

from support.builders import case, check, diagnosis, entry, failing, machine, results, stats, tolerances
from tolbot.judge.edits.select_offers import entries_for, select_findings
from tolbot.judge.pipeline import judge
from tolbot.model.entries import Tolerance
from tolbot.model.errors import InputError
from tolbot.model.results import Failure

pytestmark = pytest.mark.quick


def parameters(*sizes):
    return [case(failing(error=size / 2, proposed=size), id=f"t.py::test[{i}]") for i, size in enumerate(sizes)]


def written(*runs, entries=(), **options):
    return entries_for(select_findings(judge(runs, tolerances(*entries), **options)))


def test_parameters_that_fail_alike_share_one_pattern():
    run = results(*parameters(0.02, 0.05, 0.03), case(check(dtype="float64"), id="t.py::test[wide]"))
    (merged,) = written(run)
    assert (merged.test, merged.atol, merged.evidence["max_abs"]) == ("t.py::test[*]", 0.05, 0.025)
    assert judge([run], tolerances(merged)).findings == []


ALIKE = parameters(0.02, 0.05, 0.03)
SMALL = case(failing(proposed=0.02, stats=stats(0.01, expected_max=0.04)), id="t.py::test[small]")
FAINT = case(failing(proposed=0.02, stats=stats(0.01, expected_rms=0.1)), id="t.py::test[faint]")


@pytest.mark.parametrize(
    "runs",
    [
        [results(*ALIKE[:2])],
        [results(*parameters(0.02, 0.03, 0.2))],
        [results(*ALIKE, case(check(), id="t.py::test[fine]"))],
        [results(*ALIKE, case(failing("logic"), id="t.py::test[bug]"))],
        [results(*ALIKE, case(id="t.py::test[crash]", failure=Failure(kind="crash", message="killed")))],
        [results(*ALIKE, SMALL)],
        [results(*ALIKE, FAINT)],
        [results(*ALIKE), results(case(check(), id="t.py::test[0]"), target="newer-torch")],
        [results(*ALIKE, args=["-k", "0 or 1 or 2"])],
        [results(*ALIKE, args=["t.py::test[0]", "t.py::test[1]", "t.py::test[2]"])],
        [results(*ALIKE, shard=(1, 2))],
        [results(*ALIKE, complete=False)],
    ],
    ids=["few", "unlike", "passing", "bug", "crash", "blind", "wide", "target", "-k", "ids", "shard", "incomplete"],
)
def test_no_pattern_where_it_could_reach_a_check_that_did_not_need_it(runs):
    entries = written(*runs)
    assert entries
    assert not any("*" in entry.test for entry in entries)


def test_no_pattern_while_a_target_is_absent_or_an_exact_entry_would_beat_it():
    assert len(written(results(*ALIKE), targets=["a100-tf32", "other"])) == 3
    assert len(written(results(*ALIKE), entries=[entry(0.006, test="t.py::test[0]")])) == 3


def test_two_targets_with_one_scope_get_an_entry_that_serves_both():
    one = results(case(failing(proposed=Tolerance(0.05, 0))))
    other = results(case(failing(error=0.04, proposed=Tolerance(0.01, 0.01))), target="newer-torch")
    for runs in ([one, other], [other, one]):
        (both,) = written(*runs)
        assert (both.tolerance, both.evidence["max_abs"]) == (Tolerance(0.05, 0.01), 0.04)


@pytest.mark.parametrize("cause", ["logic", "excess", "unverified"])
def test_a_suggestion_never_covers_another_targets_bug(cause):
    runs = [results(case(failing())), results(case(failing(cause)), target="newer-torch")]
    finding = next(f for f in judge(runs, tolerances()).findings if f.target == "a100-tf32")
    assert (finding.cause, finding.suggestion) == ("unverified", None)
    assert "newer-torch" in finding.message


def test_a_bug_on_another_chip_leaves_the_suggestion():
    (offer,) = written(
        results(case(failing())), results(case(failing("logic")), target="h", machine=machine(chip="h100"))
    )
    assert offer.chip == "a100"


def test_cpus_are_told_apart_only_to_keep_clear_of_a_bug():
    x86, arm = (
        results(case(failing(cause, device="cpu")), target=chip, machine=machine(device="cpu", chip=chip))
        for chip, cause in (("x86_64", "rounding"), ("aarch64", "excess"))
    )
    assert [offer.chip for offer in written(x86)] == [None]
    assert [offer.chip for offer in written(x86, arm)] == ["x86_64"]


def too_large(error=0.0324):
    return check(error, diagnosis=diagnosis(withheld=True))


def test_rounding_too_large_to_verify_is_written_only_by_name_and_with_a_reason():
    report = judge([results(case(too_large()))], tolerances())
    (finding,) = report.findings
    assert (finding.suggestion, finding.candidate.atol, select_findings(report)) == (None, 0.05, [])
    with pytest.raises(InputError, match="too large to verify"):
        select_findings(report, [finding.id])
    assert select_findings(report, [finding.id], "checked") == [finding]


def test_no_suggestion_or_pattern_covers_rounding_too_large_to_verify():
    shared = judge([results(case(failing())), results(case(too_large()), target="other")], tolerances())
    assert [finding.suggestion for finding in shared.findings] == [None, None]
    tests = [case(one, id=f"t.py::a[{n}]") for n, one in enumerate([failing(), failing(), failing(), too_large()])]
    written = entries_for(select_findings(judge([results(*tests)], tolerances())))
    assert [entry.test for entry in written] == ["t.py::a[0]", "t.py::a[1]", "t.py::a[2]"]
