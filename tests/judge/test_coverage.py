import pytest

from support.builders import case, check, results, tolerances
from tolbot.judge.judging import judge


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
