"""`tolbot run --ranks`, with real processes and gloo on loopback."""

import re
import shlex
from pathlib import Path

import pytest

from support.samples import by_name, findings_by_name, names_in, project_of
from tolbot.model.errors import InputError
from tolbot.run.launchers import refuse_launcher

SAMPLE = Path(__file__).parent / "samples" / "launched.py"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs the command that tolbot names when `torchrun` has started it."""
    project = project_of(tmp_path_factory.mktemp("launched"), SAMPLE)
    refused = project.tolbot("run", "--", "-q", env={"RANK": "0", "WORLD_SIZE": "2"})
    assert (refused.returncode, list(project.root.glob("*.json"))) == (2, [])
    command = shlex.split(re.search("`(.*)`", refused.stderr)[1])
    done, results = project.run(*command[2:], env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, results.complete, results.problem) == (1, True, None)
    return by_name(results), findings_by_name(project.report())


@pytest.mark.parametrize("name", [name for name in names_in(SAMPLE) if "__" in name])
def test_cause_and_offer(run, name):
    (finding,), cause = run[1][name], name.removeprefix("test_").partition("__")[0]
    assert (finding["cause"], bool(finding["suggestion"])) == (cause, cause == "rounding"), finding["message"]
    assert cause != "unverified" or finding["reasons"] == ["unseen-rank"]
    assert cause != "error" or finding["message"].startswith("On rank 1: AssertionError")
    assert " --ranks 2 " in finding["reproduce"]


def test_the_suite_goes_on_after_a_rank_was_left_waiting(run):
    test = run[0]["test_passes"]
    assert (test.outcome, [check.calls for check in test.checks]) == ("passed", [2])


def test_ranks_that_a_shared_fixture_has_seeded_alike_draw_alike(run):
    assert run[0]["test_passes_if_seeded_alike"].outcome == "passed"


def test_exitfirst_counts_a_failure_on_another_rank(tmp_path):
    project = project_of(tmp_path, SAMPLE)
    options = ("--ranks", "2", "--no-diagnose", "--", "-x", "-k", "error__on_rank_1 or alike")
    _, results = project.run(*options, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert [test.outcome for test in results.tests] == ["failed", "missing"]


def test_mpirun_may_start_shards_but_not_ranks():
    variables = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    with pytest.raises(InputError, match="`tolbot run --ranks 4 -- -k 'a or b'`"):
        refuse_launcher(dict.fromkeys(variables, "4"), ["run", "--", "-k", "a or b"], is_a_shard=False)
    refuse_launcher(dict.fromkeys(variables, "4"), ["run"], is_a_shard=True)


def test_a_shell_in_a_slurm_job_is_no_rank():
    slurm = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "PMI_RANK": "0", "PMI_SIZE": "8"}
    refuse_launcher({**slurm, "RANK": "0", "WORLD_SIZE": "1"}, ["run"], is_a_shard=False)
