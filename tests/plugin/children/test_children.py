"""Real processes, and gloo on loopback."""

from pathlib import Path

import pytest

from support.samples import by_name, findings_by_name, names_in, project_of

SAMPLE = Path(__file__).parent / "samples" / "ranks.py"
CONTINUOUS = SAMPLE.with_name("continuous.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    files = {"test_continuous.py": CONTINUOUS.read_text(), "seeds_at_import.py": "import torch; torch.manual_seed(7)"}
    project = project_of(tmp_path_factory.mktemp("ranks"), SAMPLE, files)
    _, results = project.run(env=LOOPBACK)
    return project, by_name(results), findings_by_name(project.report())


@pytest.mark.parametrize("name", [name for name in (*names_in(SAMPLE), *names_in(CONTINUOUS)) if "__" in name])
def test_cause_and_offer(run, name):
    (finding,), cause = run[2][name], name.removeprefix("test_").partition("__")[0]
    assert (finding["cause"], bool(finding["suggestion"])) == (cause, cause == "rounding"), finding["message"]


def test_ranks_merge_into_one_check_with_the_worst_statistics(run):
    _, tests, findings = run
    assert [(check.calls, check.passed) for check in tests["test_passes"].checks] == [(2, True)]
    assert findings["test_logic__worst_rank"][0]["max_abs"] == pytest.approx(2)


def test_a_lasting_worker_reports_each_test_by_itself(run):
    assert [(check.calls, check.passed) for check in run[1]["test_in_lasting_workers"].checks] == [(2, True)]


def test_only_replays_fork_their_spawned_ranks(run):
    starts = (run[0].root / "starts").read_text().split()
    assert (starts[:2], set(starts[2:])) == (["spawned"] * 2, {"forked"})


def test_the_error_of_a_rank_is_not_buried_in_its_traceback(run):
    assert "shapes cannot be multiplied" in "".join(run[2]["test_error__in_a_rank"][0]["message"].splitlines()[:8])


def test_work_that_comes_back_from_another_process_is_named_as_the_reason(run):
    unverified = [findings[0] for name, findings in run[2].items() if name.startswith("test_unverified")]
    assert [finding["reasons"] for finding in unverified] == [["unseen-rank"]] * 3


def test_a_failure_that_the_test_expects_is_no_check(run):
    test = run[1]["test_expects_a_failure"]
    assert (test.outcome, test.checks) == ("passed", [])


@pytest.mark.parametrize("name", ["test_cannot_start_twice", "test_keeps_a_forkservers_seed"])
def test_passes_as_under_plain_pytest(run, name):
    assert run[1][name].outcome == "passed", run[1][name].failure


def test_a_child_reports_its_failure_though_it_outlives_the_test_and_is_killed(run):
    (finding,) = run[2]["test_checks_in_teardown_and_is_killed"]
    assert (finding["check"], finding["max_abs"], finding["suggestion"]) == ("assert_close(x * 2, x)", 1, None)


@pytest.mark.parametrize("where", ["pool", "grandchild"])
def test_a_replay_does_not_hide_a_failure_that_no_process_reports(run, where):
    assert {finding["cause"] for finding in run[2][f"test_fails_again_in_a_{where}"]} == {"logic", "error"}


def test_plain_pytest_applies_entries_in_forked_and_spawned_ranks(run):
    project = run[0]
    project.tolbot("apply", "results.json")
    spawning = SAMPLE.read_text().replace('method="fork"', 'method="spawn"')
    assert "3 passed" in project.pytest("-k", "rounding or lasting", env=LOOPBACK).stdout
    project.write("test_sample.py", spawning)
    assert "1 passed" in project.pytest("-k", "tensor_parallel", env=LOOPBACK).stdout
