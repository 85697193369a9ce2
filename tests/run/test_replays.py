"""Going on past failures, drawing other inputs, the base's tolerances, and the budgets."""

import pytest

from support.project import Project
from support.samples import by_name, findings_by_name

HEAD = """
    import os, time
    import numpy as np, pytest, torch
    from torch import manual_seed
    from torch.testing import assert_close

    def exp(x, scale=1.0, atol=1e-6):
        assert_close(x.exp() * scale, x.double().exp(), atol=atol, rtol=0, check_dtype=False)
"""
SUITE = (
    HEAD
    + """
    def test_several():
        exp(torch.rand(64).half())
        exp(torch.rand(64).half(), 1.1)
        exp(torch.rand(64).bfloat16())

    def test_then_an_error():
        exp(torch.rand(64).half())
        raise KeyError("later")

    def test_marginal():
        exp(torch.rand(64).half())
        x = torch.rand(64).half()
        exp(x * (torch.initial_seed() != int(os.environ.setdefault("FIRST", first_seed()))))

    def first_seed():
        if not os.path.exists("seed"):
            open("seed", "w").write(str(torch.initial_seed()))
        return open("seed").read()

    @pytest.mark.parametrize("draw", [
        lambda: (manual_seed(3), torch.rand(64))[1],
        lambda: torch.rand(64, generator=torch.Generator().manual_seed(3)),
        lambda: torch.tensor(np.random.default_rng(3).random(64)),
        lambda: torch.tensor(np.random.RandomState(seed=3).rand(64)),
    ], ids=["by-name", "generator", "default-rng", "random-state"])
    def test_seeds_itself(draw):
        exp(draw().half())

    def test_blind():
        x = torch.rand(64).bfloat16()
        assert_close((x + 100) - 100, x, atol=1e-3, rtol=0)

    def test_relative():
        exp(torch.randn(4096).half() * 2)

    def test_crashes_in_replay():
        if os.path.exists("ran"):
            os._exit(7)
        open("ran", "w")
        exp(torch.rand(64).half())

    class TestOwnInstance:
        def test_state(self):
            self.calls = getattr(self, "calls", 0) + 1
            exp(torch.rand(64).half(), self.calls)
"""
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("replays"), {"test_a.py": SUITE})
    project.run("--", "-n", "2", "--junitxml", "junit.xml")
    return project


@pytest.fixture(scope="module")
def findings(project):
    return findings_by_name(project.report())


def test_one_round_finds_every_failing_check(findings):
    assert sorted((f["line"], f["cause"]) for f in findings["test_several"]) == [
        (11, "rounding"),
        (12, "logic"),
        (13, "rounding"),
    ]


def test_an_error_behind_the_failure_is_reported_too(findings):
    error, rounding = findings["test_then_an_error"]
    assert (error["cause"], "later" in error["message"], rounding["cause"]) == ("error", True, "rounding")


def test_a_check_that_fails_only_on_other_inputs_gets_its_entry_too(findings):
    assert [bool(finding["suggestion"]) for finding in findings["test_marginal"]] == [True, True]


@pytest.mark.parametrize("how", ["by-name", "generator", "default-rng", "random-state"])
def test_a_suites_own_seeds_are_shifted(findings, how):
    diagnosis = findings[f"test_seeds_itself[{how}]"][0]["diagnosis"]
    assert (diagnosis["inputs"], diagnosis["confirmations"]) == (16, 8)


def test_a_tolerance_that_would_blind_the_check_is_no_suggestion(findings):
    (finding,) = findings["test_blind"]
    assert finding["suggestion"] is None
    assert finding["candidate"]["atol"] >= 0.3
    assert finding["message"].startswith("No tolerance is suggested")


def test_rtol_is_raised_where_error_follows_magnitude(findings):
    entry = findings["test_relative"][0]["suggestion"]
    assert entry["atol"] == 1e-6
    assert 2**-11 < entry["rtol"] <= 2**-10


def test_a_replay_that_crashes_costs_only_its_own_diagnosis(findings):
    (finding,) = findings["test_crashes_in_replay"]
    assert (finding["cause"], "exit code 7" in finding["message"]) == ("unverified", True)
    assert findings["test_state"][0]["cause"] == "rounding"


def test_replays_leave_the_runs_own_reports_alone(project):
    assert (project.root / "junit.xml").read_text().count("<failure") == 11


def test_inputs_made_at_import_are_drawn_again_in_fresh_processes(tmp_path):
    suite = (
        HEAD
        + "\n    X = torch.rand(8**6).half()\n    def test_a(): assert torch.allclose(X.exp().float(), X.float().exp())"
    )
    (test,) = Project(tmp_path, {"test_a.py": suite}).run()[1].tests
    diagnosis = test.checks[0].diagnosis
    assert (diagnosis.cause, diagnosis.confirmed) == ("rounding", True)
    assert diagnosis.inputs + diagnosis.confirmations >= 6


@pytest.mark.parametrize(
    ("setting", "body", "reason"),
    [
        ("diagnose-memory", "exp(torch.rand(100_000).half())", "out-of-memory"),
        (
            "diagnose-test-seconds",
            'time.sleep(9e3 * os.path.exists("ran")), open("ran", "w"), exp(torch.rand(64).half())',
            "out-of-time",
        ),
    ],
)
def test_budgets_end_in_a_candidate_with_the_reason(tmp_path, setting, body, reason):
    files = {"test_a.py": f"{HEAD}\n    def test_a(): {body}", "pyproject.toml": f"[tool.tolbot]\n{setting} = 1"}
    project = Project(tmp_path, files)
    project.run()
    (found,) = project.report()["findings"]
    assert (found["cause"], found["reasons"], found["suggestion"]) == ("unverified", [reason], None)
    assert found["candidate"] and setting in found["message"]


def test_a_widened_tolerance_is_diagnosed_against_the_bases(tmp_path):
    tests = """
    def test_rounding(): exp(torch.rand(64).half(), atol={0})
    def test_bug(): exp(torch.rand(64).half(), 1.02, atol={0})
    def test_needless(): exp(torch.rand(64), atol={0})
    """
    project = Project(tmp_path, {"test_a.py": HEAD + tests.format(1e-4)})
    project.run("--no-diagnose", out="base.json")
    project.write("test_a.py", HEAD + tests.format(0.125))
    done, results = project.run("--base", "base.json")
    found = findings_by_name(project.report("results.json", "--base", "base.json"))
    assert {name: [(f["cause"], f["because"]) for f in own] for name, own in found.items()} == {
        "test_rounding": [("loosened", "rounding")],
        "test_bug": [("loosened", "logic")],
        "test_needless": [("loosened", None)],
    }
    assert (done.returncode, {test.outcome for test in by_name(results).values()}) == (1, {"passed"})
