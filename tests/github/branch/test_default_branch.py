"""Watching the default branch: its statuses, its one issue, and the runs that renew it as a base."""

import pytest

from support import builders as b
from support.conversation import ASCEND, SETTINGS, on_a100, on_ascend, permissions
from support.fake_github.hub import ACTIONS_BOT

BUG = on_a100(b.failing("logic"))
NEW_TORCH = on_a100(b.failing(error=0.008, proposed=0.02), machine=b.machine(torch="2.14.0"))


@pytest.fixture
def land(bot, hub):
    """A commit on main, measured and reported. The first commit is reported too."""
    bot.sweep()

    def commit(*results):
        run = hub.push({"busy.py": f"N = {hub.next_id()}\n"})
        bot.report(bot.finish(run, *results) if results else run)
        return run

    return commit


def the_issue(hub):
    (issue,) = hub.issues.values()
    return issue


def nightly(bot):
    return bot.succeed(["nightly"], {"schedule": "17 2 * * *"}, permissions("accuracy-sweep", "nightly"))


def test_one_issue_names_the_first_bad_commit_and_closes_when_green(bot, hub, land):
    good = land(on_a100())
    assert (bot.status_of(good.sha), hub.issues) == ("success", {})
    assert hub.statuses[-1][1]["context"] == "tolbot/accuracy (main)"
    bad, worse = land(BUG), land(on_a100(b.nonfinite()))
    issue = the_issue(hub)
    assert (issue["state"], issue["title"], bot.status_of(worse.sha)) == ("open", "Accuracy fails on main", "failure")
    assert f"The first bad commit is {bad.sha}.** Its parent, {good.sha}, passed" in issue["body"]
    assert "NaN or infinity" in issue["body"]

    hub.requests.clear()
    bot.sweep()
    assert not [line for line in hub.requests if not line.startswith("GET") or line.endswith("/zip")]

    land(on_a100())
    assert the_issue(hub)["state"] == "closed"
    again = land(BUG)
    assert the_issue(hub)["state"] == "open"
    assert f"The first bad commit is {again.sha}." in the_issue(hub)["body"]


@pytest.mark.parametrize("fails", [False, True])
def test_a_commit_without_a_verdict_is_not_cleared_until_it_has_one(bot, hub, land, fails):
    slow, quick = land(), land(BUG)
    assert bot.status_of(slow.sha) == "pending"
    assert f"{quick.sha}, or is among the 1 without a verdict" in the_issue(hub)["body"]
    bot.report(bot.finish(slow, BUG if fails else on_a100()))
    assert the_issue(hub)["state"] == "open"
    assert f"The first bad commit is {(slow if fails else quick).sha}.**" in the_issue(hub)["body"]


def test_an_outage_blames_no_commit_and_a_cancelled_run_opens_nothing(bot, hub, land):
    run = land()
    hub.finish(run, "cancelled")
    bot.report(run)
    assert (bot.status_of(run.sha), hub.issues) == ("error", {})
    bot.report(bot.finish(land()))
    assert "sent no results" in the_issue(hub)["body"]
    assert "first bad" not in the_issue(hub)["body"]


def test_a_bug_on_main_does_not_wait_for_the_npu(bare, hub):
    bare.install(on_a100(), on_ascend(), settings=SETTINGS + ASCEND)
    run = bare.leave_open(hub.push({"kernel.py": ""}), "ascend-910b", BUG)
    bare.sweep()
    assert f"The first bad commit is {run.sha}." in the_issue(hub)["body"]


def test_the_nightly_run_names_a_new_torch_and_clears_the_pull_request_that_met_it(bot, hub, land):
    before, after = bot.open(on_a100()), bot.open(NEW_TORCH)
    assert "the base had a different torch" in bot.description(after)
    assert "torch 2.13.0 → 2.14.0 on a100-tf32" in bot.comment(after)

    nightly(bot)
    run = list(hub.runs.values())[-1]
    assert (run.event, run.sha) == ("workflow_dispatch", hub.tip())
    bot.report(bot.finish(run, NEW_TORCH))
    assert "No commit is to blame" in the_issue(hub)["body"]
    assert "The machine changed: torch 2.13.0 → 2.14.0" in the_issue(hub)["body"]
    assert bot.status(after) == "success"

    # The old image's pull request is still compared with the old image's base, which passes.
    bot.push(before, on_a100(b.failing(error=0.008, proposed=0.02)))
    assert bot.status(before) == "failure"


def test_a_merge_group_that_meets_a_new_torch_says_so(bot, hub):
    bot.report(bot.finish(hub.enqueue(bot.open()), NEW_TORCH))
    assert hub.statuses[-1][1]["description"].endswith("(the base had a different torch)")


def test_a_new_driver_between_two_commits_is_not_laid_on_the_second(hub, land):
    land(on_a100(b.failing(), machine=b.machine(driver="580.1")))
    assert "The machine changed: driver 570.86 → 580.1" in the_issue(hub)["body"]
    assert "first bad commit" not in the_issue(hub)["body"]


def test_a_manual_run_renews_an_expired_base(bare, hub):
    bare.install(BUG).artifacts[0]["expired"] = True
    pull = bare.open(BUG)
    assert "`gh workflow run accuracy.yml`" in bare.comment(pull)
    bare.report(bare.finish(hub.dispatched(), BUG))
    assert bare.status(pull) == "success"


def test_a_setting_turns_the_nightly_run_off(bare, hub):
    bare.install(settings=f"[tool.tolbot]\nnightly = false\n{SETTINGS}")
    assert "nothing was started" in nightly(bare).stdout
    assert len(hub.runs) == 1


def test_two_reporters_at_once_leave_one_issue_open(bot, hub, land):
    rival = {"number": 9, "login": ACTIONS_BOT, "state": "open", "title": "", "body": "<!-- tolbot:issue {} -->"}
    hub.fail("POST .*/issues$", meanwhile=lambda: hub.issues.update({9: rival}))
    land(BUG)
    bot.sweep()
    assert "test_conv3d" in rival["body"]
    assert [issue["state"] for issue in hub.issues.values()] == ["open", "closed"]
