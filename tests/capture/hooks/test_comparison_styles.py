"""Each comparison style, on correct code and on a bug: the first gets an offer that makes it pass, the second none."""

import re
import shutil
from pathlib import Path

import pytest

from support.project import Project

STYLES = Path(__file__).parent / "styles"
CASES = (STYLES / "cases.py.txt").read_text()
NAMES = re.findall(r"def (test_\w+)", CASES)
INCONCLUSIVE = re.findall(r"def (test_doubt\w+)", (STYLES / "test_others.py.txt").read_text())


def by_test(report):
    found = {}
    for finding in report["findings"]:
        found.setdefault(finding["test"].removeprefix("tests/"), []).append(finding)
    return found


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("styles"), {"pytest.ini": "[pytest]\npythonpath = .\n"})
    for name in ("library.py", "conftest.py", "tests/utils.py", "test_others.py"):
        project.write(name, (STYLES / f"{name}.txt").read_text())
    for name, bug in (("right", False), ("bug", True)):
        project.write(f"tests/test_{name}.py", f"{CASES}\nBUG = {bug}\n")
    return project


@pytest.fixture(scope="module")
def tests(project):
    return {test.id.removeprefix("tests/"): test for test in project.run()[1].tests}


@pytest.fixture(scope="module")
def findings(project, tests):
    return by_test(project.report())


@pytest.fixture(scope="module")
def passing_after_offers(project, findings, tmp_path_factory):
    """Returns the tests that pass under plain pytest once every offer is applied."""
    copy = Project(shutil.copytree(project.root, tmp_path_factory.mktemp("fixed") / "copy"))
    copy.tolbot("apply", "results.json")
    for edit in (finding["edit"] for found in findings.values() for finding in found if finding["edit"]):
        lines = (copy.root / edit["file"]).read_text().splitlines(keepends=True)
        lines[edit["line"] - 1] = edit["new"].join(lines[edit["line"] - 1].rsplit(edit["old"], 1))
        copy.write(edit["file"], "".join(lines))
    return set(re.findall(r"PASSED tests/(\S+)", copy.pytest("--tolbot-seed=0", "-rp", "--tb=no", "tests").stdout))


@pytest.mark.parametrize("name", NAMES)
def test_right_code_gets_an_offer_that_makes_it_pass(findings, passing_after_offers, name):
    (finding,) = findings[f"test_right.py::{name}"]
    assert finding["cause"] == "rounding", finding["message"]
    assert finding["suggestion" if "_entry_" in name else "edit"], finding["message"]
    assert f"test_right.py::{name}" in passing_after_offers


@pytest.mark.parametrize("name", NAMES)
def test_a_bug_gets_none(findings, passing_after_offers, name):
    (finding,) = findings[f"test_bug.py::{name}"]
    assert finding["cause"] == "logic", finding["message"]
    assert (finding["suggestion"], finding["candidate"], finding["edit"]) == (None, None, None)
    assert f"test_bug.py::{name}" not in passing_after_offers


@pytest.mark.parametrize("name", INCONCLUSIVE)
def test_a_metric_that_may_hide_a_fault_gets_no_edit(findings, name):
    (finding,) = findings[f"test_others.py::{name}"]
    assert (finding["check"] is not None, finding["edit"]) == (True, None)
    assert "In the source, change" not in finding["diagnosis"].get("advice", "")


def test_a_lower_bound_is_worded_in_its_own_unit(findings):
    (finding,) = findings["test_right.py::test_sqnr"]
    assert finding["edit"]["old"] == "90"
    assert 50 < float(finding["edit"]["new"]) < 66
    assert re.search(r"The test measures 6\d(\.\d)? dB, against a lower bound of 90 dB", finding["message"])


def test_the_operands_are_named_through_a_helper_with_a_label(findings):
    for name in ("test_label_first_with_a_bare_assert", "test_entry_labelled"):
        assert "`out` has an RMS error of" in findings[f"test_right.py::{name}"][0]["message"]


