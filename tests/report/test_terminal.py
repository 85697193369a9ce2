import re
import shlex

from support.builders import TEST, case, check, diagnosis, failing, machine, results, tolerances
from support.logs import report_of
from tolbot.judge.audit.audit import audit
from tolbot.judge.pipeline import judge
from tolbot.model.results import Failure, Metric
from tolbot.model.suspects import Suspect
from tolbot.report.terminal import print_report, render_text


def text_of(*tests, **run):
    return render_text(judge([results(*tests, **run)], tolerances()), results=["results.json"])


def test_a_suggestion_reads_in_80_columns_and_ends_with_the_command():
    why = "TF32 keeps 10 mantissa bits, and the two sides agree in float64 to within what that explains."
    text = re.sub("id [0-9a-f]{10}", "id ID", text_of(case(failing(diagnosis=diagnosis(explanation=why)))))
    assert text.splitlines() == [
        "rounding  tests/test_conv.py::test_conv3d[same]",
        "  assert_close(actual, expected)",
        "  tests/test_conv.py:12, a100-tf32, float32, id ID",
        "  Mismatched elements 161 / 288",
        "  Greatest absolute difference 0.0324 (expected value 33.4); atol 0.005, rtol 0",
        "  TF32 keeps 10 mantissa bits, and the two sides agree in float64 to within what",
        "  that explains.",
        "  Suggestion: atol 0.005 -> 0.05 (10×, a large increase)",
        "  Tolerance sized on 16 inputs, confirmed on 8 more. Scope: float32, cuda, a100,",
        "  tf32. Smallest uniform relative error caught: 0.013% before, 0.12% after.",
        "",
        "There are no base results, so loosening in test code and drift were not checked.",
        "1 test: 1 failed. Numeric checks seen in 1.",
        "Accuracy: 1 tolerance change to review",
        "To write the suggestions into tolerances.json:",
        "  tolbot apply results.json",
    ]


def test_one_bug_is_said_once_with_its_line_and_the_ids_of_its_other_tests():
    bug = diagnosis("logic", suspects=[Suspect("k.py", 31, None, "repair", "With 0 at k.py:31, both agree.", "y = 1")])
    tests = [case(failing(diagnosis=bug), id=f"t.py::test_{n}") for n in range(3)]
    lines = re.sub("id [0-9a-f]{10}", "id ID", text_of(case(failing("logic"), id="a.py::lost"), *tests)).splitlines()
    assert lines[:4] == ["logic  3 tests", "  With 0 at k.py:31, both agree.", "    31 | y = 1", "  t.py::test_0"]
    also = lines[lines.index("  Also:") + 1 :]
    assert also[:4] == ["    t.py::test_1, id ID", "    t.py::test_2, id ID", "", "logic  a.py::lost"]
    assert "t.py::test_0" in lines[-1]


def test_each_target_of_a_check_shows_its_own_suggestion():
    other = results(case(failing(error=0.01, proposed=0.02)), target="h100", machine=machine(chip="h100"))
    text = render_text(judge([results(case(failing())), other], tolerances()))
    assert re.search(r"Also:\n    h100, id \w+. Suggestion: atol 0.005 -> 0.02 ", text)


def test_triage_does_not_take_the_report_for_a_failure_message():
    assert not report_of(text_of(case(failing()))).findings


def test_a_bug_ends_with_the_command_that_repeats_it():
    command = shlex.split(text_of(case(failing("logic")), seed=7, args=["tests", "--dtype=half"]).splitlines()[-1])
    assert command[-9:] == ["--device", "cuda", "--mode", "tf32", "--seed", "7", "--", TEST, "--dtype=half"]


def test_a_quoted_command_stays_on_one_line():
    command = "`tolbot run --device cuda --mode tf32 -- -k test_conv3d`"
    assert command in text_of(case(failing(diagnosis=diagnosis(explanation=f"{'word ' * 10}{command}"))))


