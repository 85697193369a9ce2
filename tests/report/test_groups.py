"""Which findings share a group, and the order of the groups."""

import pytest

from support.builders import case, check, diagnosis, entry, failing, results, tolerances
from support.logs import SAMPLES, report_of
from tolbot.judge.audit.audit import audit
from tolbot.judge.pipeline import judge
from tolbot.model.results import Failure
from tolbot.model.spans import Parting, Remedy
from tolbot.model.suspects import Repair, Suspect
from tolbot.report.groups import groups_of
from tolbot.report.markdown import render_markdown
from tolbot.report.phrases import headline


def at(line, test, cause="logic", text="Here.", **fields):
    suspects = [Suspect("k.py", line, None, "repair", text)]
    return case(failing(diagnosis=diagnosis(cause, suspects=suspects, **fields)), id=test)


def error(test, message):
    return case(id=test, failure=Failure(kind="exception", message=message))


def judged(*tests, **run):
    return judge([results(*tests, **run)], tolerances())


def grouped(report):
    return ["".join(finding.test for finding in group.findings) for group in groups_of(report)]


def test_a_group_is_one_cause_at_one_place_or_one_error():
    report = judged(
        at(1, "a"),
        at(1, "b", text="In other words."),
        case(failing(diagnosis=diagnosis("logic", parts_at=Parting(None, "k.py", 1))), id="c"),
        at(2, "d", remedy=Remedy("k.py", 1, "Cast it.")),
        at(1, "e", "excess"),
        case(failing("logic"), id="f"),
        case(failing("logic"), id="g"),
        error("h", "TypeError: <Cache at 0x7f01>"),
        error("i", "TypeError: <Cache at 0x7fe2>"),
        error("j", "KeyError: 'scale'"),
        case(
            failing(diagnosis=diagnosis(remedy=Remedy("k.py", 5, "Cast it."), parts_at=Parting(None, "k.py", 1))),
            id="k",
        ),
        at(5, "l", "rounding"),
    )
    assert grouped(report) == ["abc", "d", "e", "f", "g", "hi", "j", "kl"]
    assert len({finding.group for finding in report.findings}) == 8
    assert (
        headline(report)
        == "5 failures that aren't rounding (7 tests), 2 errors (3 tests), 2 tolerance changes to review"
    )


@pytest.mark.parametrize("test", [at(1, "b"), case(failing(), id="b"), error("b", "KeyError: 'scale'")])
def test_the_id_does_not_depend_on_the_target_or_the_other_findings(test):
    (alone,) = judged(test).findings
    (beside,) = (f for f in judged(at(2, "a"), test, at(1, "c"), target="h100").findings if f.test == "b")
    assert (len(alone.group), alone.group) == (8, beside.group)


def test_every_finding_of_a_log_or_an_audit_has_a_group():
    stale = tolerances(entry(test="tests/test_conv.py::gone"), entry(test="tests/test_conv.py::gone_too"))
    assert len({finding.group for finding in audit([results(case(check()))], stale).findings} - {""}) == 2
    assert {len(finding.group) for finding in report_of(*(path.read_bytes() for path in SAMPLES[:5])).findings} == {8}


def test_a_repair_leads_and_then_the_commonest_sentence():
    tests = [at(1, "a", text="Rare."), at(1, "b"), at(1, "c")]
    assert grouped(judged(*tests)) == ["bac"]
    assert grouped(judged(*tests, at(1, "d", text="Proved.", repair=Repair("k.py", 1, "1", "0")))) == ["dabc"]


def test_what_the_base_has_too_is_listed_apart_and_last():
    report = judge([results(at(1, "a"), at(1, "b"), error("c", "OSError"))], tolerances(), base=[results(at(1, "a"))])
    assert grouped(report) == ["b", "c", "a"]


def test_a_check_appears_once_unless_its_targets_point_to_different_lines():
    runs = [results(at(1, "a"), target="x"), results(case(failing("logic"), id="a"), target="y")]
    assert grouped(judge(runs, tolerances())) == ["aa"]
    assert headline(judge(runs, tolerances())) == "1 failure that isn't rounding"
    assert grouped(judge([*runs, results(at(2, "a"), target="z")], tolerances())) == ["aa", "a"]


def test_a_worse_failure_on_another_target_is_a_group_of_its_own():
    remedied = case(failing(diagnosis=diagnosis("unverified", remedy=Remedy("k.py", 5, "Cast it."))), id="a")
    report = judge([results(remedied, target="x"), results(case(failing("logic"), id="a"), target="y")], tolerances())
    assert [[f.target for f in group.findings] for group in groups_of(report)] == [["x"], ["y"]]


def test_large_groups_crowd_no_bug_out_of_the_comment():
    report = judged(*(at(line, f"t{line}[{n}]", text=f"Bug {line}.") for line in range(1, 41) for n in range(20)))
    comment = render_markdown(report)
    assert all(f"Bug {line}." in comment for line in range(1, 41))


def test_repairs_come_first_and_then_the_largest_groups():
    report = judged(at(1, "a"), at(2, "b"), at(2, "c"), at(3, "d", repair=Repair("k.py", 3, "1", "0")))
    assert grouped(report) == ["d", "bc", "a"]
