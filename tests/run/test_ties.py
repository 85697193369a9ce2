"""Tokens, indices and codes that differ, in a real run and its reports."""

import shutil
from pathlib import Path

import pytest

from support.project import Project

FILES = {
    "checks_helper.py": """
        def check_outputs_equal(outputs, expected):
            for number, (tokens, wanted) in enumerate(zip(outputs, expected)):
                assert tokens == wanted, f"prompt {number}"
    """,
    "test_tokens.py": """
        import unittest
        import torch
        from checks_helper import check_outputs_equal
        from choices import BF16, PROMPTS, Model, generate, generate_in_python, head, models, scaled

        def test_list():
            out, ref = (generate(model).tolist() for model in models())
            assert out == ref

        def test_tensor():
            torch.testing.assert_close(head(BF16).argmax(-1), head().argmax(-1))

        def test_shorter():
            out, ref = (torch.tensor(generate_in_python(model, PROMPTS[0], stop=(36, 46))) for model in models())
            assert out.shape != ref.shape and torch.equal(out, ref)

        def test_helper():
            check_outputs_equal(*([generate_in_python(model, prompt) for prompt in PROMPTS] for model in models()))

        class TestUnit(unittest.TestCase):
            def test_unittest(self):
                self.assertListEqual(head(BF16).topk(2).indices.tolist(), head().topk(2).indices.tolist())

        def test_float8():
            out, ref = (scaled(d, 448).clamp(-448, 448).to(torch.float8_e4m3fn) for d in (BF16, torch.float32))
            assert torch.allclose(out.float(), ref.float(), rtol=0.05)

        def test_wrong_position():
            assert generate(Model().to(BF16), shift=1).tolist() == generate(Model()).tolist()

        def test_bug_after_a_tie():
            out, ref = head(BF16, 24), head(rows=24)
            out[-1] = out[-1].roll(1)
            for token, wanted in zip(out.argmax(-1).tolist(), ref.argmax(-1).tolist()):
                assert token == wanted

        def test_no_floats():
            assert torch.equal(torch.arange(3), torch.zeros(3).long())

        def test_count():
            count = len(head().argmax(-1).tolist())
            assert count == 95

        def test_text():
            word = "a"
            assert word == "b"

        def test_tolerance_then_count():
            torch.testing.assert_close(head(BF16), head())
            count = 2
            assert count == 3

        def test_passes():
            assert head().argmax(-1).tolist() == head().argmax(-1).tolist()

            class Column:
                def __eq__(self, other):
                    return self

                def __getattr__(self, name):
                    raise KeyError(name)

            assert Column() == 1
    """,
}
TIES = ["list", "tensor", "shorter", "helper", "unittest", "float8"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ties"), FILES)
    shutil.copy(Path(__file__).parents[1] / "shadow" / "samples" / "choices.py", project.root)
    project.results = project.run()[1]
    return project


@pytest.fixture(scope="module")
def findings(project):
    found = {}
    for finding in project.report()["findings"]:
        found.setdefault(finding["test"].rpartition("::test_")[2], []).append(finding)
    return found


@pytest.mark.parametrize("name", TIES)
def test_a_tie_blocks_and_gets_no_tolerance(findings, name):
    [finding] = findings[name]
    assert (finding["cause"], finding["reasons"], finding["blocking"]) == ("tie", ["tie"], True), finding["message"]
    assert [finding[field] for field in ("suggestion", "candidate", "edit", "max_abs")] == [None] * 4


def test_an_earlier_release_reads_a_tie_as_unverified(project):
    assert '"cause":"tie"' not in (project.root / "results.json").read_text()


def test_a_tie_that_an_undiagnosed_base_has_too_does_not_block(project):
    project.run("--no-diagnose", out="base.json")
    found = project.report("results.json", "--base", "base.json")["findings"]
    ties = [finding for finding in found if finding["cause"] == "tie"]
    assert len(ties) == len(TIES) and [finding["test"] for finding in ties if finding["blocking"]] == []


def test_a_wrong_position_is_logic_with_its_line(findings):
    [finding] = findings["wrong_position"]
    assert finding["cause"] == "logic"
    assert "+ shift" in finding["suspects"][0]["source"]


def test_a_tie_in_a_loop_does_not_hide_a_later_bug(findings):
    assert [finding["cause"] for finding in findings["bug_after_a_tie"]] == ["logic"]


def test_other_integers_are_reported_as_ever(project, findings):
    assert [finding["cause"] for finding in findings["no_floats"]] == ["exact"]
    for name, message in (("count", "assert 96 == 95"), ("text", "assert 'a' == 'b'")):
        [finding] = findings[name]
        assert finding["cause"] == "error" and message in finding["message"] and "Raised at" in finding["message"]
    without_checks = {test.id.rpartition("::test_")[2] for test in project.results.tests if not test.checks}
    assert without_checks == {"count", "text", "passes"}
    assert "passes" not in findings


def test_a_failing_equality_still_stops_a_replay(findings):
    [error] = (finding for finding in findings["tolerance_then_count"] if finding["cause"] == "error")
    assert "assert 2 == 3" in error["message"]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_no_report_subtracts_tokens(project, form):
    results = project.root / "results.json"
    lines = results.read_text().splitlines()
    kept = [line.rstrip(",") for line in lines[1:-1] if "tolerance_then_count" not in line]
    project.write("tokens.json", "\n".join([lines[0], ",\n".join(kept), lines[-1]]))
    text = project.tolbot("check", "tokens.json", "--format", form).stdout
    assert "near tie" in text
    # The page's table has a column of that name.
    assert text.count("Greatest absolute difference") <= (form == "html")
    assert "Absolute differences" not in text and "RMS error" not in text
