import pytest

from support.builders import case, check, results, tolerances
from tolbot.judge.pipeline import judge
from tolbot.model.collection import SuiteCollection


def passing(name="t.py::a", **run):
    return results(case(check(), id=name), **run)


@pytest.mark.parametrize(
    ("runs", "targets", "words"),
    [
        ([], [], "no results"),
        ([passing()], ["a100-tf32", "ascend"], "sent no results"),
        ([passing(complete=False)], [], "incomplete"),
        ([results(problem="no CUDA device", machine=None)], [], "no CUDA device"),
        ([passing(shard=(1, 3)), passing("t.py::b", shard=(3, 3))], [], "Shard 2/3"),
        ([results(case(check()), case(id="t.py::b", outcome="missing"))], [], "never ran"),
        ([results()], [], "No test ran"),
        ([passing(), results(case(), target="cpu")], [], "No check was seen"),
        ([passing(), results(case(outcome="skipped"), target="cpu")], [], "No test ran"),
    ],
)
def test_a_missing_result_is_never_a_pass(runs, targets, words):
    report = judge(runs, tolerances(), targets=targets)
    (finding,) = report.findings
    assert (report.verdict, finding.cause) == ("fail", "missing")
    assert words in finding.message


def test_shards_and_selections_add_up():
    runs = [
        passing(shard=(1, 2)),
        passing("t.py::b", shard=(1, 2)),
        results(case(id="t.py::c"), case(id="t.py::d", outcome="skipped"), shard=(2, 2)),
    ]
    report = judge(runs, tolerances())
    counts = report.counts
    assert (report.verdict, report.unobserved) == ("pass", ["t.py::c"])
    assert (counts.tests, counts.passed, counts.skipped, counts.observed) == (4, 3, 1, 2)


def test_a_runner_alone_does_not_demand_the_other_shards():
    assert judge([passing(shard=(1, 2))], tolerances(), alone=True).verdict == "pass"
    assert judge([passing(shard=(1, 2), complete=False)], tolerances(), alone=True).verdict == "fail"


def test_operators_without_a_deterministic_implementation_are_a_note():
    report = judge([results(case(check(), nondeterministic_ops=["cumsum"]))], tolerances())
    assert report.verdict == "pass"
    assert "cumsum" in report.notes[-1]


def shard(index, commit="a" * 40, mode="tf32", ranks=1, **stated):
    run = passing(f"t.py::{index}", shard=(index, 2), commit=commit, mode=mode)
    run.run.ranks = ranks
    run.collection = SuiteCollection(**{"collected": 2, "selected": 2, "ids": "i", "code": "c"} | stated)
    return run


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([shard(1), shard(2, commit="b" * 40)], "different commits"),
        ([passing(shard=(1, 2), commit="a"), passing("t.py::b", shard=(2, 2), commit="b")], "different commits"),
        ([shard(1), shard(2, ids="j")], "different ids"),
        ([shard(1), shard(2, ids="j", selected=1)], "different tests"),
        ([shard(1), shard(2, code="d")], "different code"),
        ([shard(1), shard(2, mode="strict")], "modes"),
        ([shard(1), shard(2, ranks=2)], "1 and 2 ranks"),
        ([shard(1, selected=3), shard(2, selected=3)], "2 of the 3"),
    ],
)
def test_shards_of_different_runs_do_not_add_up(runs, words):
    (finding,) = judge(runs, tolerances()).findings
    assert (finding.blocking, finding.reasons, words in finding.message) == (True, ["mixed-results"], True)


def test_shards_add_up_if_they_agree_or_do_not_say():
    assert judge([shard(1), shard(2)], tolerances()).verdict == "pass"
    assert judge([shard(1), passing(shard=(2, 2), commit=None)], tolerances()).verdict == "pass"
