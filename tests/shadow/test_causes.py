"""Through a real run: what replays alone can find, and that each kind of rounding ends in a suggestion."""

from pathlib import Path

import pytest
import torch

from support.samples import NEEDS_A_RUN, findings_by_name, names_in, project_of

SAMPLE = Path(__file__).parent / "samples" / "causes.py"
OFFERED = ("test_rounding", "test_reference")
ONE_OF_EACH = ("test_logic__backward", "test_excess__custom_operator", "test_unverified__stray_half")
CASES = [
    name
    for name in names_in(SAMPLE)
    if "__" in name and (NEEDS_A_RUN.search(name) or name.startswith(OFFERED) or name in ONE_OF_EACH)
]
SELECTED = [name for name in names_in(SAMPLE) if name in CASES or "__" not in name]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = project_of(tmp_path_factory.mktemp("causes"), SAMPLE)
    torch.save(torch.randn(256, generator=torch.Generator().manual_seed(7)).exp(), project.root / "golden.pt")
    assert project.run("--", "-k", " or ".join(SELECTED))[0].returncode == 1
    return project


@pytest.fixture(scope="module")
def findings(project):
    return {name: finding for name, (finding,) in findings_by_name(project.report()).items()}


@pytest.mark.parametrize("name", CASES)
def test_cause_and_offer(findings, name):
    cause, finding = name.removeprefix("test_").partition("__")[0], findings[name]
    assert finding["cause"] == cause, finding["message"]
    assert bool(finding["suggestion"]) == (cause in ("rounding", "reference")), finding["message"]
    assert bool(finding["candidate"]) == (cause == "unverified")
    assert bool(finding["reasons"]) != bool(finding["suggestion"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_unverified__faint_bug_and_other_bits_under_the_shadow", "In a replay whose last bits differ"),
        ("test_nondeterministic__test_order", "test order"),
        ("test_logic__bug_on_other_inputs_only", "On another input"),
        ("test_rounding__golden_file", "own input alone"),
    ],
)
def test_message_gives_the_reason(findings, name, words):
    assert words in findings[name]["message"]


def test_rounding_names_the_operator_its_line_and_both_errors(findings):
    diagnosis = findings["test_rounding__fixture"]["diagnosis"]
    line = int(diagnosis["location"].removeprefix("test_sample.py:"))
    assert "a @ b" in SAMPLE.read_text().splitlines()[line - 1]
    assert (diagnosis["operator"], diagnosis["precision"]) == ("aten.mm", "bfloat16")
    assert diagnosis["ulps"] <= 0.5
    assert diagnosis["reference_error"] < 1e-12 < 0.005 < diagnosis["actual_error"] < 0.05
    assert (diagnosis["inputs"], diagnosis["confirmations"]) == (16, 8)


def test_the_rounding_of_a_mask_gets_no_atol_that_would_blind_the_other_elements(findings):
    proposed = findings["test_rounding__the_mask_fails_too"]["diagnosis"]["proposed"]
    assert proposed["atol"] < 0.1 and 0 < proposed["rtol"] <= 0.02


def test_a_test_that_seeds_itself_is_sized_on_distinct_inputs(findings):
    assert findings["test_rounding__random_operator_runs_once"]["diagnosis"]["inputs"] == 16


def test_applied_suggestions_pass_under_plain_pytest_and_cover_nothing_else(project):
    assert project.tolbot("apply", "results.json").returncode in (0, 1)
    output = project.pytest("-rA", "--tb=no", "--tolbot-seed=5", "-k", "not other_inputs").stdout
    passed = {line.rpartition("::")[2] for line in output.splitlines() if line.startswith("PASSED")}
    assert passed & set(CASES) == {name for name in CASES if name.startswith(OFFERED)}
