"""A noisy score goes from a failure to an approved limit, and a real drop is refused."""

from statistics import NormalDist

import msgspec
import pytest

from support import builders
from support.conversation import permissions
from support.fake_github import shapes
from support.fake_github.hub import zipped
from support.project import Project
from tolbot.model.results_file import load_results

SETTINGS = '[tool.tolbot]\napprove-in-code = {}\n[tool.tolbot.targets.cpu]\ndevice = "cpu"\n'
TEST = """from server import evaluate


def test_accuracy():
    accuracy = evaluate()
    assert accuracy >= {}
"""
VALUES = [round(NormalDist(0.95, 0.01).inv_cdf((7 * index % 22 + 0.5) / 22), 3) for index in range(22)]


def serving(accuracy):
    return {"server.py": f"def evaluate():\n    return {accuracy}\n"}


def plan(bot, run, pull=None):
    """The plan job's step that fetches the base. Returns the files for `--base`."""
    event = {"pull_request": shapes.pull(bot.hub, pull)} if pull else {}
    bot.env |= {"GITHUB_SHA": run.sha, "GITHUB_EVENT_NAME": run.event, "GITHUB_REF_NAME": "main"}
    bot.succeed(["base", "--out", folder := bot.folder / f"base-{run.id}"], event, permissions("accuracy", "plan"))
    return sorted(folder.glob("cpu/*.json"))


def measure(bot, run, pull=None):
    project = Project(bot.hub.store.checkout(run.sha, bot.folder / f"run-{run.id}"))
    _, results = project.run("--target", "cpu", *(f"--base={path}" for path in plan(bot, run, pull)))
    bot.report(bot.finish(run, results))
    return results


def start(bot, like, value):
    """Starts a run on main. Returns it with the results that it will give, without starting pytest."""
    run, results = bot.hub.push(serving(value)), msgspec.json.decode(msgspec.json.encode(like), type=type(like))
    results.history = [history for path in plan(bot, run) for history in load_results(path).history]
    (check,) = results.tests[0].checks
    check.scores = [msgspec.structs.replace(check.scores[0], value=value)]
    return run, results


def with_history(bot, in_code):
    files = {"test_eval.py": TEST.format(0.93), **serving(0.95)}
    first = measure(bot, bot.install(settings=SETTINGS.format(in_code), files=files))
    for value in VALUES:
        bot.finish(*start(bot, first, value))


def test_noise_ends_in_an_approved_limit_and_a_real_drop_does_not(bare, hub):
    with_history(bare, "false")
    pull = bare.open(files=serving(0.925))
    measure(bare, hub.run_of(pull), pull)
    comment = bare.comment(pull).replace("\\", "")
    assert bare.status(pull) == "failure"
    assert "within the score's noise" in comment and "0.95 ± 0.0097 in 23 runs" in comment
    assert "Change `0.93` to `0.916` at [`test_eval.py:6`]" in comment

    bare.push(pull, files={"test_eval.py": TEST.format(0.916)})
    passing = measure(bare, hub.run_of(pull), pull)
    assert bare.status(pull) == "failure" and "loosened for the score's noise" in bare.comment(pull).replace("\\", "")
    bare.approve(pull)
    assert bare.status(pull) == "success"

    # The approval is for that limit, and for noise.
    (check,) = passing.tests[0].checks
    for limit, value in ((0.914, 0.925), (0.916, 0.95)):
        check.scores = [msgspec.structs.replace(check.scores[0], limit=limit, value=value)]
        bare.push(pull, passing)
        assert bare.status(pull) == ("success" if limit == 0.916 else "failure")

    drop = bare.open(files={"test_eval.py": TEST.format(0.88), **serving(0.89)})
    measure(bare, hub.run_of(drop), drop)
    assert "loosening hides a change beyond the score's noise" in bare.comment(drop).replace("\\", "")
    assert "reason" in bare.approve(drop)
    assert bare.status(drop) == "failure"


def test_an_approval_can_commit_the_new_limit(bare, hub):
    with_history(bare, "true")
    pull = bare.open(files=serving(0.925))
    measure(bare, hub.run_of(pull), pull)
    bare.approve(pull)
    assert hub.store.read(hub.head(pull), "test_eval.py").decode() == TEST.format(0.916)
    measure(bare, hub.run_of(pull), pull)
    assert bare.status(pull) == "success"


@pytest.fixture
def like(bare):
    first = builders.results(
        builders.case(builders.score(0.9, 0.5)), target="cpu", mode="strict", machine=builders.machine(device="cpu")
    )
    bare.install(first, settings=SETTINGS.format("false"))
    return first


def history_now(bot):
    run = bot.hub.push(serving(0))
    return [past.value for path in plan(bot, run) for past in load_results(path).history[0].values]


def test_a_failed_or_missing_run_loses_only_its_own_value(bare, hub, like):
    bare.finish(*start(bare, like, 0.91))
    for _ in range(4):
        hub.finish(start(bare, like, 0.1)[0], "failure")
    run, results = start(bare, like, 0.2)
    bare.finish(run, msgspec.structs.replace(results, complete=False, tests=[]))
    run, results = start(bare, like, 0.92)
    bare.finish(run, msgspec.structs.replace(results, history=[]))  # It could not download the base.
    bare.upload(run := start(bare, like, 0.3)[0], "cpu", zipped(b"{"))
    hub.finish(run)
    assert history_now(bare) == [0.9, 0.91, 0.92]


def test_the_branchs_issue_names_the_commit_of_a_step(bare, hub, like):
    for value in VALUES:
        bare.finish(*start(bare, like, value))
    runs = [bare.finish(*start(bare, like, value)) for value in (0.6, 0.61)]
    run, results = start(bare, like, 0.49)
    results.tests = [builders.case(builders.score(0.49, 0.5))]
    bare.report(bare.finish(run, results))
    (issue,) = hub.issues.values()
    assert f"first at commit {runs[0].sha[:7]}" in issue["body"]


def test_runs_that_overlap_lose_nothing(bare, like):
    values, under_way = [0.91, 0.92, 0.93, 0.94, 0.95, 0.96, 0.97], []
    for value in values:
        under_way.append(start(bare, like, value))
        if len(under_way) == 3:
            bare.finish(*under_way.pop(0))
    for ended in under_way:
        bare.finish(*ended)
    assert history_now(bare) == [0.9, *values]