def test_a_helper_that_returns_early_is_still_a_check(tests):
    assert [check.passed for check in tests["test_right.py::test_label_first_with_a_bare_assert"].checks] == [
        True,
        False,
    ]


def test_trials_pass_with_their_share(tests):
    trials, share = tests["test_others.py::test_forgiven"].checks
    assert (trials.passed, trials.calls, trials.stats.max_abs, share.passed) == (True, 10, 1, True)


@pytest.mark.parametrize("name", ["must_differ", "other_helpers", "nothing_is_kept_alive", "control_flow"])
def test_other_inequalities_are_no_checks(tests, name):
    test = tests[f"test_others.py::test_unseen_{name}"]
    assert (test.outcome, test.checks) == ("passed", [])


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("helpers", 'add "library.py" to `helpers`'),
        ("comparators", 'Add "library:compare" to `comparators`'),
        ("in_the_test", "Move it into a function of the two values"),
    ],
)
def test_a_failure_that_was_no_check_names_the_setting(findings, name, hint):
    assert hint in findings[f"test_others.py::test_hint_{name}"][0]["message"]
    assert "tool.tolbot" not in findings["test_others.py::test_hint_none"][0]["message"]


@pytest.fixture(scope="module")
def changed(project, tests, tmp_path_factory):
    """Returns the findings with the hinted settings, and each limit replaced by the number in its comment."""
    copy = Project(shutil.copytree(project.root, tmp_path_factory.mktemp("changed") / "copy"))
    copy.write(
        "test_others.py", re.sub(r" [\d.]+(\)?)  # ([\d.]+)", r" \2\1", (copy.root / "test_others.py").read_text())
    )
    copy.write("pyproject.toml", '[tool.tolbot]\nhelpers = ["library.py"]\ncomparators = ["library:compare"]\n')
    shutil.move(copy.root / "results.json", copy.root / "base.json")
    copy.run("--base", "base.json", "--", "-k", "lowered or hint_helpers or hint_comparators")
    return by_test(copy.report("results.json", "--base", "base.json"))


def test_the_settings_help(changed):
    for name in ("helpers", "comparators"):
        assert [finding["cause"] for finding in changed[f"test_others.py::test_hint_{name}"]] == ["rounding"]


def test_a_reduced_lower_bound_is_a_loosening(changed):
    (finding,) = changed["test_others.py::test_lowered_floor"]
    assert (finding["cause"], finding["because"]) == ("loosened", "logic")
    assert "from 50 dB to 5 dB" in finding["message"]
    assert "catches little" in finding["message"]


def test_a_limit_that_is_handed_to_a_helper_can_be_loosened(changed):
    (finding,) = changed["test_others.py::test_lowered_in_a_helper"]
    assert (finding["cause"], finding["because"], "'bad'" in finding["check"]) == ("loosened", "logic", True)


def test_a_lowered_share_is_reported(changed):
    assert [finding["cause"] for finding in changed["test_others.py::test_lowered_share"]] == ["loosened"]


def test_an_infinite_lower_bound_is_exact(tests, findings):
    assert [check.passed for check in tests["test_others.py::test_infinite_floor"].checks] == [True, False]
    assert [finding["cause"] for finding in findings["test_others.py::test_infinite_floor"]] == ["exact"]


def test_a_generator_that_test_code_makes_at_import_is_seeded(findings):
    (finding,) = findings["test_others.py::test_own_generator"]
    assert finding["suggestion"], finding["message"]
    assert finding["diagnosis"]["inputs"] > 1


def test_inputs_that_give_a_bound_the_same_value_count_as_distinct(findings):
    (finding,) = findings["test_others.py::test_always_one_ulp"]
    assert (finding["diagnosis"]["inputs"], len(set(finding["diagnosis"]["spread"]))) == (16, 1)