def test_a_pass_has_no_next_step():
    assert text_of(case(check())).endswith("Accuracy: passed\n")


def test_advice_is_shown_where_no_entry_can_reach():
    advised = diagnosis(advice="Raise the bound in the test to 0.05.", fallbacks=["aten.conv3d"])
    text = text_of(case(failing(governed=False, diagnosis=advised)))
    assert "Raise the bound in the test to 0.05. Compiler fallbacks: aten.conv3d." in text
    assert "Suggestion" not in text


def test_a_flood_of_one_cause_does_not_hide_the_others():
    text = text_of(*(case(failing("logic"), id=f"t.py::{i}") for i in range(500)), case(failing()))
    assert "Not shown: 480 logic." in text
    assert f"rounding  {TEST}" in text


def test_users_text_cannot_move_the_cursor_or_command_the_workflow(capsys):
    nasty = "x\n::error::a\r\x1b[2J\x9b ##[group] [bold]b[/bold] \u202e " + " ".join(["::stop-commands::x"] * 12)
    bug = diagnosis("logic", suspects=[Suspect(nasty, 1, nasty, nasty, nasty, nasty)])
    test = case(failing(name=nasty, diagnosis=bug), id=nasty, failure=Failure(kind="exception", message=nasty))
    print_report(judge([results(test, target=nasty, problem=nasty)], tolerances()), results=[nasty])
    out = capsys.readouterr().out
    assert "[bold]b[/bold]" in out
    assert not re.search(r"[\r\x1b\x9b\u202e]|##\[|^\s*::", out, re.MULTILINE)


def test_a_command_that_ends_a_line_can_be_pasted():
    command = f"tolbot run --device cuda --mode tf32 -- '{'tests/long_name/' * 8}a.py::b[c]'"
    text = text_of(case(failing(diagnosis=diagnosis(explanation=f"To verify: `{command}`\nDone"))))
    assert f"  To verify:\n    {command}\n" in text


def test_a_tolerance_stays_with_its_name_at_any_width():
    report = judge([results(case(failing()))], tolerances())
    for width in range(40, 100):
        text = render_text(report, width=width)
        assert all(words in text for words in ("atol 0.005,", "rtol 0", "atol 0.005 -> 0.05"))


def test_sizing_that_no_other_input_confirmed():
    assert "3 inputs; the test gave no others" in text_of(case(failing(diagnosis=diagnosis(inputs=3, confirmations=0))))


def test_a_run_of_skipped_tests_does_not_read_as_a_pass():
    text = render_text(judge([results(case(outcome="skipped"))], tolerances(), alone=True))
    assert "all were skipped" in text
    assert text.endswith("1 test: 1 skipped. No check was seen.\nAccuracy: 1 missing result\n")


def test_an_audit_of_failing_tests_does_not_read_as_a_pass():
    assert render_text(audit([results(case(failing()))], tolerances())).endswith("Audit: nothing to tighten\n")


def test_colour_only_where_it_is_wanted(capsys, monkeypatch):
    report = judge([results(case(failing()))], tolerances())
    monkeypatch.setenv("TERM", "xterm")
    for wanted in ("", "1"):
        monkeypatch.setenv("FORCE_COLOR", wanted)
        print_report(report)
        assert ("\x1b[" in capsys.readouterr().out) == bool(wanted)


def test_tests_without_a_check_are_named_once_for_each_function():
    unseen = [case(id=f"t.py::test_{n // 2}[{n}]") for n in range(14)]
    text = " ".join(text_of(case(check()), *unseen).split())
    assert (
        "No check was seen in: t.py::test_0, t.py::test_1, t.py::test_2, t.py::test_3, t.py::test_4, and 2 more" in text
    )


def test_a_metric_comes_with_its_relative_loss():
    text = " ".join(text_of(case(failing(), metrics=[Metric("top-1", 0.7996, 0.8)])).split())
    assert "Metric top-1: 0.7996, against a baseline of 0.8. Relative loss: 0.05%." in text
